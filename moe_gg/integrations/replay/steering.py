"""See and change the experts that routers choose.

moe_gg's router asks for its ids. Another library's is steered through its call of `topk` over the experts,
so it computes the weights as it always does. What its experts then receive is checked against that choice.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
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


def _tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]


def _top_k_operands(input: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> tuple[Tensor, int]:
    return input, dim


class _Layer:
    """One block's hooks, and the shape of the tokens in its current call."""

    def __init__(self, index: int, block: Block, steer: Steer) -> None:
        self.index, self.block, self.steer, self.tokens = index, block, steer, (0, 0)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        *batch, length = _tensors(args, kwargs)[0].shape[:-1] or (1,)
        self.tokens = math.prod(batch), length

    def choose(self, ids_TK: Tensor, num_experts: int) -> Tensor:
        return self.steer(self.index, self.tokens, ids_TK, num_experts)


class _ForeignLayer(_Layer, TorchFunctionMode):
    """It watches torch's functions from the start of the block until the experts are called."""

    running = watching = False

    def refuse(self, reason: str) -> NoReturn:
        kind = type(self.block.module).__name__
        raise ValueError(f"cannot follow the router of {self.block.name} ({kind}): {reason}")

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().before(module, args, kwargs)
        self.chosen: Tensor | None = None
        self.masked: tuple[Any, Any] = None, None  # the last `masked_fill`'s result and input
        self.grouped, self.running, self.watching = False, True, True
        self.__enter__()

    def stop_watching(self) -> None:
        if self.watching:
            self.watching, self.masked = False, (None, None)
            self.__exit__(None, None, None)

    def after(self, *_: Any) -> None:
        self.stop_watching()
        self.running, self.chosen = False, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
        if scores is self.masked[0]:  # an expert outside the token's best groups must keep its score
            scores = self.masked[1]
        elif self.grouped:
            self.refuse("it chooses among groups, and hides the others' scores without masked_fill")
        return torch.return_types.topk((scores.gather(1, self.chosen), self.chosen))

    def at_experts(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.running and not in_backward():
            self.refuse("its experts are called from outside its forward")
        if not self.watching:
            return
        self.stop_watching()
        slots = (each for each in _tensors(args, kwargs) if each.dim() > 1 and not each.is_floating_point())
        given = next((each.flatten(0, -2) for each in slots), None)  # itself, if it has two axes
        if given is None or len(given) != math.prod(self.tokens):  # the experts take sorted rows
            if self.chosen is None:
                self.refuse("it does not choose with topk, and gives its experts no ids")
        elif self.chosen is None:
            if not _same(self.choose(given, self.block.num_experts), given):
                self.refuse("it does not choose with topk, so it cannot be given other experts")
        elif not _same(self.chosen, given):
            self.refuse("its experts get other ids than those of its topk")


def _same(a: Tensor, b: Tensor) -> bool:
    """Whether each token has the same experts. Only tensors that are not the same one wait for the device."""
    return a is b or torch.equal(a.long().sort().values, b.long().sort().values)


@contextlib.contextmanager
def steered(blocks: Sequence[Block], steer: Steer) -> Iterator[None]:
    """Compiled code would not run hooks that it was traced without, so inside nothing is compiled."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for index, block in enumerate(blocks):
            module, own = block.module, vars(block.module)
            if "moe_gg_steering" in own:
                raise RuntimeError(f"the routing of {block.name} is already being recorded or replayed")
            layer = (_Layer if block.router else _ForeignLayer)(index, block, steer)
            own["moe_gg_steering"] = partial(layer.choose, num_experts=block.num_experts)
            undo.callback(own.pop, "moe_gg_steering")
            undo.enter_context(module.register_forward_pre_hook(layer.before, with_kwargs=True))
            if isinstance(layer, _ForeignLayer):
                undo.callback(layer.stop_watching)  # no hook runs after a KeyboardInterrupt
                undo.enter_context(module.register_forward_hook(layer.after, always_call=True))
                for stack in block.stacks:
                    undo.enter_context(stack.register_forward_pre_hook(layer.at_experts, with_kwargs=True))
        yield
