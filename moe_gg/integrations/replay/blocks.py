"""Find a model's MoE layers, swapped or not, and follow where each pass lies in its sequences."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor, nn

from moe_gg.integrations.swap.families import find_site
from moe_gg.integrations.swap.interface import on_interface
from moe_gg.integrations.swap.sites import stored, whole_shape
from moe_gg.layers.modules import check_model, is_transformers_model, unwrapped
from moe_gg.layers.moe import SharedExpert
from moe_gg.layers.router.module import Router


@dataclass
class Block:
    """One MoE layer. `stacks` hold the experts' weights, and are empty if `module` is moe_gg's router."""

    name: str
    module: nn.Module
    num_experts: int
    stacks: list[nn.Module] = field(default_factory=list)


def _stacks(model: nn.Module) -> dict[nn.Module, int]:
    """Find the modules that hold routed experts, and count their experts."""
    stacks = {}
    for module in model.modules():
        owner: nn.Module
        if on_interface(module):  # its site would cost a probe
            owner, weight = module, stored(module, "down_proj")
        elif not isinstance(module, SharedExpert) and (site := find_site(module)) is not None:
            owner, weight = site.owner, site.weight
        else:
            continue
        stated = (vars(owner).get(name) for name in ("num_experts", "moe_num_experts"))
        stacks[owner] = next(filter(None, stated), (whole_shape(weight) or [0])[0])
    return stacks


def _may_route(module: nn.Module, stacks: dict[nn.Module, int]) -> bool:
    """Say whether a module holds parameters beside those of experts and their adapters."""
    if unwrapped(module) is not module:
        return False
    others = (child for child in module.children() if stacks.keys().isdisjoint(child.modules()))
    return bool([*module.parameters(recurse=False), *(p for child in others for p in child.parameters())])


def find_blocks(model: nn.Module) -> list[Block]:
    """List the smallest modules that have experts and a router, in the order of `model.modules()`."""
    check_model(model)
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    parents = {child: parent for parent in names for child in parent.children()}
    blocks: dict[nn.Module, Block] = {
        each: Block(name.removesuffix(".router"), each, each.num_experts)
        for each, name in names.items()
        if isinstance(each, Router)
    }
    stacks, foreign = _stacks(model), dict[nn.Module, Block]()
    for stack, count in stacks.items():
        entry = stack
        while entry in parents and not _may_route(parents[entry], stacks):
            entry = parents[entry]
        if entry not in parents:
            raise ValueError(f"found no router for the experts {names[stack]}; pass the module that has both")
        block = parents[entry]
        if not any(isinstance(unwrapped(each), Router) for each in block.children()):
            foreign.setdefault(block, Block(names[block], block, count)).stacks.append(stack)
    if not (blocks := blocks | foreign):
        raise ValueError(
            f"{type(model).__name__} has no moe_gg.MoE, and no experts that swap would recognise"
        )
    return [blocks[module] for module in names if module in blocks]


class Pass:
    """The running call of a transformers model.

    start: the position of its first token, or None outside such a model.
    cached: whether the call was given a cache.
    interleaved: whether another call has come between this one and the last that used its cache.
    """

    interleaved: bool

    def __init__(self) -> None:
        self._caches: weakref.WeakSet[object] = weakref.WeakSet()
        self._last_cache: int | None = None  # its id
        self.end()

    def begin(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        # The cache's argument is named differently between releases.
        cache = next((each for each in given.values() if hasattr(each, "get_seq_length")), None)
        self._mask = given.get("attention_mask")
        self.cached = cache is not None
        self.start: int | None = 0 if cache is None else _length(cache)
        self.interleaved |= bool(self.start) and cache in self._caches and id(cache) != self._last_cache
        self._last_cache = id(cache)
        if cache is not None:
            self._caches.add(cache)
            vars(cache)["reorder_cache"] = _refuse_beams

    def end(self, *_: object) -> None:
        self.start, self.cached, self.interleaved, self._mask = None, False, False, None

    def release(self) -> None:
        for cache in self._caches:
            vars(cache).pop("reorder_cache", None)

    def real(self, batch: int, length: int) -> Tensor | None:
        """Return a [batch, length] mask that is False for padding, or None if the call does not say."""
        if not isinstance(self._mask, Tensor) or self._mask.shape != (batch, (self.start or 0) + length):
            return None
        return self._mask[:, self.start :] != 0


def _length(cache: Any) -> int:
    """Count a cache's tokens. Its own answer is its first layer's, and linear attention keeps no tokens."""
    layers = (each for each in getattr(cache, "layers", ()) if hasattr(each, "get_seq_length"))
    return int(cache.get_seq_length() or max((each.get_seq_length() for each in layers), default=0))


def _refuse_beams(*_: object) -> NoReturn:
    raise ValueError(
        "beam search moves sequences between rows, so their routing cannot be followed. Use num_beams=1"
    )


def decoders(model: nn.Module, blocks: Sequence[Block]) -> list[nn.Module]:
    """Return the transformers models in `model` that hold some of the blocks."""
    routed = {block.module for block in blocks}
    models = filter(is_transformers_model, model.modules())
    return [each for each in models if not routed.isdisjoint(each.modules())]


@contextlib.contextmanager
def following_passes(model: nn.Module, blocks: Sequence[Block]) -> Iterator[Pass]:
    current = Pass()
    with contextlib.ExitStack() as undo:
        undo.callback(current.release)
        for module in decoders(model, blocks):
            undo.enter_context(module.register_forward_pre_hook(current.begin, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(current.end, always_call=True))
        yield current
