"""How tokens choose their experts."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self, cast

from torch import Tensor, nn

from moe_gg.kernels.router.losses import LOSSES
from moe_gg.kernels.router.scores import SCORES


class _TrueByDefault(int):
    """A default that reads as True but can be told from an explicit True, even after `replace`."""

    def __repr__(self) -> str:
        return "True"

    def __deepcopy__(self, memo: object) -> bool:  # what `dataclasses.asdict` gives
        return True


@dataclass(frozen=True)
class RoutingConfig:
    """How tokens choose experts. The default is Mixtral's and Qwen3's: softmax, top-k, renormalise.

    score: "softmax", "sigmoid" or "sqrt_softplus".
    renormalize, scale: a token's weights are divided by their sum, then multiplied by `scale`. With
        `top_k=1`, `renormalize` must be given.
    groups, top_groups, group_top: the experts form `groups` equal groups, each rated by the sum of its
        `group_top` best scores, and a token chooses only within its `top_groups` best groups.
    capacity_factor: in training, an expert keeps its first ceil(factor * T * K / E) slots; the others get -1.
    balance_loss, sequence_loss, z_loss: coefficients of the auxiliary losses.
    bias_rate: the step by which `update_balance` moves the selection bias.
    """

    score: str = "softmax"
    renormalize: bool = cast(bool, _TrueByDefault(1))
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    capacity_factor: float | None = None
    balance_loss: float = 0.0
    sequence_loss: float = 0.0
    z_loss: float = 0.0
    bias_rate: float = 0.0
    group_top: int = 2

    def __post_init__(self) -> None:
        if self.score not in SCORES:
            raise ValueError(f"score must be one of {', '.join(SCORES)}, got {self.score!r}")
        if not isinstance(self.renormalize, bool | _TrueByDefault):
            raise ValueError(f"renormalize must be True or False, got {self.renormalize!r}")
        for name in "groups", "top_groups", "group_top":
            object.__setattr__(self, name, checked_size(name, getattr(self, name)))
        if self.top_groups > self.groups:
            raise ValueError(f"top_groups={self.top_groups} is more than groups={self.groups}")
        positive = ["scale"] if self.capacity_factor is None else ["scale", "capacity_factor"]
        for name in (*positive, *LOSSES, "bias_rate"):
            value, least = getattr(self, name), "above 0" if name in positive else "of 0 or more"
            finite = isinstance(value, Real) and 0 <= float(value) < math.inf
            if not finite or (value == 0 and name in positive):
                raise ValueError(f"{name} must be a finite number {least}, got {value!r}")
            object.__setattr__(self, name, float(value))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def renormalizes_by_default(self) -> bool:
        return isinstance(self.renormalize, _TrueByDefault)

    @property
    def has_losses(self) -> bool:
        return bool(self.balance_loss or self.sequence_loss or self.z_loss)


def refuse_routing_field(name: str, value: object) -> None:
    """Refuse an assignment such as `layer.bias_rate = 0`, which would make an attribute nothing reads."""
    if name in RoutingConfig.__dataclass_fields__ and not isinstance(value, nn.Module | Tensor):
        raise AttributeError(
            f"{name} is a field of RoutingConfig: set layer.routing = replace(layer.routing, {name}=...)"
        )


def checked_size(name: str, size: object) -> int:
    """Return a positive size as a Python int, since kernels and compilers do not take NumPy's."""
    if not isinstance(size, Integral) or int(size) < 1:
        raise ValueError(f"{name} must be a positive integer, got {size!r}")
    return int(size)
