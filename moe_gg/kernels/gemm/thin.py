"""The GEMMs of a LoRA, in which one side is as narrow as the rank. All are bound by memory bandwidth.

Ranks are padded with zeros to a multiple of 16, the tensor cores' shortest side.
"""

import torch
from torch import Tensor

from moe_gg.formats import round_up
from moe_gg.kernels.epilogue.request import Epilogue
from moe_gg.kernels.gemm import fallback, grouped
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.language import contract, converted, dot, narrow, wide
from moe_gg.kernels.layout import copy, element_of
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two
from moe_gg.runtime.target import Target

_RANKS = 64  # the most that one block takes
_COLUMNS = 128  # of a block of `gradient`
_TILE, _FEW = tl.constexpr(TILE_ROWS), tl.constexpr(16)  # rows of a block of `shrink`, and of a short one
# Each block of `backward` writes partial sums as wide as the rank, which above this cost more than a read.
_MOST_SHARING_RANK = 32
_SUMMED = 1024  # elements in a block of `_sum_parts`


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
    x_ptr, x_strides, tokens_ptr, a_ptr, a_strides, scale, p_ptr, slots_ptr, tiles_ptr, u_ptr, pu_ptr, K,
    R: tl.constexpr, WIDTH: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr, LONG_STEP: tl.constexpr,
):  # fmt: skip
    """Computes u transposed, since the factor is rounded in registers, which suits an MMA's left operand.

    A tile with few rows takes longer steps, which changes no bit.
    """
    tile = tiles_ptr + 4 * tl.program_id(0)
    group, first, end = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[:, None]
    a_ptrs = a_ptr + group * a_strides[0] + ranks.to(tl.int64) * a_strides[1]
    for few in tl.static_range(2):
        if (first < end) & ((end - first <= _FEW) == few):
            rows = first + tl.arange(0, _FEW if few else _TILE)[None, :]
            sources = rows if tokens_ptr is None else tl.load(tokens_ptr + rows, rows < end, 0)
            x_ptrs = x_ptr + sources.to(tl.int64) * x_strides[0]
            u = contract(
                a_ptrs, x_ptrs, ranks < R, rows < end, 1, x_strides[1], K, LONG_STEP if few else STEP
            )
            u *= scale
            offsets, inside = rows.to(tl.int64) * WIDTH + ranks, (rows < end) & (ranks < WIDTH)
            tl.store(u_ptr + offsets, narrow(u, u_ptr.dtype.element_ty), inside)
            if p_ptr is not None:
                p = tl.load(p_ptr + tl.load(slots_ptr + rows, rows < end, 0), rows < end, 0.0)
                tl.store(pu_ptr + offsets, narrow(u * p.to(tl.float32), pu_ptr.dtype.element_ty), inside)


def shrink(x: Operand, a: Tensor, scale: float, p: Tensor | None, plan: Plan, target: Target) -> list[Tensor]:
    """Returns `u = scale * x[rows of g] @ a[g].T` for a factor a [G, r, K], and u times the router's p."""
    data, (_, R, K) = x.data, a.shape
    a, width = a if a.stride(2) == 1 else pack(a, 1, data.dtype), padded_rank(R)
    u = data.new_empty(x.height, width)
    pu, weights = (u, (None, None)) if p is None else (torch.empty_like(u), (p.contiguous(), plan.slots))
    ranks = min(power_of_two(width), _RANKS)
    operands = data, data.stride(), x.tokens, a, a.stride(), scale, *weights, plan.tiles
    sizes = K, R, width, ranks, 128 // data.itemsize, 2**13 // (ranks * data.itemsize)
    grid, results = (len(plan.tiles), cdiv(width, ranks)), (u, None if p is None else pu)
    launch(
        _shrink, grid, u.device, *operands, *results, *sizes, num_warps=4, num_stages=4 if ranks <= 32 else 3
    )
    return [u, pu]


def shrink_torch(
    x: Operand, a: Tensor, scale: float, p: Tensor | None, plan: Plan, target: Target
) -> list[Tensor]:
    a = pack_torch(a, 1, x.data.dtype)
    u = wide(grouped.gemm(x, Operand(a), plan, Epilogue(a.dtype), target).y) * scale
    return [each.to(a.dtype) for each in (u, u if p is None else u * p.flatten()[plan.slots, None])]


@triton.jit(do_not_specialize=["G", "M"])
def _gradient(
    x_ptr, x_strides, tokens_ptr, u_ptr, groups_ptr, out_ptr, out_strides, b_ptr, b_strides, parts_ptr,
    G, M, L, R: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    RANKS: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    """Contracts a block of x's columns with u. Given b, it also stores that block's share of `x @ b`."""
    if tokens_ptr is None:
        group, block = tl.program_id(0) // tl.cdiv(L, COLUMNS), tl.program_id(0) % tl.cdiv(L, COLUMNS)
    else:  # all groups read one band of the tokens at a time, which stays in L2
        group, block = tl.program_id(0) % G, tl.program_id(0) // G
    first, end = tl.load(groups_ptr + 4 * group), tl.load(groups_ptr + 4 * group + 1)
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[None, :]
    place, real = (group, columns[:, None], ranks), (columns[:, None] < L) & (ranks < R)
    if b_ptr is not None:
        b = converted(tl.load(element_of(b_ptr, b_strides, place), real, 0.0), x_ptr.dtype.element_ty)
    x_ptrs = x_ptr + columns[None, :].to(tl.int64) * x_strides[1]
    acc = tl.zeros([COLUMNS, RANKS], tl.float32)
    for start in range(first, end, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        sources = rows if tokens_ptr is None else tl.load(tokens_ptr + rows, rows < end, 0)
        x_at, inside = x_ptrs + sources.to(tl.int64) * x_strides[0], (rows < end) & (columns[None, :] < L)
        # For `warp_mma`, Triton stages a tile that is transposed after its load in registers, which spill.
        x = tl.load(x_at.T, inside.T, 0.0) if TURNED else tl.load(x_at, inside, 0.0)
        thin, inside = rows.to(tl.int64) * WIDTH + ranks, (rows < end) & (ranks < WIDTH)
        acc = dot(x if TURNED else x.T, tl.load(u_ptr + thin, inside, 0.0), acc)
        if b_ptr is not None:
            part = dot(x, b, tl.zeros([ROWS, RANKS], tl.float32))
            tl.store(parts_ptr + block.to(tl.int64) * M * WIDTH + thin, narrow(part, b.dtype), inside)
    tl.store(element_of(out_ptr, out_strides, place), narrow(acc, out_ptr.dtype.element_ty), real)


def gradient(
    x: Operand, u: Tensor, factor: Tensor, plan: Plan, target: Target, parts: Tensor | None = None
) -> Tensor:
    """Returns `x[rows of g].T @ u[rows of g]` in the dtype and layout of `factor` [G, L, r].

    An empty group gives 0. `parts`, if given, gets `x[rows of g] @ factor[g]` for each block of columns.
    """
    data, (G, L, R), result = x.data, factor.shape, torch.empty_like(factor)
    # Where groups are neighbours in memory, as in peft's b, each element would be an access of its own.
    scattered = G > 1 and result.stride(0) == 1
    out = factor.new_empty(G, L, R) if scattered else result
    b = None if parts is None else pack(factor, 2, data.dtype) if scattered else factor
    ranks, rows = min(power_of_two(u.shape[1]), _RANKS), (64 if parts is None else 128) // data.itemsize
    operands = data, data.stride(), x.tokens, u, plan.groups, out, out.stride()
    sharing = (None, None, None) if b is None else (b, b.stride(), parts)
    grid = (G * cdiv(L, _COLUMNS), cdiv(R, ranks))
    stages = 5 if target.capability != 90 and x.tokens is not None else 3  # an index takes half of them
    sizes = G, len(u), L, R, u.shape[1], rows, _COLUMNS, ranks, target.warp_mma
    launch(_gradient, grid, out.device, *operands, *sharing, *sizes, num_warps=4, num_stages=stages)
    return result if out is result else copy(out, result)


def gradient_torch(x: Operand, u: Tensor, factor: Tensor, plan: Plan, target: Target) -> Tensor:
    return grouped.wgrad(x, Operand(u), plan, target, factor.dtype)


@triton.jit(do_not_specialize=["M"])
def _sum_parts(parts_ptr, v_ptr, scale, M, count, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    size, at = M.to(tl.int64) * WIDTH, tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, 8):
        for i in tl.static_range(8):
            total += tl.load(parts_ptr + (first + i) * size + at, (at < size) & (first + i < count), 0.0)
    tl.store(v_ptr + at, narrow(total * scale, v_ptr.dtype.element_ty), at < size)


def shares_read(u: Tensor, target: Target) -> bool:
    """Whether `backward` serves. With `warp_mma`, it would need each tile both ways round in registers."""
    return target.kernels and not target.warp_mma and u.shape[1] <= _MOST_SHARING_RANK


def backward(
    dy: Operand, u: Tensor, b: Tensor, scale: float, plan: Plan, target: Target
) -> tuple[Tensor | None, Tensor | None]:
    """Returns `v = scale * dy @ b` and b's gradient `dy.T @ u`, from one read of dy."""
    parts, v = u.new_empty(cdiv(b.shape[1], _COLUMNS), *u.shape), torch.empty_like(u)
    db = gradient(dy, u, b, plan, target, parts)
    grid, sizes = (cdiv(v.numel(), _SUMMED),), (len(v), len(parts), v.shape[1], _SUMMED)
    launch(_sum_parts, grid, v.device, parts, v, scale, *sizes)
    return v, db
