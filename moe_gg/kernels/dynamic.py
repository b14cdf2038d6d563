"""Products of padded groups [G, M, K] whose row counts are on the device.

They are the ordinary grouped products under a plan that starts group g at row g * M.
"""

import torch
from torch import Tensor

from moe_gg.kernels.combine import zero_tail
from moe_gg.kernels.plan import BAD_COUNTS, plan_padded
from moe_gg.kernels.products import multiply, weight_gradient


def _assert_counts(valid_rows: Tensor, M: int) -> None:
    """What `plan_padded` asserts, where it does not run."""
    torch._assert_async((valid_rows.clamp(0, M) == valid_rows).all(), BAD_COUNTS)


def padded_product(x: Tensor, w: Tensor, valid_rows: Tensor) -> Tensor:
    (G, M, _), N = x.shape, w.shape[1]
    if not (x.numel() and N):
        _assert_counts(valid_rows, M)
        return x.new_zeros(G, M, N)
    plan = plan_padded(valid_rows, M)
    return zero_tail(multiply(x.flatten(0, 1), w, plan).view(G, M, N), plan)


def padded_weight_gradient(dy: Tensor, x: Tensor, valid_rows: Tensor) -> Tensor:
    if not (dy.numel() and x.numel()):
        return x.new_zeros(len(x), dy.shape[2], x.shape[2])
    return weight_gradient(dy.flatten(0, 1), x.flatten(0, 1), plan_padded(valid_rows, x.shape[1]))


def padded_product_torch(x: Tensor, w: Tensor, valid_rows: Tensor) -> Tensor:
    """Autograd gives its backward. Padding is replaced by zeros on the way in and on the way out."""
    _assert_counts(valid_rows, x.shape[1])
    valid_GM1 = torch.arange(x.shape[1], device=x.device)[:, None] < valid_rows[:, None, None]
    return (x.where(valid_GM1, 0) @ w.mT).where(valid_GM1, 0)
