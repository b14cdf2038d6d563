"""Casting each weight once for several micro-batches."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from moe_gg.formats import Quantized
from moe_gg.kernels.cast.fallback import cast_weight_torch
from moe_gg.kernels.cast.launcher import cast_weight, cast_weight_both
from moe_gg.kernels.gemm.select import decodes
from moe_gg.layers.experts.passes import Settings
from moe_gg.recipe import Recipe
from moe_gg.runtime.target import target_of
from moe_gg.runtime.torch_private import children, is_under_fsdp, version_of

_PRODUCTS = "forward", "dgrad"


class _Held(NamedTuple):
    cast: Quantized | Tensor
    source: Any  # its weight's `_stamp`


def _stamp(w: Tensor) -> Any:
    """Equal only for the same view of the same memory, not written since. A trace cannot ask."""
    if torch.compiler.is_compiling():
        return None
    return weakref.ref(w.untyped_storage()), w.storage_offset(), w.shape, w.stride(), version_of(w)


class WeightCasts:
    """One module's cast weights, while `reuse_weight_casts` is open."""

    def __init__(self, accumulate: bool) -> None:
        self.accumulate = accumulate
        self.held: dict[tuple[str, ...], _Held] = {}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the module is outside the scope, where nothing would ever drop these casts."""
        return type(None), ()

    def find(self, settings: Settings, product: str, which: str, w: Tensor | None) -> Any:
        """A weight as "forward" or "dgrad" multiplies by it, or None."""
        held = self.held.get(_key(settings, product, which))
        if held is None or w is None or not (torch.compiler.is_compiling() or held.source == _stamp(w)):
            return None
        return held.cast.mT if product == "dgrad" and isinstance(held.cast, Tensor) else held.cast

    def fill(self, settings: Settings, weights: dict[str, Tensor | None], training: bool) -> None:
        """Cast what is not yet held. A stochastic cast is never held: its noise must be new each time."""
        for which, w in weights.items():
            if w is None:
                continue
            names = [
                name for name in _PRODUCTS[: 1 + training] if self.find(settings, name, which, w) is None
            ]
            for name, cast in _casts(w.detach(), names, settings).items():
                self.held[_key(settings, name, which)] = _Held(cast, _stamp(w))


def _casts(w: Tensor, names: list[str], settings: Settings) -> dict[str, Any]:
    """What those products multiply by, less w itself and what is stochastic."""
    recipe, backend = settings.recipe, settings.backend
    products = {name: getattr(recipe, name) for name in names}
    plain = [name for name in names if products[name] is None]
    made: dict[str, Any] = {plain[0]: w.to(settings.dtype)} if plain and w.dtype != settings.dtype else {}
    casts = {name: each.right for name, each in products.items() if each and not each.right.stochastic}
    decoded = {name: _decodes(recipe.spec, name, w.device, backend) for name in casts}
    kernels = backend == "triton" and not torch.compiler.is_compiling()
    if kernels and len(casts) == 2 and decoded["forward"] == decoded["dgrad"]:
        both = cast_weight_both(w, (casts["forward"], casts["dgrad"]), decoded["forward"])
        return dict(zip(_PRODUCTS, both, strict=True))
    for name, cast in casts.items():
        source = w if name == "forward" else w.mT
        made[name] = (cast_weight if kernels else cast_weight_torch)(source, cast, decoded=decoded[name])
    return made


def _key(settings: Settings, product: str, which: str) -> tuple[str, ...]:
    """Autocast's copy of a weight serves both products."""
    if getattr(settings.recipe, product) is None:
        return str(settings.dtype), which
    return settings.recipe.spec, product, which


@torch.compiler.assume_constant_result
def _decodes(spec: str, product: str, device: torch.device, backend: str) -> bool:
    return decodes(getattr(Recipe.from_spec(spec), product), target_of(device, backend))


def _computed_on_each_call(model: nn.Module) -> set[nn.Module]:
    """Modules under an adapter or a parametrization, whose weights change with no optimizer step."""
    adapted = {children(module).get("base_layer") for module in model.modules()}
    return {
        module for module in model.modules() if module in adapted or "parametrizations" in children(module)
    }


@contextlib.contextmanager
def reuse_weight_casts(model: nn.Module, accumulate: bool = False) -> Iterator[None]:
    """Inside, each expert weight is cast once, by its recipe or by autocast, until it changes.

    Open it around the micro-batches of an optimizer step. The casts are freed by a step, and on leaving.
    With `accumulate`, `.backward()` adds the weights' gradients into `.grad` as it computes them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    owners: dict[str, Any] = {name: m for name, m in model.named_modules() if hasattr(m, "weight_casts")}
    if not owners:
        raise ValueError(f"{type(model).__name__} has no moe_gg experts: build it with MoE, or swap it first")
    for name, module in owners.items():
        if is_under_fsdp(module):
            raise ValueError(
                f"reuse_weight_casts would keep whole copies of the weights of {name or 'the model'}, "
                "which FSDP shards; train without it"
            )
    computed = _computed_on_each_call(model)
    free = [module for module in owners.values() if module.weight_casts is None and module not in computed]
    opened = {module: WeightCasts(accumulate) for module in free}

    def drop(*_: object) -> None:  # a fused optimizer leaves a tensor's version alone
        for casts in opened.values():
            casts.held.clear()

    for module, casts in opened.items():
        module.weight_casts = casts
    try:
        with register_optimizer_step_post_hook(drop):
            yield
    finally:
        drop()
        for module in opened:
            module.weight_casts = None
