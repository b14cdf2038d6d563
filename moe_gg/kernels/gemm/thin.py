"""The GEMMs of a LoRA, in which one side is as narrow as the rank. All are bound by memory bandwidth.

Ranks are padded with zeros to a multiple of 16, the tensor cores' shortest side.
"""

import torch
from torch import Tensor

from moe_gg.formats import round_up
from moe_gg.kernels.epilogue.request import Epilogue
from moe_gg.kernels.gemm import fallback, grouped
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.language import contract, dot, narrow, wide
from moe_gg.kernels.layout import copy
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two
from moe_gg.runtime.target import Target

_ROWS = 64  # of a block of `shrink`, and of a step of `gradient`
_RANKS = 64  # the most that one block takes
_COLUMNS = 128  # of a block of `gradient`


def padded_rank(rank: int) -> int:
    return round_up(rank, 16)


def pack(factor: Tensor, rank_axis: int, dtype: torch.dtype) -> Tensor:
    """Copies a LoRA factor as the GEMMs read it: contiguous, in their dtype, and with its rank padded."""
    shape = [padded_rank(n) if axis == rank_axis else n for axis, n in enumerate(factor.shape)]
    return copy(factor, factor.new_empty(shape, dtype=dtype))


def pack_torch(factor: Tensor, rank_axis: int, dtype: torch.dtype) -> Tensor:
    return fallback.dense(factor.to(dtype))


@triton.jit
def _shrink(
    x_ptr, x_strides, tokens_ptr, a_ptr, scale, p_ptr, slots_ptr, tiles_ptr, u_ptr, pu_ptr, K, R,
    PARTS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile = tiles_ptr + 4 * (tl.program_id(0) // PARTS)
    group, first, end = tl.load(tile), tl.load(tile + 1) + tl.program_id(0) % PARTS * ROWS, tl.load(tile + 2)
    if first >= end:
        return
    rows, ranks = first + tl.arange(0, ROWS)[:, None], tl.program_id(1) * RANKS + tl.arange(0, RANKS)[None, :]
    sources = rows if tokens_ptr is None else tl.load(tokens_ptr + rows, rows < end, 0)
    x_ptrs, a_ptrs = x_ptr + sources.to(tl.int64) * x_strides[0], a_ptr + (group.to(tl.int64) * R + ranks) * K
    u = contract(x_ptrs, a_ptrs, rows < end, ranks < R, x_strides[1], 1, K, STEP) * scale
    offsets, inside = rows.to(tl.int64) * R + ranks, (rows < end) & (ranks < R)
    tl.store(u_ptr + offsets, narrow(u, u_ptr.dtype.element_ty), inside)
    if p_ptr is not None:
        p = tl.load(p_ptr + tl.load(slots_ptr + rows, rows < end, 0), rows < end, 0.0)
        tl.store(pu_ptr + offsets, narrow(u * p.to(tl.float32), pu_ptr.dtype.element_ty), inside)


def shrink(x: Operand, a: Tensor, scale: float, p: Tensor | None, plan: Plan, target: Target) -> list[Tensor]:
    """Returns `u = scale * x[rows of g] @ a[g].T` for a packed a [G, r, K], and u times the router's p."""
    data, (_, R, K), parts = x.data, a.shape, TILE_ROWS // _ROWS
    u = data.new_empty(x.height, R)
    pu, weights = (u, (None, None)) if p is None else (torch.empty_like(u), (p.contiguous(), plan.slots))
    ranks = min(power_of_two(R), _RANKS)
    step = (256 if ranks <= 32 else 128) // data.itemsize
    operands = data, data.stride(), x.tokens, a, scale, *weights, plan.tiles, u, None if p is None else pu
    grid = (plan.tiles.shape[0] * parts, cdiv(R, ranks))
    launch(_shrink, grid, u.device, *operands, K, R, parts, _ROWS, ranks, step, num_warps=4, num_stages=3)
    return [u, pu]


def shrink_torch(
    x: Operand, a: Tensor, scale: float, p: Tensor | None, plan: Plan, target: Target
) -> list[Tensor]:
    u = wide(grouped.gemm(x, Operand(a), plan, Epilogue(a.dtype), target).y) * scale
    return [each.to(a.dtype) for each in (u, u if p is None else u * p.flatten()[plan.slots, None])]


@triton.jit
def _gradient(
    x_ptr, x_strides, tokens_ptr, u_ptr, u_stride, groups_ptr, out_ptr, out_strides, L, R,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    group, block = tl.program_id(0) // tl.cdiv(L, COLUMNS), tl.program_id(0) % tl.cdiv(L, COLUMNS)
    first, end = tl.load(groups_ptr + 4 * group), tl.load(groups_ptr + 4 * group + 1)
    columns, ranks = block * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    x_ptrs, u_ptrs = x_ptr + columns[None, :].to(tl.int64) * x_strides[1], u_ptr + ranks[None, :]
    acc = tl.zeros([COLUMNS, RANKS], tl.float32)
    for start in range(first, end, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        sources = rows if tokens_ptr is None else tl.load(tokens_ptr + rows, rows < end, 0)
        x_at, inside = x_ptrs + sources.to(tl.int64) * x_strides[0], (rows < end) & (columns[None, :] < L)
        # For `warp_mma`, Triton stages a tile that is transposed after its load in registers, which spill.
        x = tl.load(x_at.T, inside.T, 0.0) if TURNED else tl.load(x_at, inside, 0.0)
        u = tl.load(u_ptrs + rows.to(tl.int64) * u_stride, (rows < end) & (ranks[None, :] < u_stride), 0.0)
        acc = dot(x if TURNED else x.T, u, acc)
    out_ptr += group.to(tl.int64) * out_strides[0]
    out_ptrs = out_ptr + columns[:, None].to(tl.int64) * out_strides[1]
    out_ptrs += ranks[None, :].to(tl.int64) * out_strides[2]
    tl.store(out_ptrs, narrow(acc, out_ptr.dtype.element_ty), (columns[:, None] < L) & (ranks[None, :] < R))


def gradient(x: Operand, u: Tensor, like: Tensor, plan: Plan, target: Target) -> Tensor:
    """`x[rows of g].T @ u[rows of g]` in the dtype and layout of `like` [G, L, r]. An empty group gives 0."""
    data, (G, L, R), result = x.data, like.shape, torch.empty_like(like)
    # Where groups are neighbours in memory, as in peft's b, each element would be a write of its own.
    out = like.new_empty(G, L, R) if G > 1 and result.stride(0) == 1 else result
    ranks, rows = min(power_of_two(u.shape[1]), _RANKS), 2 * _ROWS // data.itemsize
    operands = data, data.stride(), x.tokens, u, u.shape[1], plan.groups, out, out.stride(), L, R
    grid = (G * cdiv(L, _COLUMNS), cdiv(R, ranks))
    stages = 5 if target.capability != 90 and x.tokens is not None else 3  # an index takes half of them
    tiles = rows, _COLUMNS, ranks, target.warp_mma
    launch(_gradient, grid, out.device, *operands, *tiles, num_warps=4, num_stages=stages)
    return result if out is result else copy(out, result)


def gradient_torch(x: Operand, u: Tensor, like: Tensor, plan: Plan, target: Target) -> Tensor:
    return grouped.wgrad(x, Operand(u), plan, target, like.dtype)
