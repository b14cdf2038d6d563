"""A small training batch is padded to one of a few token counts, so that a new count finds a tape.

The added slots have the id -1 and get no rows, so no product sees them.
"""

from typing import Any

import torch
from torch import Tensor

from moe_gg.kernels.permute import add_tokens, add_tokens_torch
from moe_gg.layers.experts.passes import Inputs, Settings
from moe_gg.runtime.target import target_of
from moe_gg.runtime.tensors import PLAIN, is_tracing

_LEAST_STEP, _STEPS_PER_DOUBLING = 32, 16
_MOST_ELEMENTS = 2**24  # of x. Beyond this an H100 takes longer than the Python that a tape spares


def tokens_to_add(settings: Settings, inputs: Inputs, num_rows: int) -> int:
    """It depends on no earlier call and no dispatch mode: checkpointing must find the same shapes again."""
    x, p = inputs.x, inputs.p
    if p is None or torch.compiler.is_compiling() or type(x) not in PLAIN:
        return 0
    T = x.shape[0]
    tokens = -T % max(_LEAST_STEP, 2 ** T.bit_length() // (2 * _STEPS_PER_DOUBLING))
    worthwhile = tokens and x.numel() <= _MOST_ELEMENTS and num_rows == p.numel()
    return tokens if worthwhile and _plays_tapes(settings, x) else 0


def _plays_tapes(settings: Settings, x: Tensor) -> bool:
    return target_of(x.device, settings.backend).capability > 0


def pad(inputs: Inputs, other: Tensor, tokens: int) -> tuple[Inputs, Tensor]:
    """Those, with more tokens. `other` is the ids, or the result's gradient."""
    if not tokens or inputs.p is None:
        return inputs, other
    traced = is_tracing()
    x, p, other = (add_tokens_torch if traced else add_tokens)((inputs.x, inputs.p, other), tokens)
    spare_rows = tokens * p.shape[1] if traced else 0  # for a count of FLOPs. A tape would be keyed on it
    return inputs._replace(x=x, p=p, spare_rows=spare_rows), other


def cut(t: Any, tokens: int) -> Any:
    """Not a view to autograd, which would forbid changing a Function's result in place."""
    return t[:-tokens].detach() if tokens and t is not None else t
