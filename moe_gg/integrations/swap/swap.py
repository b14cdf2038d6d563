"""Switch a model's experts to moe_gg and back, and report what became of each layer."""

import contextlib
from dataclasses import dataclass
from itertools import groupby
from os import PathLike
from typing import Any

import torch
from torch import nn

from moe_gg.activation import Activation
from moe_gg.integrations.packed import storage
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.swap import weights
from moe_gg.integrations.swap.activation import Fused
from moe_gg.integrations.swap.families import find_site
from moe_gg.integrations.swap.forward import obstacle
from moe_gg.integrations.swap.install import connect, install, restore
from moe_gg.integrations.swap.interface import NAME, on_interface
from moe_gg.integrations.swap.sites import Site, Skip, named_in, whole_shape
from moe_gg.layers.explain import explain
from moe_gg.layers.modules import check_model, foreign_forward
from moe_gg.recipe import Recipe
from moe_gg.runtime.target import resolve_backend

_ONLY_HERE = (
    'its weights are packed, and only moe_gg runs those. First decode them with swap(model, experts="bf16")'
)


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


def _describe(name: str, site: Site, recipe: Recipe, request: Request, backend: str) -> SwappedLayer:
    """Raises if `backend` cannot run on the weights' GPU. Weights on another device may yet be moved."""
    device, dtype = site.weight.device, site.weight.dtype
    uncast = recipe.forward is recipe.dgrad is recipe.wgrad is None
    precision = f"{str(dtype).removeprefix('torch.')} or autocast's dtype" if uncast else recipe.name
    running = None
    with contextlib.nullcontext() if device.type == "cuda" else contextlib.suppress(RuntimeError):
        running = resolve_backend(backend, torch.empty(0, dtype=dtype, device=device))
    if running is None or device.type == "meta":
        running = f"{backend}, decided once the weights leave {device.type}"
    elif not uncast:
        precision += ", emulated" if explain(recipe, running, device).emulated else ", native"
    activation = site.activation.activation if isinstance(site.activation, Fused) else None
    path = "fused" if activation else f"unfused ({site.activation})"
    format = request.instead_of(storage.format_of(site.owner))
    packed = None if format is None else storage.name_of(format)
    return SwappedLayer(name, site.family, path, activation, recipe.name, running, precision, packed)


def swap(
    model: nn.Module,
    recipe: str | PathLike[str] | Recipe = "bf16",
    *,
    experts: str | None = None,
    skip: Skip = (),
    backend: str = "auto",
) -> SwapReport:
    """Run the model's experts with moe_gg, in place. Routers, Parameters and the `state_dict` stay.

    `experts` replaces the experts' weights, a layer at a time: "nvfp4", "mxfp4" or "fp8_128x128" packs and
    freezes them, and "bf16" decodes packed ones to the model's dtype. Decoded ones train, unless the model
    has an adapter or is frozen whole. If that fails partway, each layer is either done or as it was.
    `skip` holds whole dot-separated parts of module names, with shell wildcards: "layers.0", 0, "*attention".
    A second call replaces the first. After a refusal the model is as it was.
    """
    check_model(model)
    request = Request.load(experts)
    report = _redirect(model, Recipe.load(recipe), request, skip, backend)
    adapted = any(hasattr(module, "peft_config") for module in model.modules())
    trainable = not adapted and any(each.requires_grad for each in model.parameters())
    before = [*map(storage.format_of, model.modules())]
    try:
        for layer in report.layers:  # only now, when no site keeps the old weights alive
            if on_interface(module := model.get_submodule(layer.name)):
                weights.repack(module, request, trainable)
    finally:
        for watcher in storage.watchers:
            watcher(model, before != [*map(storage.format_of, model.modules())])
    return report


def _redirect(model: nn.Module, recipe: Recipe, request: Request, skip: Skip, backend: str) -> SwapReport:
    names = {module: name for name, module in model.named_modules()}
    sites = {names[site.owner]: site for site in filter(None, map(find_site, names))}
    owners = {site.owner for site in sites.values()}
    unrecognised = [
        name for module, name in names.items() if module not in owners and _looks_like_experts(module)
    ]

    skipped = named_in(skip, [*sites, *unrecognised]) if sites else set()
    for module, name in names.items():
        if name in skipped and storage.is_packed(module):
            raise ValueError(f"cannot skip {name}: {_ONLY_HERE}")
        if name not in skipped and _is_quantised_by_transformers(module):
            raise ValueError(
                f"cannot swap {name or type(model).__name__}: it is transformers' own quantised "
                f"{type(module).__name__}, which has no backward. Load the model with moe_gg.from_pretrained"
            )
    chosen = {name: site for name, site in sites.items() if name not in skipped}
    if not chosen:
        raise ValueError(f"nothing to swap in {type(model).__name__}: {_why_nothing(sites, unrecognised)}")
    for name, site in chosen.items():
        if (reason := _refusal(name, site, request)) is not None:
            remedy = "" if storage.is_packed(site.owner) else ", or name it in skip="
            raise ValueError(f"cannot swap {name or type(model).__name__}: {reason}{remedy}")
    layers = tuple(_describe(name, site, recipe, request, backend) for name, site in chosen.items())

    restore(model)
    for site in chosen.values():
        install(site, recipe, backend)
    connect(model)
    left = tuple(name for name in unrecognised if name not in skipped)
    return SwapReport(layers, tuple(name for name in names.values() if name in skipped), left)


def unswap(model: nn.Module) -> None:
    """Undo `swap` and `compile`. A model loaded with our experts gets transformers' default ones."""
    check_model(model)
    for name, module in model.named_modules():
        if storage.is_packed(module):
            raise ValueError(f"cannot unswap {name or type(model).__name__}: {_ONLY_HERE}")
    restore(model)
    for module in model.modules():
        vars(module).pop("moe_gg_step", None)
    parts: list[Any] = [each for each in model.modules() if hasattr(each, "get_experts_implementation")]
    for part in parts:
        if NAME in (current := part.get_experts_implementation()).values():
            default = part.get_correct_experts_implementation(None)
            part.set_experts_implementation({key: default if v == NAME else v for key, v in current.items()})


def _looks_like_experts(module: nn.Module) -> bool:
    shapes = map(whole_shape, module.parameters(recurse=False))
    stacked = any(shape is None or len(shape) >= 3 for shape in shapes)
    return "expert" in type(module).__name__.lower() and (
        stacked or isinstance(module, nn.ModuleList | nn.ModuleDict)
    )


def _is_quantised_by_transformers(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__module__.startswith("transformers.integrations.") and kind.__name__.endswith("Experts")


def _why_nothing(sites: dict[str, Site], unrecognised: list[str]) -> str:
    if sites:
        return "skip= names every experts module"
    if unrecognised:
        return f"{unrecognised[0] or 'it'} does not compute stacked experts in a way that moe_gg recognises"
    return "it has no module that holds its experts' weights as one stacked tensor"


def _refusal(name: str, site: Site, request: Request) -> str | None:
    if any(map(foreign_forward, site.forwards)):
        return "another library has replaced its forward. Leave it out of that library's patching"
    return obstacle(site.weight) or site.refusal or weights.obstacle(name, site, request)
