"""A site is one place in a model that can be swapped."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.nn.utils import parametrize

from moe_gg.integrations.swap.activation import Fused
from moe_gg.layers.peft import Stacks


@dataclass
class Site:
    """`owner` holds the weights, and `forwards` are to replace the given modules' own."""

    family: str
    owner: nn.Module
    weight: Tensor
    activation: Fused | str = ""  # or why it cannot be fused
    forwards: dict[nn.Module, Callable[..., object]] = field(default_factory=dict)
    lora_stacks: Stacks = Stacks()
    refusal: str | None = None


def stored(module: nn.Module, name: str) -> Tensor:
    """Return a weight without its parametrization, which must not be computed just to read a shape."""
    if parametrize.is_parametrized(module, name):
        return next(module.get_submodule(f"parametrizations.{name}").parameters(recurse=False))
    return getattr(module, name)


def whole_shape(weight: Tensor) -> tuple[int, ...] | None:
    """Return the shape of a stack of weights, which ZeRO-3 keeps aside, or None while FSDP1 has it flat."""
    shape = tuple(getattr(weight, "ds_shape", weight.shape))
    return shape if len(shape) > 1 else None
