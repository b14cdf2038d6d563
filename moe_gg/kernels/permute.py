"""Moves rows between token order and expert order."""

import torch
from torch import Tensor

from moe_gg.kernels.language import narrow, wide
from moe_gg.kernels.plan import Plan, row_groups
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two

_TILE_ELEMENTS = 2048


def _tile(width: int, widest: int) -> tuple[int, int]:
    columns = min(power_of_two(width), widest)
    return min(_TILE_ELEMENTS // columns, 128), columns


@triton.jit(do_not_specialize=["T"])
def _combine(
    y_ptr, rows_ptr, p_ptr, out_ptr, T, D, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    across = tl.cdiv(D, COLUMNS)
    tokens = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in tl.static_range(K):
        rows = tl.load(rows_ptr + tokens * K + k, tokens < T, -1)
        y = tl.load(y_ptr + rows.to(tl.int64) * D + columns, (rows >= 0) & (columns < D), 0.0).to(tl.float32)
        if p_ptr is not None:
            y *= tl.load(p_ptr + tokens * K + k, rows >= 0, 0.0).to(tl.float32)
        acc += y
    out_ptrs = out_ptr + tokens * D + columns
    tl.store(out_ptrs, narrow(acc, out_ptr.dtype.element_ty), (tokens < T) & (columns < D))


def combine(y_RD: Tensor, rows_TK: Tensor, p_TK: Tensor | None = None) -> Tensor:
    """`out[t] = sum_k p[t, k] * y[rows[t, k]]`, in order and in fp32. A negative row is skipped."""
    (T, K), D = rows_TK.shape, y_RD.shape[1]
    out, (rows, columns) = y_RD.new_empty(T, D), _tile(D, 512)
    inputs = y_RD.contiguous(), rows_TK.contiguous(), None if p_TK is None else p_TK.contiguous()
    launch(_combine, (cdiv(T, rows) * cdiv(D, columns),), out.device, *inputs, out, T, D, K, rows, columns)
    return out


def combine_torch(y_RD: Tensor, rows_TK: Tensor, p_TK: Tensor | None = None) -> Tensor:
    if y_RD.shape[0] == 0:
        return y_RD.new_zeros(rows_TK.shape[0], y_RD.shape[1])
    y_TKD = wide(y_RD[rows_TK.clamp(min=0)])
    if p_TK is not None:
        y_TKD = y_TKD * p_TK[..., None]
    return torch.where(rows_TK[..., None] >= 0, y_TKD, 0).sum(1).to(y_RD.dtype)


@triton.jit
def _gather(x_ptr, stride, tokens_ptr, groups_ptr, G, out_ptr, D, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    # Down one band of columns, then the next: a band of x stays in L2 while each token is read K times.
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = rows < tl.load(groups_ptr + 4 * G - 3)
    tokens = tl.load(tokens_ptr + rows, live, 0).to(tl.int64)
    mask = live & (columns < D)
    tl.store(out_ptr + rows * D + columns, tl.load(x_ptr + tokens * stride + columns, mask), mask)


def gather_rows(x_TD: Tensor, index_R: Tensor, plan: Plan) -> Tensor:
    """Copies `x[index]` for the rows that have a group. x must be contiguous along its rows."""
    assert x_TD.stride(1) == 1 or x_TD.shape[1] == 1
    R, D = index_R.shape[0], x_TD.shape[1]
    out, (rows, columns) = x_TD.new_empty(R, D), _tile(D, 256)
    inputs = x_TD, x_TD.stride(0), index_R, plan.groups, plan.groups.shape[0]
    launch(_gather, (cdiv(R, rows), cdiv(D, columns)), out.device, *inputs, out, D, rows, columns)
    return out


def gather_rows_torch(x_TD: Tensor, index_R: Tensor, plan: Plan) -> Tensor:
    return x_TD[index_R]


@triton.jit(do_not_specialize=["M", "programs"])
def _zero_tail(y_ptr, ends_ptr, M, N, programs, BLOCK: tl.constexpr):
    """`programs` programs share each [M, N] of y. The end rows count from the start of y."""
    part = (tl.program_id(0) // programs).to(tl.int64)
    first, end = tl.load(ends_ptr + 4 * part).to(tl.int64) * N, (part + 1) * M * N
    for start in range(first + tl.program_id(0) % programs * BLOCK, end, programs * BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(y_ptr + at, 0.0, at < end)


def zero_tail(y: Tensor, plan: Plan) -> Tensor:
    """Zero, in place, the rows that belong to no group, of a contiguous [M, N] or a padded [G, M, N]."""
    (M, N), ends = y.shape[-2:], plan.groups[:, 1] if y.ndim == 3 else plan.ends[-1:]
    programs = min(cdiv(M * N, _TILE_ELEMENTS), max(512 // len(ends), 64))
    launch(_zero_tail, (len(ends) * programs,), y.device, y, ends, M, N, programs, _TILE_ELEMENTS)
    return y


def zero_tail_torch(y: Tensor, plan: Plan) -> Tensor:
    return torch.where(row_groups(plan, y.shape[0])[1][:, None], y, 0)


@triton.jit(do_not_specialize=["R"])
def _sum_by_slot(
    parts_ptr, extra_ptr, rows_ptr, out_ptr, R, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    slots = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, columns = tl.load(rows_ptr + slots, slots < R, -1)[:, None], tl.arange(0, COLUMNS)[None, :]
    parts = tl.load(parts_ptr + rows.to(tl.int64) * width + columns, (rows >= 0) & (columns < width), 0.0)
    if extra_ptr is not None:
        parts += tl.load(extra_ptr + rows + columns, (rows >= 0) & (columns == 0), 0.0)
    tl.store(out_ptr + slots, narrow(tl.sum(parts, 1), out_ptr.dtype.element_ty), slots < R)


def sum_by_slot(parts: Tensor, extra: Tensor | None, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums each slot's row of `parts` and of the column `extra`, both contiguous. A skipped slot gives 0."""
    out, columns = parts.new_empty(rows.shape[0], dtype=dtype), power_of_two(parts.shape[1])
    block = max(1, min(_TILE_ELEMENTS // columns, 256))
    sizes = rows.shape[0], parts.shape[1], block, columns
    launch(_sum_by_slot, (cdiv(rows.shape[0], block),), out.device, parts, extra, rows, out, *sizes)
    return out


def sum_by_slot_torch(parts: Tensor, extra: Tensor | None, rows: Tensor, dtype: torch.dtype) -> Tensor:
    sums = parts.sum(1, keepdim=True)
    return combine_torch(sums if extra is None else sums + extra, rows[:, None])[:, 0].to(dtype)
