"""The router's dense products: `a @ b` as `dtype`, whatever autocast says."""

import torch
from torch import Tensor

from moe_gg.kernels.main_loops import contract
from moe_gg.kernels.runtime import cdiv, launch, narrow, tl, triton

_MOST_TERMS = 2**29  # up to here cuBLAS's host time, 30 us or more, outlasts this simple kernel
_ROWS, _COLUMNS, _DEPTH = 32, 64, 128


@triton.jit(do_not_specialize=["M"])
def _product(
    a_ptr, a_strides, b_ptr, b_strides, out_ptr, M, N, K,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    a_ptrs, b_ptrs = a_ptr + rows * a_strides[0], b_ptr + columns * b_strides[1]
    acc = contract(a_ptrs, b_ptrs, rows < M, columns < N, a_strides[1], b_strides[0], K, DEPTH)
    tl.store(out_ptr + rows * N + columns, narrow(acc, out_ptr.dtype.element_ty), (rows < M) & (columns < N))


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """A small product has a kernel of its own, which unlike torch's can be replayed."""
    (M, K), N = a.shape, b.shape[1]
    if not (a.dtype == b.dtype and a.itemsize == 2 and 0 < M * N * K <= _MOST_TERMS):
        return product_torch(a, b, dtype)
    out, grid = a.new_empty(M, N, dtype=dtype), (cdiv(M, _ROWS) * cdiv(N, _COLUMNS),)
    launch(_product, grid, a.device, a, a.stride(), b, b.stride(), out, M, N, K, _ROWS, _COLUMNS, _DEPTH)
    return out


def product_torch(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """On CUDA, 16-bit operands give fp32 without being copied."""
    device = a.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return product_torch(a, b, dtype)
    if a.dtype == b.dtype and a.itemsize == 2 and dtype == torch.float32 and device == "cuda":
        return torch.mm(a, b, out_dtype=dtype)
    return torch.mm(a.to(dtype), b.to(dtype))
