"""The router's dense products: `a @ b` as `dtype`, whatever autocast says."""

import torch
from torch import Tensor

from moe_gg.kernels.language import contract, narrow
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch_if

_MOST_TERMS = 2**29  # up to here cuBLAS's host time, 30 us or more, outlasts this simple kernel
_ROWS, _COLUMNS, _DEPTH = 32, 64, 128


@triton.jit(do_not_specialize=["M", "runs"])
def _product(
    a_ptr, a_strides, b_ptr, b_strides, out_ptr, M, N, runs,
    RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    a_ptrs, b_ptrs = a_ptr + rows * a_strides[0], b_ptr + columns * b_strides[1]
    acc = contract(a_ptrs, b_ptrs, rows < M, columns < N, a_strides[1], b_strides[0], runs * RUN, DEPTH)
    tl.store(out_ptr + rows * N + columns, narrow(acc, out_ptr.dtype.element_ty), (rows < M) & (columns < N))


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """A small product has a kernel of its own, which unlike torch's can go on a tape."""
    (M, K), N = a.shape, b.shape[1]
    if a.dtype != b.dtype or a.itemsize != 2 or M * N * K == 0:
        return matmul_torch(a, b, dtype)
    small = M * N * K <= _MOST_TERMS
    out = a.new_empty(M, N, dtype=dtype) if small else matmul_torch(a, b, dtype)
    run = 16 if K % 16 == 0 and a.stride(0) != 1 else 1  # where a is transposed, K counts tokens
    grid, sizes = (cdiv(M, _ROWS) * cdiv(N, _COLUMNS),), (M, N, K // run, run, _ROWS, _COLUMNS, _DEPTH)
    launch_if(small, _product, grid, a.device, a, a.stride(), b, b.stride(), out, *sizes)
    return out


def matmul_torch(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """On CUDA, 16-bit operands give fp32 without being copied."""
    device = a.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return matmul_torch(a, b, dtype)
    if a.dtype == b.dtype and a.itemsize == 2 and dtype == torch.float32 and device == "cuda":
        return torch.mm(a, b, out_dtype=dtype)
    return torch.mm(a.to(dtype), b.to(dtype))
