"""See and change the experts that routers choose.

moe_gg's router asks for its ids. Another library's is steered through its call of `topk` over the experts,
so it computes the weights as it always does. What its experts then receive is checked against that choice.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_gg.integrations.replay.blocks import Block
from moe_gg.runtime.torch_private import in_backward

# From a layer's index, its tokens as (batch, length), the router's own ids [T, K] and how many experts it
# chose among, to the ids to use. Returning the same tensor leaves the router alone.
Steer = Callable[[int, tuple[int, int], Tensor, int], Tensor]

_TOP_K = (torch.topk, Tensor.topk)
_MASKED_FILL = (torch.masked_fill, Tensor.masked_fill)

_lock = threading.RLock()  # the garbage collector may end a replay while its thread holds the lock
_attached: list[tuple[set[nn.Module], bool]] = []  # each set of hooked blocks, and whether its `with` is open
_eager = contextlib.ExitStack()  # holds the compiler's stance, which all threads share


def is_steered(module: nn.Module) -> bool:
    """Return whether the routing of any MoE layer in `module` is being recorded or replayed now.

    That includes a backward pass that recomputes a replayed forward after its `with` block has ended.
    """
    return any(not blocks.isdisjoint(module.modules()) for blocks, _ in _attached)


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield each tensor in a nest of sequences, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in([*value.values()])
    elif isinstance(value, tuple | list):
        for part in value:
            yield from tensors_in(part)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def _top_k_operands(input: Tensor, k: int, dim: int = -1, *_: object, **__: object) -> tuple[Tensor, int]:
    return input, dim


class _Layer:
    """The hooks on one of moe_gg's routers. `applies` says whether the call that begins is to be steered."""

    def __init__(self, index: int, block: Block, steer: Steer, applies: Callable[[], bool]) -> None:
        self.index, self.block, self.steer, self.applies = index, block, steer, applies
        self.tokens, self.running, self.steering = (0, 0), False, False

    def before(self, module: nn.Module, args: object, kwargs: object) -> None:
        self.after()  # no hook runs after a KeyboardInterrupt
        *batch, length = next(tensors_in((args, kwargs))).shape[:-1] or (1,)
        self.tokens, self.running = (math.prod(batch), length), True
        if self.applies():
            self.steering = True
            self.start()

    def after(self, *_: object) -> None:
        if self.steering:
            self.stop()
        self.running = self.steering = False

    def start(self) -> None:
        vars(self.block.module)["moe_gg_steering"] = partial(self.choose, num_experts=self.block.num_experts)

    def stop(self) -> None:
        vars(self.block.module).pop("moe_gg_steering", None)

    def choose(self, ids_TK: Tensor, num_experts: int) -> Tensor:
        return self.steer(self.index, self.tokens, ids_TK, num_experts)


class _ForeignLayer(_Layer, TorchFunctionMode):
    """The hooks on another library's block. They intercept torch's functions until the experts are called."""

    def refuse(self, reason: str) -> NoReturn:
        kind = type(self.block.module).__name__
        raise ValueError(f"cannot follow the router of {self.block.name} ({kind}): {reason}")

    def start(self) -> None:
        self.chosen: Tensor | None = None
        self.masked: tuple[Tensor, Tensor] | None = None  # the last `masked_fill`'s result and input
        self.grouped = self.changed = False
        self.__enter__()

    def stop(self) -> None:
        self.steering, self.chosen, self.masked = False, None, None
        self.__exit__(None, None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        result = func(*args, **kwargs or {})
        if func in _MASKED_FILL and args:
            self.masked = result, args[0]
        if func not in _TOP_K:
            return result
        scores, dim = _top_k_operands(*args, **kwargs or {})
        by_token = scores.dim() == 2 and dim in (1, -1) and len(scores) == math.prod(self.tokens)
        if not by_token or scores.shape[1] < self.block.num_experts:
            self.grouped |= by_token
            return result
        if self.chosen is not None:
            self.refuse("it calls topk over the experts more than once")
        self.chosen = self.choose(result[1], scores.shape[1])
        if self.chosen is result[1]:
            return result
        self.changed = True
        if self.masked and scores is self.masked[0]:  # an expert outside the best groups keeps its score
            scores = self.masked[1]
        elif self.grouped:
            self.refuse("it chooses among groups, and hides the others' scores without masked_fill")
        return torch.return_types.topk((scores.gather(1, self.chosen), self.chosen))

    def at_experts(self, module: nn.Module, args: object, kwargs: object) -> None:
        if not self.running and not in_backward():
            self.refuse("its experts are called from outside its forward")
        if not self.steering:
            return
        chosen, count = self.chosen, self.block.num_experts
        self.stop()
        tensors = [*tensors_in((args, kwargs))]
        nodes = (each.grad_fn for each in tensors[1:] if each.grad_fn is not None)
        if self.changed and any(node.name() == "CheckpointFunctionBackward" for node in nodes):
            self.refuse("it is checkpointed on its own, so backward would route afresh. Checkpoint the block")
        slots = (each for each in tensors if each.dim() > 1 and not each.is_floating_point())
        given = next((each.flatten(0, -2) for each in slots), None)  # itself, if it has two axes
        if given is None or len(given) != math.prod(self.tokens):  # the experts take sorted rows
            if chosen is None:
                self.refuse("it does not choose with topk, and gives its experts no ids")
        elif chosen is None:
            if not _same(self.choose(given, count), given):
                self.refuse("it does not choose with topk, so it cannot be given other experts")
        elif chosen is not given:
            # LongCat-Flash's ids from `count` up are identities. Their slots get any expert, at weight 0.
            if chosen.shape != given.shape or not _same(chosen.where(chosen < count, given), given):
                self.refuse("its experts get other ids than those of its topk")


def _same(a: Tensor, b: Tensor) -> bool:
    """Return whether each token has the same experts. Two distinct tensors wait for the device."""
    return a is b or torch.equal(a.long().sort().values, b.long().sort().values)


@contextlib.contextmanager
def _registered(blocks: Sequence[Block], exclusive: bool) -> Iterator[None]:
    """Count the blocks as steered. While any is, all code runs eagerly: compiled code would skip hooks."""
    entry = {block.module for block in blocks}, exclusive
    with _lock:
        reserved = {module for modules, is_open in [*_attached] if is_open for module in modules}
        if exclusive and (busy := [block.name for block in blocks if block.module in reserved]):
            raise RuntimeError(f"the routing of {busy[0]} is already being recorded or replayed")
        if not _attached:
            _eager.enter_context(torch.compiler.set_stance("force_eager"))
        _attached.append(entry)
    try:
        yield
    finally:
        with _lock:
            _attached.remove(entry)
            if not _attached:
                _eager.close()


@contextlib.contextmanager
def attached(
    blocks: Sequence[Block], steer: Steer, applies: Callable[[], bool] = lambda: True, exclusive: bool = True
) -> Iterator[None]:
    """Hook the blocks, and steer each call for which `applies` returns True."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(_registered(blocks, exclusive))
        for index, block in enumerate(blocks):
            layer = (_ForeignLayer if block.stacks else _Layer)(index, block, steer, applies)
            undo.callback(layer.after)
            undo.enter_context(block.module.register_forward_pre_hook(layer.before, with_kwargs=True))
            undo.enter_context(block.module.register_forward_hook(layer.after, always_call=True))
            if isinstance(layer, _ForeignLayer):
                for stack in block.stacks:
                    undo.enter_context(stack.register_forward_pre_hook(layer.at_experts, with_kwargs=True))
        yield
