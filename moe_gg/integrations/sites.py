"""A site is one place in a model that can be swapped; patching it can be undone.

Patches are plain attributes that hold no closure, so a swapped model can be copied and pickled.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from moe_gg.activation import Activation

_RECORD = "_moe_gg_replaced"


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


def stand_in(module: nn.Module, **attributes: Any) -> Any:
    """A shallow copy to experiment on."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def has_other_state(module: nn.Module) -> bool:
    """Whether it holds tensors besides its projections, such as a learned gate that only now looks fixed."""
    return any("proj" not in name for name, _ in (*module.named_parameters(), *module.named_buffers()))


def _forward_slot(module: nn.Module) -> str:
    return "_old_forward" if "_old_forward" in vars(module) else "forward"  # accelerate's hooks wrap it


def foreign_forward(module: nn.Module) -> Callable[..., Any] | None:
    """What another library has put in place of the class's forward, if anything."""
    forward = vars(module).get(_forward_slot(module))
    ours = isinstance(forward, partial) and forward.func.__module__.startswith("moe_gg.")
    return None if ours or getattr(forward, "__func__", None) is type(module).forward else forward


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
