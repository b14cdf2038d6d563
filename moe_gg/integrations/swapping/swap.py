"""Switch a model's experts to moe_gg, and back."""

import importlib
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from os import PathLike

from torch import nn

from moe_gg.integrations.adapters import find_site
from moe_gg.integrations.running import Options, give_options, obstacle
from moe_gg.integrations.swapping.bypass import callers, unwatch, watch
from moe_gg.integrations.swapping.report import SwapReport, describe
from moe_gg.integrations.swapping.sites import Site, foreign_forward, patch, unpatch, whole_shape
from moe_gg.integrations.swapping.snapshots import Snapshot
from moe_gg.recipe import Recipe


def swap(
    model: nn.Module,
    recipe: str | PathLike[str] | Recipe = "bf16",
    *,
    skip: Iterable[str | int] | str = (),
    backend: str = "auto",
) -> SwapReport:
    """Run the model's experts with moe_gg, in place. Routers, Parameters and the `state_dict` stay.

    `skip` holds runs of whole parts of module names, with shell wildcards: "layers.0", 0, "*attention".
    A second call replaces the first. After an error the model is as it was.
    """
    _check_model(model)
    recipe = Recipe.load(recipe)
    names = {module: name for name, module in model.named_modules()}
    found = {name: site for module, name in names.items() if (site := find_site(module)) is not None}
    sites = {names[site.owner]: site for site in found.values()}
    owners = {site.owner for site in sites.values()}
    unrecognised = [
        name for module, name in names.items() if module not in owners and _looks_like_experts(module)
    ]

    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str | int) else skip:
        matches = {name for name in (*sites, *unrecognised) if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if sites and not matches:
            raise ValueError(
                f"skip={pattern!r} matches no experts; they have names like {next(iter(sites))!r}"
            )
        skipped |= matches
    chosen = {name: site for name, site in sites.items() if name not in skipped}
    if not chosen:
        raise ValueError(f"nothing to swap in {type(model).__name__}: {_why_nothing(sites, unrecognised)}")
    for name, site in chosen.items():
        if (reason := _refusal(site)) is not None:
            raise ValueError(f"cannot swap {name or type(model).__name__}: {reason}, or name it in skip=")
    layers = tuple(describe(name, site, recipe, backend) for name, site in chosen.items())

    if "transformers.modeling_utils" in sys.modules:  # its `set_experts_implementation` must know of swaps
        importlib.import_module("moe_gg.integrations.transformers")
    restore(model)
    for where, site in found.items():
        if (name := names[site.owner]) in chosen:
            _install(site, recipe, backend)
            if site.adapter != "moe_gg":
                watch(site.owner, name, callers(model, where, name))
    left = tuple(name for name in unrecognised if name not in skipped)
    return SwapReport(layers, tuple(name for name in names.values() if name in skipped), left)


def unswap(model: nn.Module) -> None:
    """Undo `swap`. A model loaded with `experts_implementation="moe_gg"` gets transformers' default."""
    _check_model(model)
    restore(model)
    for module in model.modules():
        if hasattr(module, "get_experts_implementation"):
            current = module.get_experts_implementation()  # type: ignore[operator]
            if "moe_gg" in current.values():
                default = module.get_correct_experts_implementation(None)  # type: ignore[operator]
                module.set_experts_implementation(  # type: ignore[operator]
                    {key: default if name == "moe_gg" else name for key, name in current.items()}
                )


def restore(model: nn.Module) -> None:
    """Remove every hook and patch of ours."""
    for module in model.modules():
        unwatch(module)
        unpatch(module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _looks_like_experts(module: nn.Module) -> bool:
    shapes = map(whole_shape, module.parameters(recurse=False))
    stacked = any(shape is None or len(shape) >= 3 for shape in shapes)
    return "expert" in type(module).__name__.lower() and (
        stacked or isinstance(module, nn.ModuleList | nn.ModuleDict)
    )


def _why_nothing(sites: dict[str, Site], unrecognised: list[str]) -> str:
    if sites:
        return "skip= names every experts module"
    if unrecognised:
        return f"{unrecognised[0] or 'it'} does not compute stacked experts in a way that moe_gg recognises"
    return "it has no module that holds its experts' weights as one stacked tensor"


def _refusal(site: Site) -> str | None:
    if any(map(foreign_forward, site.forwards)):
        return "another library has replaced its forward. Leave it out of that library's patching"
    return obstacle(site.weight) or site.refusal


def _install(site: Site, recipe: Recipe, backend: str) -> None:
    if site.adapter == "moe_gg":
        patch(site.owner, recipe=recipe, backend=backend)
        return
    give_options(site.owner, Options(recipe, backend, site.activation))
    patch(site.owner, weight_casts=None, **site.attributes)
    if whole_shape(site.weight) is not None:
        patch(site.owner, moe_gg_snapshot=Snapshot(site.owner))
    for module, forward in site.forwards.items():
        patch(module, forward=partial(forward, module))
