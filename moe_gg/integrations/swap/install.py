"""Put a site on moe_gg and take it off again, for `swap` or for transformers' `experts_implementation`.

transformers accepts any registered name on any family, and knows nothing of `swap`. It has no hook for
either, so the last three functions wrap methods of `PreTrainedModel`. Other models pass through.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from moe_gg.integrations.packed import storage
from moe_gg.integrations.swap import padding, peft
from moe_gg.integrations.swap.activation import Fused
from moe_gg.integrations.swap.bypass import guard, unguard
from moe_gg.integrations.swap.families import find_site
from moe_gg.integrations.swap.interface import NAME, ConfigView, on_interface, unchecked_site
from moe_gg.integrations.swap.sites import Site, whole_shape
from moe_gg.integrations.swap.state import Swapped, plug_in, state_of
from moe_gg.integrations.swap.weights import load_checked
from moe_gg.layers.modules import is_transformers_model, patch, unpatch, unwrapped
from moe_gg.layers.router.swapped import SwappedTally
from moe_gg.recipe import Recipe

_BEFORE = "moe_gg_before_swap"  # on the experts of a `moe_gg.MoE`: the recipe and backend to go back to
Choice = str | dict[str, str | None] | None  # one name, or one for each sub-model


def install(site: Site, recipe: Recipe, backend: str, by_name: bool = False) -> None:
    """Redirect the site's calls. Weights that are packed stay so."""
    own = vars(site.owner)
    if site.family == "moe_gg":
        own.setdefault(_BEFORE, {"recipe": own["recipe"], "backend": own["backend"]})
        own.update(recipe=recipe, backend=backend)
        return
    fused = site.activation if isinstance(site.activation, Fused) else None
    formats = own["moe_gg"].formats if "moe_gg" in own else None
    own["moe_gg"] = Swapped(site.family, recipe, backend, fused, site.lora_stacks, formats, by_name)
    if site.family not in ("aria", "jetmoe"):  # their rows arrive sorted, with padding among them
        shape = whole_shape(site.weight) or [own.get("num_experts", 0)]  # or else the first count tells
        has_dummies = site.family == "interface" and bool(getattr(own["config"], "zero_expert_num", 0))
        own["moe_gg"].tally = SwappedTally(own.get("moe_num_experts", shape[0]), has_dummies)
    if site.family == "interface" and not by_name:
        own["config"] = ConfigView(own["config"])
    patch(site.owner, extra_repr=_shown, _load_from_state_dict=load_checked)
    for module, forward in site.forwards.items():
        patch(module, forward=forward)


def connect(model: nn.Module) -> None:
    """Guard the model's swapped experts, and let peft's wrappers, present or later, know of them."""
    plug_in()
    unguard(model)
    for name, module in model.named_modules():
        padding.watch(module)
        if (state := state_of(module)) is not None:
            state.guard = guard(model, name, levels=2 if state.family == "dbrx" else 1)
            patch(model, _load_from_state_dict=load_checked)
        for child_name, child in module.named_children():
            peft.adopt(module, child_name, child)


def restore(model: nn.Module) -> None:
    """Undo `install` and `connect`. A packed module keeps its state, which says how to read its bytes."""
    unguard(model)
    for module in model.modules():
        padding.unwatch(module)
        own = vars(module)
        own.update(own.pop(_BEFORE, {}))
        if isinstance(own.get("config"), ConfigView):
            own["config"] = own["config"]._config
        if not storage.is_packed(module):
            own.pop("moe_gg", None)
        if not hasattr(type(unwrapped(module)), "lora_stacks"):  # peft's wrappers around a `moe_gg.MoE` stay
            unpatch(module)


def _shown(module: nn.Module) -> str:
    state = vars(module)["moe_gg"]
    ours = f"moe_gg: recipe={state.recipe.name}, backend={state.backend}"
    return ", ".join(filter(None, (type(module).extra_repr(module), ours)))


def _names(choice: Choice) -> set[str | None]:
    return set(choice.values()) if isinstance(choice, dict) else {choice}


def _is_swapped(model: nn.Module) -> bool:
    return any(state and not state.by_name for state in map(state_of, model.modules()))


def _follow_config(model: nn.Module) -> bool:
    """Take the experts whose config names moe_gg, and release the rest. Say whether any config does."""
    experts = [*filter(on_interface, model.modules())]
    chosen = [each for each in experts if each.config._experts_implementation == NAME]
    if not _is_swapped(model):
        restore(model)
        for each in chosen:
            install(unchecked_site(each), Recipe.load("bf16"), "auto", by_name=True)
        connect(model)
    return bool(chosen)


def _does_nothing(model: nn.Module) -> ValueError:
    return ValueError(
        f'experts_implementation="{NAME}" would do nothing: it reaches no experts of {type(model).__name__} '
        "on transformers' experts interface. Leave it out, and call moe_gg.swap(model)"
    )


def post_init(stock: Callable[..., None], model: nn.Module) -> None:
    """A model with no experts at all passes: it may be the vision tower of one that has some."""
    stock(model)
    configs = (vars(each)["config"] for each in model.modules() if is_transformers_model(each))
    if any(config._experts_implementation == NAME for config in configs) and not _follow_config(model):
        if any(map(find_site, model.modules())):
            raise _does_nothing(model)


def get_implementation(stock: Callable[..., dict[str, str]], model: nn.Module) -> dict[str, str]:
    """This also keeps `generate()` from switching a swapped model to `batched_mm`."""
    names = stock(model)
    return dict.fromkeys(names, NAME) if _is_swapped(model) else names


def set_implementation(stock: Callable[..., None], model: Any, experts_implementation: Choice) -> None:
    asked = _names(experts_implementation)
    if _is_swapped(model):
        if asked != {NAME}:
            raise ValueError(
                f"cannot switch to {experts_implementation!r}: the experts of {type(model).__name__} are "
                "swapped to moe_gg. Call moe_gg.unswap(model) first"
            )
        return
    before = model.get_experts_implementation()
    stock(model, experts_implementation)
    if NAME in asked | _names(before) and not _follow_config(model) and NAME in asked:
        stock(model, before)
        _follow_config(model)
        raise _does_nothing(model)
