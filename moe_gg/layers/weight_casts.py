"""Casting each weight once for several micro-batches."""

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from moe_gg.formats import Quantized
from moe_gg.kernels.steps import TORCH, TRITON, is_decoded
from moe_gg.recipe import Recipe


class WeightCasts:
    """One module's cast weights, while `reuse_weight_casts` is open."""

    def __init__(self) -> None:
        self.casts: dict[tuple[str, str, int], Quantized] = {}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the module is outside the scope, where nothing would ever drop these casts."""
        return type(None), ()

    def find(self, recipe: Recipe, product: str, which: int) -> Quantized | None:
        return self.casts.get((recipe.spec, product, which))

    def fill(self, recipe: Recipe, weights: list[Tensor | None], triton: bool, training: bool) -> None:
        """Cast what is not yet held. A stochastic cast is never held: its noise must be new each time."""
        steps = TRITON if triton and not torch.compiler.is_compiling() else TORCH
        for name, product in ("forward", recipe.forward), ("dgrad", recipe.dgrad if training else None):
            for which, w in enumerate(weights):
                if product is None or w is None or product.right.stochastic or self.find(recipe, name, which):
                    continue
                source = w.detach() if name == "forward" else w.detach().mT
                decoded = is_decoded(product, w.device, not triton)
                self.casts[recipe.spec, name, which] = steps.cast_weight(
                    source, product.right, decoded=decoded
                )


def _refuse_sharded(model: nn.Module, owners: dict[str, nn.Module]) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    for name, module in model.named_modules():
        if isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
            inside = set(module.modules())
            for owner in (key for key, candidate in owners.items() if candidate in inside):
                raise ValueError(
                    f"reuse_weight_casts would keep whole copies of the weights of {owner or 'the model'}, "
                    f"which FSDP shards (in {name or 'the root module'}); train without it"
                )


@contextlib.contextmanager
def reuse_weight_casts(model: nn.Module) -> Iterator[None]:
    """Inside, each expert weight is cast once. The caller promises that no weight changes meanwhile.

    Open it around the micro-batches of one optimizer step. The casts are freed on leaving.
    """
    owners = {name: module for name, module in model.named_modules() if hasattr(module, "weight_casts")}
    if not owners:
        raise ValueError(f"{type(model).__name__} has no moe_gg experts: build it with MoE, or swap it first")
    _refuse_sharded(model, owners)
    opened = [(module, WeightCasts()) for module in owners.values() if module.weight_casts is None]
    for module, casts in opened:
        module.weight_casts = casts  # type: ignore[assignment]
    try:
        yield
    finally:
        for module, casts in opened:
            module.weight_casts = None  # type: ignore[assignment]
            casts.casts.clear()
