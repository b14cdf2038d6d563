"""GEMMs of padded groups [G, M, K] whose row counts are on the device.

They are the ordinary grouped GEMMs under a plan that starts group g at row g * M.
"""

import torch
from torch import Tensor

from moe_gg.kernels.epilogue.request import Epilogue
from moe_gg.kernels.gemm.grouped import gemm, wgrad
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.permute import zero_tail
from moe_gg.kernels.plan import BAD_COUNTS, plan_padded
from moe_gg.runtime.target import target_of
from moe_gg.runtime.torch_private import assert_async


def _assert_counts(valid_rows: Tensor, M: int) -> None:
    """Asserts what `plan_padded` does, for the paths that make no plan."""
    assert_async((valid_rows.clamp(0, M) == valid_rows).all(), BAD_COUNTS)


def padded_gemm(x: Tensor, w: Tensor, valid_rows: Tensor) -> Tensor:
    (G, M, _), N = x.shape, w.shape[1]
    if not (x.numel() and N):
        _assert_counts(valid_rows, M)
        return x.new_zeros(G, M, N)
    plan = plan_padded(valid_rows, M)
    y = gemm(Operand(x.flatten(0, 1)), Operand(w), plan, Epilogue(x.dtype), target_of(x.device)).y
    return zero_tail(y.view(G, M, N), plan)


def padded_wgrad(dy: Tensor, x: Tensor, valid_rows: Tensor) -> Tensor:
    if not (dy.numel() and x.numel()):
        return x.new_zeros(len(x), dy.shape[2], x.shape[2])
    plan, operands = plan_padded(valid_rows, x.shape[1]), [Operand(t.flatten(0, 1)) for t in (dy, x)]
    return wgrad(operands[0], operands[1], plan, target_of(x.device), x.dtype)


def padded_gemm_torch(x: Tensor, w: Tensor, valid_rows: Tensor) -> Tensor:
    """Autograd differentiates this fallback. Padding is replaced by zeros on the way in and out."""
    _assert_counts(valid_rows, x.shape[1])
    valid_GM1 = torch.arange(x.shape[1], device=x.device)[:, None] < valid_rows[:, None, None]
    return (x.where(valid_GM1, 0) @ w.mT).where(valid_GM1, 0)
