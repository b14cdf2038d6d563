"""The activation and its derivative, cast as they are computed.

Their twin is the step of `activations.py` followed by `cast_rows_torch`.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.kernels import epilogues
from moe_gg.kernels.cast import allocate_grouped
from moe_gg.kernels.cast_numbers import rounded, widen
from moe_gg.kernels.cast_tiles import Tile, cast_lines, load_tile, locate
from moe_gg.kernels.epilogues import Buffers
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.kernels.runtime import cdiv, gpu, launch, tl, triton
from moe_gg.recipe import Cast

FORWARD_TILE = Tile(32, 128, 2, 16)
BACKWARD_TILE = Tile(128, 128, 4, 8)
COLUMN_TILE = None
AHEAD = 0.0


def fuses(casts: Iterable[Cast | None], activation: Activation, width: int, device: torch.device) -> bool:
    """Whether these casts need nothing beyond a tile, and no tile of dh holds both gates and partners."""
    if activation.gated and (activation.interleaved or width % 128):
        return False
    return not any(cast and (cast.stochastic or cast.hadamard or cast.format.span < 32) for cast in casts)


def allocate_rows(like: Tensor, M: int, N: int, cast: Cast, plan: Plan) -> Quantized:
    """Empty buffers for an epilogue that casts rows."""
    result = allocate_grouped(like, (M, N), plan, cast, -1).result
    assert result is not None
    return result


@triton.jit
def _load_h(h_ptr, row, end, column, width, ACT: tl.constexpr, TILE: tl.constexpr):
    strides = (width * (1 + ACT.gated), 1)
    gate = widen(load_tile(h_ptr, strides, None, row, end, column, width, TILE))
    if ACT.gated:
        return gate, widen(load_tile(h_ptr + width, strides, None, row, end, column, width, TILE))
    else:
        return gate, gate


@triton.jit
def _activate_cast(h_ptr, end_ptr, out, width, ACT: tl.constexpr, SPEC: tl.constexpr, TILE: tl.constexpr):
    across = tl.cdiv(width, TILE.columns)
    row, column = tl.program_id(0) // across * TILE.rows, tl.program_id(0) % across * TILE.columns
    end = tl.load(end_ptr)
    gate, up = _load_h(h_ptr, row, end, column, width, ACT, TILE)
    a = rounded(epilogues.activation_value(gate, up, ACT), h_ptr.dtype.element_ty)
    cast_lines(a, out, None, 0, row, end, column, SPEC)


def activate_cast(h: Tensor, plan: Plan, activation: Activation, cast: Cast, *, decoded: bool = False) -> Quantized:
    """The rows of the activation of a contiguous h."""
    R, F, tile = h.shape[0], h.shape[1] // (1 + activation.gated), FORWARD_TILE
    spec, target, result = allocate_grouped(h, (R, F), plan, cast, -1, decoded)
    arguments = h, plan.groups[-1, 1], target, F, activation, spec, tile
    launch(_activate_cast, (cdiv(R, tile.rows) * cdiv(F, tile.columns),), h.device, *arguments, num_warps=tile.warps)
    assert result is not None
    return result


@triton.jit
def _prefetch(pointers, wanted, BYTES: tl.constexpr):
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(code, "=r,l,r,r", [pointers, wanted.to(tl.int32), BYTES], tl.int32, False, 1)


@triton.jit
def _backward_tile(
    da_ptr, tiles_ptr, io, dh_rows, dh_columns, a_columns, position, column, block, ahead, R,
    ACT: tl.constexpr, DH_ROWS: tl.constexpr, DH_COLUMNS: tl.constexpr, A_COLUMNS: tl.constexpr, TILE: tl.constexpr, PREFETCH: tl.constexpr
):  # fmt: skip
    group, row, end = locate(tiles_ptr, position)
    if end > 0:
        width = io.width
        dtype: tl.constexpr = io.h.dtype.element_ty
        da = load_tile(da_ptr, (width, 1), None, row, end, column, width, TILE)
        gate, up = _load_h(io.h, row, end, column, width, ACT, TILE)
        if PREFETCH:
            i = tl.arange(0, 512)
            r, part = row + i % 128, i // 128
            at = (r + ahead).to(tl.int64) * width
            pointers = tl.where(part == 0, da_ptr + at, io.h + 2 * at + (part - 1) * width) + column
            _prefetch(pointers, (r < end) & (r + ahead < R) & (part < 3), 256)
        place = group, row + tl.arange(0, TILE.rows), end, column + tl.arange(0, TILE.columns), block
        a, d_gate, d_up = epilogues.differentiate(widen(da), gate, up, place, io, ACT)
        epilogues.store_gradients(a, d_gate, d_up, place, io, ACT)
        cast_lines(tl.trans(rounded(a, dtype)), a_columns, None, group, column, width, position, A_COLUMNS)
        d_gate = rounded(d_gate, dtype)
        cast_lines(d_gate, dh_rows, None, group, row, end, column, DH_ROWS)
        cast_lines(tl.trans(d_gate), dh_columns, None, group, column, width, position, DH_COLUMNS)
        if ACT.gated:
            d_up = rounded(d_up, dtype)
            cast_lines(d_up, dh_rows, None, group, row, end, width + column, DH_ROWS)
            cast_lines(tl.trans(d_up), dh_columns, None, group, width + column, 2 * width, position, DH_COLUMNS)


@triton.jit(do_not_specialize=["ahead", "R"])
def _activate_backward_cast(
    da_ptr, tiles_ptr, io, dh_rows, dh_columns, a_columns, ahead, R,
    ACT: tl.constexpr, DH_ROWS: tl.constexpr, DH_COLUMNS: tl.constexpr, A_COLUMNS: tl.constexpr, TILE: tl.constexpr, COLUMN_TILE: tl.constexpr, PREFETCH: tl.constexpr
):  # fmt: skip
    across = tl.cdiv(io.width, 128)
    if COLUMN_TILE is None:
        position, block = tl.program_id(0) // across * 128, tl.program_id(0) % across
        _backward_tile(da_ptr, tiles_ptr, io, dh_rows, dh_columns, a_columns, position, block * 128, block, ahead, R, ACT, DH_ROWS, DH_COLUMNS, A_COLUMNS, TILE, PREFETCH)
    else:
        PARTS: tl.constexpr = 128 // TILE.rows
        part, square = tl.program_id(0) % (2 * PARTS), tl.program_id(0) // (2 * PARTS)
        position, block = square // across * 128, square % across
        if part < PARTS:
            _backward_tile(da_ptr, tiles_ptr, io, dh_rows, dh_columns, a_columns, position + part * TILE.rows, block * 128, block, ahead, R, ACT, DH_ROWS, None, None, TILE, False)
        else:
            _backward_tile(da_ptr, tiles_ptr, io, dh_rows, dh_columns, a_columns, position, block * 128 + (part - PARTS) * COLUMN_TILE.columns, 1 << 30, ahead, R, ACT, None, DH_COLUMNS, A_COLUMNS, COLUMN_TILE, False)


def activate_backward_cast(
    da: Tensor,
    plan: Plan,
    activation: Activation,
    h: Tensor,
    p: Tensor | None,
    dh_rows: Cast | None,
    dh_columns: Cast | None,
    a_columns: Cast | None,
    *,
    keep_dh: bool,
    decoded: bool = False,
) -> tuple[Tensor | None, Quantized | None, Quantized | None, Quantized | None, Tensor | None]:
    """From one read of contiguous da and h: dh if kept, its two casts, that of p * a, and the parts of dp."""
    (R, F), tile = da.shape, BACKWARD_TILE
    across = cdiv(F, tile.columns)
    io = Buffers(F, torch.empty_like(h) if keep_dh else None, h=h)
    if p is not None:
        io = io._replace(p=p.contiguous(), slots=plan.slots, dp=h.new_empty(R, across, dtype=torch.float32))
    specs, targets, results = zip(
        allocate_grouped(h, (R, h.shape[1]), plan, dh_rows, -1, decoded),
        allocate_grouped(h, (R, h.shape[1]), plan, dh_columns, 0, decoded),
        allocate_grouped(h, (R, F), plan, a_columns, 0, decoded),
        strict=True,
    )
    programs = plan.tiles.shape[0] * across * (2 * TILE_ROWS // tile.rows if COLUMN_TILE else 1)
    ahead = int(AHEAD * gpu(h.device).sms * 128 / max(across, 1))
    launch(
        _activate_backward_cast, (programs,), h.device,
        da, plan.tiles, io, *targets, ahead, R, activation, *specs, tile, COLUMN_TILE, AHEAD > 0, num_warps=tile.warps,
    )  # fmt: skip
    return io.y, results[0], results[1], results[2], io.dp
