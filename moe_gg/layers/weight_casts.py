"""Casting each weight once for several micro-batches."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from moe_gg.formats import Quantized
from moe_gg.kernels.steps import TORCH, TRITON, is_decoded
from moe_gg.recipe import Recipe


class _Held(NamedTuple):
    cast: Quantized
    source: Any  # its weight's `_stamp`


def _stamp(w: Tensor) -> Any:
    """Equal only for the same view of the same memory, not written since. A trace cannot ask."""
    if torch.compiler.is_compiling():
        return None
    version = 0 if w.is_inference() else w._version
    return weakref.ref(w.untyped_storage()), w.storage_offset(), w.shape, w.stride(), version


class WeightCasts:
    """One module's cast weights, while `reuse_weight_casts` is open."""

    def __init__(self) -> None:
        self.held: dict[tuple[str, str, int], _Held] = {}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the module is outside the scope, where nothing would ever drop these casts."""
        return type(None), ()

    def find(self, recipe: Recipe, product: str, which: int, w: Tensor | None) -> Quantized | None:
        held = self.held.get((recipe.spec, product, which))
        if held is None or w is None:
            return None
        return held.cast if torch.compiler.is_compiling() or held.source == _stamp(w) else None

    def fill(self, recipe: Recipe, weights: list[Tensor | None], triton: bool, training: bool) -> None:
        """Cast what is not yet held. A stochastic cast is never held: its noise must be new each time."""
        steps = TRITON if triton and not torch.compiler.is_compiling() else TORCH
        for name, product in ("forward", recipe.forward), ("dgrad", recipe.dgrad if training else None):
            for which, w in enumerate(weights):
                if product is None or w is None or product.right.stochastic:
                    continue
                if self.find(recipe, name, which, w) is None:
                    source = w.detach() if name == "forward" else w.detach().mT
                    decoded = is_decoded(product, w.device, not triton)
                    cast = steps.cast_weight(source, product.right, decoded=decoded)
                    self.held[recipe.spec, name, which] = _Held(cast, _stamp(w))


def _computed_on_each_call(model: nn.Module) -> set[nn.Module]:
    """Modules under an adapter or a parametrization, whose weights change with no optimizer step."""
    adapted = {module._modules.get("base_layer") for module in model.modules()}
    return {
        module for module in model.modules() if module in adapted or "parametrizations" in module._modules
    }


@contextlib.contextmanager
def reuse_weight_casts(model: nn.Module) -> Iterator[None]:
    """Inside, each expert weight is cast once, and again only after it has changed.

    Open it around the micro-batches of an optimizer step. The casts are freed by a step, and on leaving.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    owners: dict[str, Any] = {name: m for name, m in model.named_modules() if hasattr(m, "weight_casts")}
    if not owners:
        raise ValueError(f"{type(model).__name__} has no moe_gg experts: build it with MoE, or swap it first")
    for name, module in owners.items():
        if getattr(module, "_is_fsdp_managed_module", False):
            raise ValueError(
                f"reuse_weight_casts would keep whole copies of the weights of {name or 'the model'}, "
                "which FSDP shards; train without it"
            )
    computed = _computed_on_each_call(model)
    opened = {m: WeightCasts() for m in owners.values() if m.weight_casts is None and m not in computed}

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
