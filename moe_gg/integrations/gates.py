"""Recognise the function between an expert's projections by evaluating it, since configs misname it."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from moe_gg.activation import _FUNCTIONS, Activation

Gate = Callable[[Tensor], Tensor]

_MAGNITUDES = (0.1, 1.0, 4.0, 16.0, 1e2, 1e4)
_SMALL, _HUGE = 0.25, 1e6  # below and above any clamp


def sample(*shape: int) -> Tensor:
    """Fixed normal values on the CPU, which leave the global generator alone."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agree(got: Tensor, want: Tensor) -> bool:
    """Whether each slice along the first axis is the same but for fp32 rounding."""
    if got.shape != want.shape:
        return False
    return bool(((got - want).flatten(1).norm(dim=1) <= 1e-5 * want.flatten(1).norm(dim=1)).all())


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def recognise(gate: Gate, width: int, gated: bool) -> Activation | None:
    """The Activation that equals `gate` on rows of `width` columns, if there is one."""
    rows = max(2, 1024 // width)
    h = torch.stack([sample(rows, width) * magnitude for magnitude in _MAGNITUDES])
    try:
        want = gate(h.flatten(0, 1).clone()).unflatten(0, h.shape[:2])
        return next((each for each in _candidates(gate, width, gated) if agree(each(h), want)), None)
    except RuntimeError:  # the gate needs tensors of its own, or a GPU
        return None


def _candidates(gate: Gate, width: int, gated: bool) -> Iterator[Activation]:
    """Activations with the constants that `gate` would have if it were one."""
    for interleaved in (False, True) if gated else (False,):

        def at(g: float, up: float, interleaved: bool = interleaved) -> float:
            pair = torch.tensor([[g, up]], dtype=torch.float32, device="cpu")
            h = pair.repeat(1, width // 2) if interleaved else pair.repeat_interleave(width // 2, 1)
            return gate(h if gated else pair[:, :1].repeat(1, width))[0, 0].item()

        value = (at(_SMALL, _SMALL) - at(_SMALL, 0)) / _SMALL if gated else at(_SMALL, 0)
        if not 0 < value < math.inf:
            continue
        offset = _rounded(at(_SMALL, 0) / value) if gated else 0.0
        reach = _rounded(at(_SMALL, _HUGE) / value - offset) if gated else _HUGE
        limit = reach if 0 < reach < _HUGE / 2 else None
        for function in _FUNCTIONS:
            yield Activation(function, gated, limit, 1.0, offset, interleaved)
        if value < _SMALL:
            alpha = _rounded(math.log(value / (_SMALL - value)) / _SMALL)
            yield Activation("silu", gated, limit, alpha, offset, interleaved)


def _rounded(estimate: float) -> float:
    return float(f"{estimate:.5g}")
