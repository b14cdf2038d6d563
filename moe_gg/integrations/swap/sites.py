"""A site is one place in a model that can be swapped. `skip=` names those to leave alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.utils import parametrize

from moe_gg.integrations.swap.activation import Fused
from moe_gg.layers.peft import Stacks

ANY_WIDTH = 64  # for weights whose shape FSDP1 hides
Skip = Iterable[str | int] | str | int
Forwards = dict[nn.Module, Callable[..., object]]


@dataclass
class Site:
    """`owner` holds the weights, and `forwards` are to replace the given modules' own."""

    family: str
    owner: nn.Module
    weight: Tensor
    activation: Fused | str = ""  # or why it cannot be fused
    forwards: Forwards = field(default_factory=dict)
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


def patterns(skip: Skip) -> tuple[str | int, ...]:
    return (skip,) if isinstance(skip, str | int) else tuple(skip)


def named_in(skip: Skip, names: Sequence[str]) -> set[str]:
    """Return the `names` in which whole dot-separated parts match a pattern. Each pattern must match one."""
    skipped: set[str] = set()
    for pattern in patterns(skip):
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(f"skip={pattern!r} matches no experts; they have names like {names[0]!r}")
        skipped |= matches
    return skipped
