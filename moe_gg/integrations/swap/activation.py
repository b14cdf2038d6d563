"""Recognise the function between an expert's projections by evaluating it, since configs misname it."""

import math
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from moe_gg.activation import FUNCTIONS, Activation
from moe_gg.integrations.swap.probing import agree, in_mode, isolated, response, sample
from moe_gg.integrations.swap.sites import is_hooked
from moe_gg.integrations.swap.snapshots import Snapshot

Gate = Callable[[Tensor], Tensor]
Finding = tuple[Activation | None, str | None]  # the activation to fuse, or why there is none

UNKNOWN = "unknown gate"
ANY_WIDTH = 64  # until the first call shows the true one

_MAGNITUDES = (0.1, 1.0, 4.0, 16.0, 1e2, 1e4)
_SMALL, _HUGE = 0.25, 1e6  # below and above any clamp
_WEIGHTS = re.compile(
    r"(parametrizations\.)?(gate_up|up|down)_proj(_bias|_scales|_factors)?\b|moe_gg_float|_flat_param"
)


def examine(module: nn.Module, gate: Gate, width: int, gated: bool) -> Finding:
    """The Activation that can stand for the module's gate, in training and in evaluation."""
    inner = [(name, each) for name, each in module.named_modules() if not name.startswith("parametrizations")]
    tensors = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    tensors += [name for _, each in inner for name, value in vars(each).items() if isinstance(value, Tensor)]
    if not all(map(_WEIGHTS.match, tensors)):  # a learned gate may only now look fixed
        return None, "the gate may be learned"
    if any(is_hooked(each) for name, each in inner if name):
        return None, "the gate has hooks"
    found = set()
    for training in True, False:
        with in_mode(module, training):
            before = Snapshot(module)
            found.add(recognise(gate, width, gated))
            if not before.holds(module):
                return None, "the gate keeps state"
    if len(found) > 1:
        return None, "the gate differs in training"
    activation = found.pop()
    return activation, None if activation else UNKNOWN


@isolated()
def recognise(gate: Gate, width: int, gated: bool) -> Activation | None:
    """The Activation with the values and the gradient of `gate` on rows of `width` columns, if any."""
    rows = max(2, 1024 // width)
    h = torch.stack([sample(rows, width) * magnitude for magnitude in _MAGNITUDES])

    def on_rows(h: Tensor) -> Tensor:
        return gate(h.flatten(0, 1)).unflatten(0, h.shape[:2])

    try:
        generator = torch.get_rng_state()
        inferred, (want, gradient) = on_rows(h.clone()), response(on_rows, h)
        if not (agree(inferred, want) and torch.equal(torch.get_rng_state(), generator)):
            return None
        alike = (each for each in _candidates(gate, width, gated) if agree(each(h), want))
        return next((each for each in alike if agree(response(each, h)[1], gradient, 1e-4)), None)
    except Exception:  # the gate needs tensors of its own, or a GPU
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
        for function in FUNCTIONS:
            yield Activation(function, gated, limit, 1.0, offset, interleaved)
        if value < _SMALL:
            alpha = _rounded(math.log(value / (_SMALL - value)) / _SMALL)
            yield Activation("silu", gated, limit, alpha, offset, interleaved)


def _rounded(estimate: float) -> float:
    return float(f"{estimate:.5g}")
