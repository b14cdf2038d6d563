"""Put a site on moe_gg, and take it off again."""

from torch import nn

from moe_gg.integrations.packed import storage
from moe_gg.integrations.swap import peft
from moe_gg.integrations.swap.activation import Fused
from moe_gg.integrations.swap.bypass import guard, unguard
from moe_gg.integrations.swap.interface import ConfigView
from moe_gg.integrations.swap.sites import Site
from moe_gg.integrations.swap.state import Swapped, plug_in, state_of
from moe_gg.integrations.swap.weights import load_checked
from moe_gg.layers.modules import patch, unpatch, unwrapped
from moe_gg.recipe import Recipe

_BEFORE = "moe_gg_before_swap"  # on the experts of a `moe_gg.MoE`: the recipe and backend to go back to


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
        if (state := state_of(module)) is not None:
            state.guard = guard(model, name, levels=2 if state.family == "dbrx" else 1)
            patch(model, _load_from_state_dict=load_checked)
        for child_name, child in module.named_children():
            peft.adopt(module, child_name, child)


def restore(model: nn.Module) -> None:
    """Undo `install` and `connect`. A packed module keeps its state, which says how to read its bytes."""
    unguard(model)
    for module in model.modules():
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
