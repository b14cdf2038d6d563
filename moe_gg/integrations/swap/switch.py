"""Make transformers' own switch, `experts_implementation`, tell the truth about moe_gg.

transformers accepts any registered name on any family, and knows nothing of `swap` or of what it packs. It
has no hook for these, so four methods of `PreTrainedModel` are wrapped. Other models pass through.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from moe_gg.integrations.checkpoints.saving import save_pretrained
from moe_gg.integrations.swap.bypass import callers, unwatch, watch
from moe_gg.integrations.swap.families import on_interface
from moe_gg.integrations.swap.forward import Options, give_options
from moe_gg.integrations.swap.peft import lend_through
from moe_gg.integrations.swap.sites import is_swapped, unpatch
from moe_gg.recipe import Recipe

NAME = "moe_gg"


def adopt(experts: nn.Module) -> None:
    """Give bf16 options to a module that was switched by name and not by `swap`."""
    give_options(experts, Options(Recipe.load("bf16"), "auto"))


def _names(request: str | dict[str, str | None] | None) -> set[str | None]:
    return set(request.values()) if isinstance(request, dict) else {request}


def _follow_config(model: nn.Module) -> bool:
    """Adopt and watch the experts whose config names moe_gg, and release the rest. Say if any does."""
    interface: dict[str, Any] = {name: each for name, each in model.named_modules() if on_interface(each)}
    chosen = {name for name, each in interface.items() if each.config._experts_implementation == NAME}
    for name, experts in interface.items():
        if name not in chosen and "moe_gg_options" in vars(experts):
            for module in experts, *callers(model, name, name):
                unwatch(module)
            unpatch(experts)
    for name in chosen:
        if not is_swapped(interface[name]):
            adopt(interface[name])
            watch(interface[name], name, callers(model, name, name))
    if chosen:
        lend_through(model)
    return bool(chosen)


def _does_nothing(model: nn.Module) -> ValueError:
    return ValueError(
        f'experts_implementation="{NAME}" would do nothing: it reaches no experts of {type(model).__name__} '
        "on transformers' experts interface. Leave it out, and call moe_gg.swap(model)"
    )


def _is_part_of_another(model: PreTrainedModel) -> bool:
    """Whether a larger model is building it. A vision tower gets the name too, and has no experts."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
    return False


def _post_init(stock: Callable[..., None], model: PreTrainedModel) -> None:
    stock(model)
    configs = (each.config for each in model.modules() if isinstance(each, PreTrainedModel))
    named = any(config._experts_implementation == NAME for config in configs)
    if named and not _is_part_of_another(model) and not _follow_config(model):
        raise _does_nothing(model)


def _get(stock: Callable[..., dict[str, Any]], model: PreTrainedModel) -> dict[str, Any]:
    """This also keeps `generate()` from switching a swapped model to `batched_mm`."""
    names = stock(model)
    return dict.fromkeys(names, NAME) if any(map(is_swapped, model.modules())) else names


def _set(stock: Callable[..., None], model: PreTrainedModel, experts_implementation: Any) -> None:
    asked = _names(experts_implementation)
    if any(map(is_swapped, model.modules())):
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


def _wrap(name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(PreTrainedModel, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs)

    setattr(PreTrainedModel, name, method)


def install() -> None:
    _wrap("post_init", _post_init)
    _wrap("get_experts_implementation", _get)
    _wrap("set_experts_implementation", _set)
    _wrap("save_pretrained", save_pretrained)
