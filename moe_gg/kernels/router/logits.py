"""The router's dense GEMMs: `a @ b` as `dtype`, whatever autocast says.

cuBLAS chooses its order of summation by the number of tokens, so the logits never come from it.
"""

import functools

import torch
from torch import Tensor

from moe_gg.kernels.language import Tiling, contract, narrow
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch_if
from moe_gg.runtime.target import target_of

_MOST_TERMS = 2**29  # up to here cuBLAS's host time, 30 us or more, outlasts a gradient's simple kernel
_GRADIENT_TILES = Tiling(32, 64, 128, 4, 3)


@triton.jit(do_not_specialize=["M", "runs"])
def _matmul_kernel(
    a_ptr, a_strides, b_ptr, b_strides, out_ptr, M, N, runs,
    RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    a_ptrs, b_ptrs = a_ptr + rows * a_strides[0], b_ptr + columns * b_strides[1]
    acc = contract(a_ptrs, b_ptrs, rows < M, columns < N, a_strides[1], b_strides[0], runs * RUN, DEPTH, True)
    tl.store(out_ptr + rows * N + columns, narrow(acc, out_ptr.dtype.element_ty), (rows < M) & (columns < N))


def _multiply_if(needed: bool, a: Tensor, b: Tensor, out: Tensor, tiles: Tiling) -> None:
    (M, K), N = a.shape, b.shape[1]
    run = 16 if K % 16 == 0 and a.stride(0) != 1 else 1  # where a is transposed, K counts tokens
    grid = (cdiv(M, tiles.m) * cdiv(N, tiles.n),)
    arguments = a, a.stride(), b, b.stride(), out, M, N, K // run, run, tiles.m, tiles.n, tiles.k
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    launch_if(needed, _matmul_kernel, grid, a.device, *arguments, **options)


@functools.cache
def choose_tiles(num_experts: int, wide: bool) -> tuple[Tiling, Tiling | None]:
    """Returns tiles for few tokens, and for many if they differ. `wide` means that operands are fp32.

    Both take the same instruction, which adds 16 terms at a time in order, so no tile changes a bit. That
    needs 64 rows for every 4 warps. fp32 sums depend on the depth too, and keep to one tile.
    """
    few = Tiling(64, 16 if num_experts <= 16 else 32, 64 if wide else 128, 4, 4)
    return few, None if wide or num_experts <= 32 else Tiling(128, 64 if num_experts <= 64 else 128, 64, 8, 4)


def router_logits(x_TD: Tensor, w_ED: Tensor) -> Tensor:
    """Returns the logits [T, E]. A token's logits have the same bits in any batch."""
    (T, _), E, target = x_TD.shape, w_ED.shape[0], target_of(x_TD.device)
    if w_ED.itemsize not in (2, 4) or T == 0:
        return router_logits_torch(x_TD, w_ED)
    logits_TE = x_TD.new_empty(T, E, dtype=torch.float32)
    few, many = choose_tiles(E, x_TD.dtype != w_ED.dtype or x_TD.itemsize == 4)
    crowded = False
    if many and target.capability:  # in the interpreter, sums do depend on the tile
        crowded = cdiv(T, few.m) * cdiv(E, few.n) > 2 * target.sms  # more blocks than run at once
        _multiply_if(crowded, x_TD, w_ED.t(), logits_TE, many)
    _multiply_if(not crowded, x_TD, w_ED.t(), logits_TE, few)
    return logits_TE


def router_logits_torch(x_TD: Tensor, w_ED: Tensor) -> Tensor:
    return matmul_torch(x_TD, w_ED.t(), torch.promote_types(x_TD.dtype, torch.float32))


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Serves the gradients. Small GEMMs use our kernel, which unlike torch's fits the launch cache."""
    (M, K), N = a.shape, b.shape[1]
    if a.dtype != b.dtype or a.itemsize != 2 or M * N * K == 0:
        return matmul_torch(a, b, dtype)
    small = M * N * K <= _MOST_TERMS
    out = a.new_empty(M, N, dtype=dtype) if small else matmul_torch(a, b, dtype)
    _multiply_if(small, a, b, out, _GRADIENT_TILES)
    return out


def matmul_torch(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies with autocast off. On CUDA, 16-bit operands give fp32 without being copied."""
    device = a.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return matmul_torch(a, b, dtype)
    if a.dtype == b.dtype and a.itemsize == 2 and dtype == torch.float32 and device == "cuda":
        return torch.mm(a, b, out_dtype=dtype)
    return torch.mm(a.to(dtype), b.to(dtype))
