"""Make transformers' own switch, `experts_implementation`, tell the truth about moe_gg.

transformers accepts any registered name on any family, and knows nothing of `swap`. It has no hook for
either, so these functions wrap methods of `PreTrainedModel`. Other models pass through.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from moe_gg.integrations.swap.families import find_site
from moe_gg.integrations.swap.install import connect, install, restore
from moe_gg.integrations.swap.interface import NAME, on_interface, unchecked_site
from moe_gg.integrations.swap.state import state_of
from moe_gg.recipe import Recipe

Choice = str | dict[str, str | None] | None  # one name, or one for each sub-model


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
    configs = (vars(each)["config"] for each in model.modules() if hasattr(type(each), "post_init"))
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
