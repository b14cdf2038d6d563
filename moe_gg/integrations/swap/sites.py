"""A site is one place in a model that can be swapped; patching it can be undone.

Patches are plain attributes that hold no closure, so a swapped model can be copied and pickled.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from moe_gg.activation import Activation
from moe_gg.runtime.torch_private import HOOKS, WRAPPED

# What LoRA, checkpointing, FSDP1 and `torch.compile` call the module inside their wrappers.
WRAPPERS = ("base_layer", *WRAPPED)

_RECORD = "_moe_gg_replaced"
_PARTITIONERS = ("torch.distributed.", "deepspeed.", "moe_gg.")


@dataclass
class Site:
    """`owner` holds the weights. `forwards` replace the given modules', and `attributes` the owner's."""

    adapter: str
    owner: nn.Module
    weight: Tensor
    activation: Activation | None = None
    unfused: str | None = None  # why, where `activation` is None
    forwards: dict[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    refusal: str | None = None


def origin(function: Any) -> str:
    """The Python module in which a callable was written, whatever `functools.wraps` has made it claim."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def is_hooked(module: nn.Module) -> bool:
    """Whether it has a hook that may read or change values, unlike those that gather parameters."""
    hooks = (hook for name in HOOKS for hook in vars(module)[name].values())
    return any(not (getattr(hook, "__module__", None) or "").startswith(_PARTITIONERS) for hook in hooks)


def stored(module: Any, name: str) -> Tensor:
    """A weight without LoRA's update, which must not be computed, or cached, just to read a shape."""
    if parametrize.is_parametrized(module, name) and module.parametrizations[name].is_tensor:
        return module.parametrizations[name].original
    return getattr(module, name)


def whole_shape(weight: Tensor) -> tuple[int, ...] | None:
    """The shape of a stack of weights, which ZeRO-3 keeps aside. None while FSDP1 has flattened it."""
    shape = tuple(getattr(weight, "ds_shape", weight.shape))
    return shape if len(shape) > 1 else None


def _forward_slot(module: nn.Module) -> str:
    own = vars(module)
    wrapped = "_old_forward" in own and origin(own.get("forward")).startswith("accelerate.")
    return "_old_forward" if wrapped else "forward"


def has_our_forward(module: nn.Module) -> bool:
    forward = vars(module).get(_forward_slot(module))
    return isinstance(forward, partial) and origin(forward).startswith("moe_gg.")


def foreign_forward(module: nn.Module) -> Callable[..., Any] | None:
    """What another library has put in place of the class's forward, if anything."""
    forward = vars(module).get(_forward_slot(module))
    own = has_our_forward(module) or getattr(forward, "__func__", None) is type(module).forward
    return None if own else forward


def is_swapped(module: nn.Module) -> bool:
    """Whether `swap` has redirected it, as opposed to transformers' own switch."""
    return not {"config", "forward"}.isdisjoint(vars(module).get(_RECORD, ()))


def patch(module: nn.Module, **attributes: Any) -> None:
    """Set attributes, remembering what each was, as a tuple that is empty if there was none."""
    own = vars(module)
    for name, value in attributes.items():
        before = (own[name],) if name in own and name != "forward" else ()
        own.setdefault(_RECORD, {}).setdefault(name, before)
        own[_forward_slot(module) if name == "forward" else name] = value


def unpatch(module: nn.Module) -> bool:
    """Undo every patch; say whether there was one."""
    own = vars(module)
    record = own.pop(_RECORD, {})
    for name, before in record.items():
        if before:
            own[name] = before[0]
        elif name != "forward":
            own.pop(name, None)
        elif _forward_slot(module) != "forward":
            own["_old_forward"] = MethodType(type(module).forward, module)
        elif foreign_forward(module) is None:
            own.pop("forward", None)
    return bool(record)
