"""The activation and its derivative, cast as they are computed.

Their twin is the step of `activations.py` followed by `cast_rows_torch`.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import FORMATS, Quantized
from moe_gg.kernels import epilogues, hopper
from moe_gg.kernels.activations import with_router_weights
from moe_gg.kernels.cast import allocate_grouped
from moe_gg.kernels.cast_numbers import rounded, widen
from moe_gg.kernels.cast_tiles import Tile, cast_columns, cast_lines, load_tile, locate
from moe_gg.kernels.epilogues import Buffers
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import cdiv, launch, tl, triton
from moe_gg.recipe import Cast

_FORWARD_TILE = Tile(32, 128, 2, 16)
_BACKWARD_TILE = Tile(128, 128, 8, 8)
_FP8 = Cast(FORMATS["fp8"])


def fuses(casts: Iterable[Cast | None], activation: Activation, width: int) -> bool:
    """Whether these casts need nothing beyond a tile, and no tile of dh holds both gates and partners."""
    if activation.gated and (activation.interleaved or width % 128):
        return False
    return all(c.format.span in (32, 128) and not (c.stochastic or c.hadamard) for c in casts if c)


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


def activate_cast(
    h: Tensor, plan: Plan, activation: Activation, cast: Cast, *, decoded: bool = False
) -> Quantized:
    """The rows of the activation of a contiguous h."""
    R, F, tile = h.shape[0], h.shape[1] // (1 + activation.gated), _FORWARD_TILE
    spec, target, result = allocate_grouped(h, (R, F), plan, cast, -1, decoded)
    arguments = h, plan.groups[-1, 1], target, F, activation, spec, tile
    grid = (cdiv(R, tile.rows) * cdiv(F, tile.columns),)
    launch(_activate_cast, grid, h.device, *arguments, num_warps=tile.warps)
    assert result is not None
    return result


@triton.jit
def _activate_backward_cast(
    da_ptr, tiles_ptr, io, dh_rows, dh_columns, a_columns, ACT: tl.constexpr,
    DH_ROWS: tl.constexpr, DH_COLUMNS: tl.constexpr, A_COLUMNS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    width, across = io.width, tl.cdiv(io.width, TILE.columns)
    position, block = tl.program_id(0) // across * TILE.rows, tl.program_id(0) % across
    column = block * TILE.columns
    group, row, end = locate(tiles_ptr, position)
    if end > 0:
        dtype: tl.constexpr = io.h.dtype.element_ty
        da = widen(load_tile(da_ptr, (width, 1), None, row, end, column, width, TILE))
        gate, up = _load_h(io.h, row, end, column, width, ACT, TILE)
        place = group, row + tl.arange(0, TILE.rows), end, column + tl.arange(0, TILE.columns), block
        a, d_gate, d_up = epilogues.differentiate(da, gate, up, place, io, ACT)
        epilogues.store_gradients(a, d_gate, d_up, place, io, ACT)
        cast_columns(rounded(a, dtype), a_columns, None, group, column, width, position, A_COLUMNS, TILE)
        for half in tl.static_range(1 + ACT.gated):
            dh, first = rounded(d_up if half else d_gate, dtype), half * width + column
            cast_lines(dh, dh_rows, None, group, row, end, first, DH_ROWS)
            cast_columns(dh, dh_columns, None, group, first, (half + 1) * width, position, DH_COLUMNS, TILE)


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
) -> tuple[Tensor | None, Quantized | None, Quantized | None, Quantized | None, Tensor | None]:
    """From one read of contiguous da and h: dh if kept, its two casts, that of p * a, and the parts of dp."""
    (R, F), tile = da.shape, _BACKWARD_TILE
    across = cdiv(F, tile.columns)
    io = Buffers(F, torch.empty_like(h) if keep_dh else None, h=h)
    io = with_router_weights(io, p, plan, tile.columns)
    outputs = (
        allocate_grouped(h, (R, h.shape[1]), plan, dh_rows, -1),
        allocate_grouped(h, (R, h.shape[1]), plan, dh_columns, 0),
        allocate_grouped(h, (R, F), plan, a_columns, 0),
    )
    grid = (plan.tiles.shape[0] * across,)
    arguments = da, plan.tiles, io, *(out.target for out in outputs), activation
    usual = activation.gated and dh_rows == dh_columns == a_columns == _FP8
    aligned = all(t.element_size() == 2 and t.data_ptr() % 16 == 0 for t in (da, h))
    if usual and aligned and (gluon := hopper.module("cast_activations", h.device)):
        launch(gluon.activate_backward_cast, grid, h.device, *arguments, num_warps=gluon.WARPS)
    else:
        specs = [out.spec for out in outputs]
        launch(_activate_backward_cast, grid, h.device, *arguments, *specs, tile, num_warps=tile.warps)
    return io.y, outputs[0].result, outputs[1].result, outputs[2].result, io.dp
