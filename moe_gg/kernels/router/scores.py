"""The routing rule, and the logs of its scores: in kernels, and in torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.runtime import tl, triton
from moe_gg.runtime.crossing import crosses

SCORES = ("softmax", "sigmoid", "sqrt_softplus")


@crosses
class Rule(NamedTuple):
    """How experts are chosen and weighted; see `RoutingConfig`."""

    k: int
    score: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_top: int = 2


@crosses
class Routing(NamedTuple):
    logits: Tensor  # fp32 [T, E]
    ids: Tensor  # int64 [T, K]
    weights: Tensor


@triton.jit
def softplus(z):
    # Kahan's log1p: the quotient cancels the rounding of 1 + u.
    u = tl.exp(-tl.abs(z))
    rounded = (1.0 + u) - 1.0
    log1p = tl.where(rounded == 0.0, u, tl.log(1.0 + u) * (u / tl.where(rounded == 0.0, 1.0, rounded)))
    return tl.maximum(z, 0.0) + log1p


@triton.jit
def log_scores(z, SCORE: tl.constexpr):
    """The log of each score; for softmax, up to a constant of the row."""
    if SCORE == "sigmoid":
        z = -softplus(-z)
    elif SCORE == "sqrt_softplus":
        z = 0.5 * tl.where(z < -20.0, z, tl.log(softplus(tl.where(z < -20.0, 0.0, z))))
    return z


@triton.jit
def log_score_slope(z, SCORE: tl.constexpr):
    if SCORE == "sigmoid":
        return tl.sigmoid(-z)
    else:
        z = tl.where(z < -20.0, -20.0, z)  # the slope has reached 1/2
        return 0.5 * tl.sigmoid(z) / softplus(z)


@triton.jit
def softmax(z):
    powers = tl.exp(z - tl.max(z, 1)[:, None])
    return powers / tl.sum(powers, 1)[:, None]


def log_scores_torch(logits: Tensor, score: str) -> Tensor:
    """The log of every expert's score."""
    if score == "softmax":
        return logits.log_softmax(-1)
    if score == "sigmoid":
        return F.logsigmoid(logits)
    return 0.5 * torch.where(logits < -40, logits, F.softplus(logits.clamp(min=-40), threshold=40).log())


def log_score_slope_torch(logits: Tensor, score: str) -> Tensor:
    """The derivative of `log_scores_torch`, for the scores that depend on one logit each."""
    if score == "sigmoid":
        return (-logits).sigmoid()
    return 0.5 * (F.logsigmoid(logits) - 2 * log_scores_torch(logits, score)).exp()
