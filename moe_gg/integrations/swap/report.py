"""What `swap` did to each layer."""

from dataclasses import dataclass
from itertools import groupby

import torch

from moe_gg.activation import Activation
from moe_gg.integrations.packed import storage
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.swap.activation import Fused
from moe_gg.integrations.swap.sites import Site
from moe_gg.layers.explain import explain
from moe_gg.recipe import Recipe
from moe_gg.runtime.target import resolve_backend


@dataclass(frozen=True)
class SwappedLayer:
    """One swapped module. `backend` and `precision` hold for its weights' device and dtype at the swap."""

    name: str
    adapter: str  # the family of modules that it belongs to
    path: str  # "fused", or "unfused" and why
    activation: Activation | None
    recipe: str
    backend: str
    precision: str
    packed: str | None  # the format of its weights, unless they are floats

    @property
    def fused(self) -> bool:
        return self.activation is not None


@dataclass(frozen=True)
class SwapReport:
    """The swapped layers, those that `skip` named, and those that only look like experts."""

    layers: tuple[SwappedLayer, ...]
    skipped: tuple[str, ...]
    unrecognised: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"moe_gg swapped {len(self.layers)} of {sum(map(len, vars(self).values()))} expert modules"]
        for summary, layers in groupby(self.layers, _summary):
            lines += [f"  {summary}", *(f"    {layer.name or '(the model)'}" for layer in layers)]
        for reason, names in ("skipped", self.skipped), ("not recognised", self.unrecognised):
            if names:
                lines += [f"  {reason}, left as they were", *(f"    {name}" for name in names)]
        return "\n".join(lines)


def _summary(layer: SwappedLayer) -> str:
    weights = f"weights in {layer.packed}; " if layer.packed else ""
    return f"{layer.path}; {weights}{layer.precision}; backend {layer.backend}; adapter {layer.adapter}"


def describe(name: str, site: Site, recipe: Recipe, request: Request, backend: str) -> SwappedLayer:
    """Raises if `backend` cannot run on the weights' GPU. Weights on another device may yet be moved."""
    device, dtype = site.weight.device, site.weight.dtype
    uncast = recipe.forward is recipe.dgrad is recipe.wgrad is None
    precision = f"{str(dtype).removeprefix('torch.')} or autocast's dtype" if uncast else recipe.name
    try:
        running = resolve_backend(backend, torch.empty(0, dtype=dtype, device=device))
    except RuntimeError:
        if device.type == "cuda":
            raise
        running = None
    if running is None or device.type == "meta":
        running = f"{backend}, decided once the weights leave {device.type}"
    else:
        if not uncast:
            precision += ", emulated" if explain(recipe, running, device).emulated else ", native"
    activation = site.activation.activation if isinstance(site.activation, Fused) else None
    path = "fused" if activation else f"unfused ({site.activation})"
    format = request.instead_of(storage.format_of(site.owner))
    packed = None if format is None else storage.name_of(format)
    return SwappedLayer(name, site.family, path, activation, recipe.name, running, precision, packed)
