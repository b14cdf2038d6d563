"""A small training batch is padded to one of a few token counts, so that a new count finds a tape.

The added slots have the id -1 and get no rows, so no product sees them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.layers.experts.passes import Inputs, Settings
from moe_gg.runtime.target import target_of
from moe_gg.runtime.tensors import PLAIN, is_tracing

_LEAST_STEP, _STEPS_PER_DOUBLING = 32, 16
_MOST_ELEMENTS = 2**24  # of x. Beyond this an H100 takes longer than the Python that a tape spares


def tokens_to_add(settings: Settings, inputs: Inputs, num_rows: int) -> int:
    """It depends on no earlier call and no dispatch mode: checkpointing must find the same shapes again."""
    x, p = inputs.x, inputs.p
    if p is None or torch.compiler.is_compiling() or type(x) not in PLAIN or num_rows != p.numel():
        return 0
    step = max(_LEAST_STEP, 2 ** x.shape[0].bit_length() // (2 * _STEPS_PER_DOUBLING))
    tokens = -x.shape[0] % step
    return tokens if tokens and x.numel() <= _MOST_ELEMENTS and _plays_tapes(settings, x) else 0


def _plays_tapes(settings: Settings, x: Tensor) -> bool:
    return target_of(x.device, settings.backend).capability > 0


def pad(t: Tensor, tokens: int, value: int = 0) -> Tensor:
    return F.pad(t, (0, 0, 0, tokens), value=value) if tokens else t


def pad_inputs(inputs: Inputs, tokens: int) -> Inputs:
    """Only a trace is told how many rows are spare, for its count of FLOPs. A tape would be keyed on it."""
    if not tokens or inputs.p is None:
        return inputs
    spare_rows = tokens * inputs.p.shape[1] if is_tracing() else 0
    return inputs._replace(x=pad(inputs.x, tokens), p=pad(inputs.p, tokens), spare_rows=spare_rows)


def cut(t: Any, tokens: int) -> Any:
    """Not a view to autograd, which would forbid changing a Function's result in place."""
    return t[:-tokens].detach() if tokens and t is not None else t
