"""The function between an expert's two projections."""

import json
import math
from dataclasses import dataclass, field
from numbers import Real

import torch
import torch.nn.functional as F

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


@dataclass(frozen=True)
class Activation:
    """Computes `function(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`; ungated, the first factor.

    `silu` is `g * sigmoid(alpha * g)`. The gate is the first half of the columns, or the even columns
    if `interleaved`.
    """

    function: str = "silu"
    gated: bool = True
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0
    interleaved: bool = False
    _spec: str = field(init=False, repr=False, compare=False)  # the fields as a string, for registered ops

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"function must be one of {', '.join(FUNCTIONS)}; got {self.function!r}")
        for name in ("limit", "alpha", "offset") if self.limit is not None else ("alpha", "offset"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not math.isfinite(value):
                raise ValueError(f"{name} must be a finite number; got {value!r}")
            object.__setattr__(self, name, float(value))
        if not (isinstance(self.gated, bool) and isinstance(self.interleaved, bool)):
            raise ValueError(
                f"gated and interleaved must be True or False; got {self.gated!r}, {self.interleaved!r}"
            )
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit must be positive or None; got {self.limit}")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha applies to silu only; got alpha={self.alpha} with {self.function}")
        if not self.gated and (self.offset != 0 or self.interleaved):
            raise ValueError("offset and interleaved apply to gated activations only")
        values = [self.function, self.gated, self.limit, self.alpha, self.offset, self.interleaved]
        object.__setattr__(self, "_spec", json.dumps(values))

    @property
    def spec(self) -> str:
        return self._spec

    @staticmethod
    def from_spec(spec: str) -> "Activation":
        return Activation(*json.loads(spec))

    @staticmethod
    def load(activation: "str | Activation") -> "Activation":
        if isinstance(activation, Activation):
            return activation
        if not isinstance(activation, str) or activation.lower() not in _NAMED:
            raise ValueError(
                f"activation must be an Activation or one of {', '.join(_NAMED)}; got {activation!r}"
            )
        return _NAMED[activation.lower()]

    def __call__(self, h: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return self._gate(h)
        gate, up = self._split(h)
        if self.limit is not None:
            up = torch.where(up.abs() > self.limit, up.clamp(-self.limit, self.limit), up)
        return self._gate(gate) * (up + self.offset if self.offset else up)

    def _split(self, h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        half = h.shape[-1] // 2
        return (h[..., 0::2], h[..., 1::2]) if self.interleaved else (h[..., :half], h[..., half:])

    def _gate(self, g: torch.Tensor) -> torch.Tensor:
        if self.limit is not None:
            # As in the kernels, a value at the limit has a gradient. `clamp` gives it none from torch 2.14.
            g = torch.where(g > self.limit, self.limit, g)
        if self.function == "silu":
            return F.silu(g) if self.alpha == 1 else g * torch.sigmoid(self.alpha * g)
        if self.function in ("gelu", "gelu_tanh"):
            return F.gelu(g, approximate="none" if self.function == "gelu" else "tanh")
        return F.relu(g) if self.function == "relu" else F.relu(g).square()


_NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "reglu": Activation("relu"),
    "relu2": Activation("relu2", gated=False),
    "gelu": Activation("gelu", gated=False),
    "silu": Activation("silu", gated=False),
}
