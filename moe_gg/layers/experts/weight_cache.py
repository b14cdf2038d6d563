"""`reuse_weight_casts`: cast each weight once for several micro-batches.

The cache is read inside the experts' ops, as they run. So a trace, a checkpoint's recomputation and a
compiled graph are the same whatever it holds.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from moe_gg.kernels.cast.fallback import cast_weight_torch
from moe_gg.kernels.cast.launcher import cast_weight, cast_weight_both
from moe_gg.kernels.gemm.select import decodes
from moe_gg.layers.checks import Weight
from moe_gg.layers.experts.projection import Projection
from moe_gg.layers.experts.run import Settings
from moe_gg.layers.modules import options_of
from moe_gg.runtime.target import target_of
from moe_gg.runtime.tensors import is_plain
from moe_gg.runtime.torch_private import is_under_fsdp, raw_stream, version_of


class WeightCasts:
    """What a module carries as `weight_casts` while `reuse_weight_casts` is open."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the module is outside the block."""
        return type(None), ()


class CachedWeight:
    """One parameter's casts. Each stream makes its own, so none reads a cast before it is written."""

    def __init__(self, parameter: Tensor, accumulate: bool) -> None:
        self.parameter, self.accumulate = parameter, accumulate
        self.memory, self.version = weakref.ref(parameter.untyped_storage()), version_of(parameter)
        self.casts: dict[tuple[object, ...], Weight | None] = {}
        self.streams: set[int] = set()

    def cast(self, w: Tensor, dgrad: bool, settings: Settings) -> Weight | None:
        """Return the view w of the parameter, or for dgrad `w.mT`, as that GEMM multiplies by it."""
        if self.version != (version := version_of(self.parameter)):
            self.version, self.casts = version, {}
        self.streams.add(stream := raw_stream(w.device))
        view = stream, w.shape, w.stride()
        if (settings.recipe.dgrad if dgrad else settings.recipe.forward) is None:
            if (key := (*view, settings.dtype)) not in self.casts:  # autocast's copy serves both GEMMs
                self.casts[key] = w.detach().to(settings.dtype)
            return self.casts[key].mT if dgrad else self.casts[key]  # type: ignore[union-attr]
        of_recipe = *view, settings.recipe.spec, settings.backend
        if (*of_recipe, dgrad) not in self.casts:
            made = _casts(w.detach(), dgrad, settings)
            self.casts |= {(*of_recipe, which): cast for which, cast in made.items()}
        return self.casts[*of_recipe, dgrad]


def _casts(w: Tensor, dgrad: bool, settings: Settings) -> dict[bool, Weight | None]:
    """Cast w for forward or for dgrad, and for both if one read can serve them.

    A stochastic cast is never held: its noise must be new each time.
    """
    target, gemms = target_of(w.device, settings.backend), (settings.recipe.forward, settings.recipe.dgrad)
    first, second = (each if each and not each.right.stochastic else None for each in gemms)
    if first and second and target.kernels and settings.training and not dgrad:
        if (decoded := decodes(first, target)) == decodes(second, target):
            return dict(
                zip((False, True), cast_weight_both(w, (first.right, second.right), decoded), strict=True)
            )
    if (gemm := second if dgrad else first) is None:
        return {dgrad: None}
    make = target.pick(cast_weight, cast_weight_torch)
    return {dgrad: make(w.mT if dgrad else w, gemm.right, decoded=decodes(gemm, target))}


_by_address: dict[int, CachedWeight] = {}  # the parameters of every open block


def cached(w: Weight) -> CachedWeight | None:
    """Find the parameter that w is a view of. A CUDA graph gets none: it would replay stale casts."""
    if not isinstance(w, Tensor) or not is_plain(w) or (found := _by_address.get(w.data_ptr())) is None:
        return None
    capturing = w.is_cuda and torch.cuda.is_current_stream_capturing()
    return found if found.memory() is w.untyped_storage() and not capturing else None


def with_cached_casts(settings: Settings, *args: object, dgrad: bool = False) -> Sequence[object]:
    """Give each projection among an op's arguments its cached cast."""
    prepared = [settings, *args]
    for index, each in enumerate(prepared if settings.reuses_casts else ()):
        if isinstance(each, Projection) and (found := cached(w := each.weight)):
            if (cast := found.cast(w.mT if dgrad else w, dgrad, settings)) is not None:
                prepared[index] = each._replace(weight=cast)
    return prepared


@contextlib.contextmanager
def reuse_weight_casts(model: nn.Module, accumulate: bool = False) -> Iterator[None]:
    """Inside, each expert weight is cast once, by its recipe or by autocast, until it changes.

    Open it around the micro-batches of an optimizer step. The casts are freed by a step, and on leaving.
    With `accumulate`, `.backward()` adds the weights' gradients into `.grad` as it computes them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    holders = {name: (each, options_of(each)) for name, each in model.named_modules()}
    holders = {name: pair for name, pair in holders.items() if hasattr(pair[1], "weight_casts")}
    if not holders:
        raise ValueError(f"{type(model).__name__} has no moe_gg experts: build it with MoE, or swap it first")
    for name, (module, _) in holders.items():
        if is_under_fsdp(module):
            raise ValueError(
                f"reuse_weight_casts would keep whole copies of the weights of {name or 'the model'}, "
                "which FSDP shards; train without it"
            )
    opened = [(module, holder) for module, holder in holders.values() if holder.weight_casts is None]
    with torch.no_grad():
        weights = [p.to_local() if hasattr(p, "to_local") else p for m, _ in opened for p in m.parameters()]
    # A write to an inference tensor leaves no trace.
    watchable = (
        w for w in weights if is_plain(w) and not w.is_inference() and w.data_ptr() not in _by_address
    )
    ours = {w.data_ptr(): CachedWeight(w, accumulate) for w in watchable}

    def drop(*_: object) -> None:  # a fused optimizer leaves a tensor's version alone
        for each in ours.values():
            each.casts.clear()

    try:
        _by_address.update(ours)
        for _, holder in opened:
            holder.weight_casts = WeightCasts()
        with register_optimizer_step_post_hook(drop):
            yield
    finally:
        for address in ours:
            _by_address.pop(address, None)
        for _, holder in opened:
            holder.weight_casts = None
