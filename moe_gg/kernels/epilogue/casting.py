"""The activation and its derivative, cast as they are computed.

Their fallback is `finish_torch` followed by `cast_rows_torch`.
"""

import torch
from torch import Tensor

from moe_gg.kernels.cast.kernel import Tile, cast_columns, cast_rows, load_tile, locate
from moe_gg.kernels.cast.launcher import allocate_grouped, fits_sm90
from moe_gg.kernels.cast.rounding import rounded, widen
from moe_gg.kernels.epilogue import tiles
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch
from moe_gg.runtime.target import Target

_FORWARD_TILE = Tile(32, 128, 2, 16)
_BACKWARD_TILE = Tile(128, 128, 8, 8)
_BACKWARD_ROWS_TILE = Tile(16, 128, 1, 16)  # where nothing is cast along its columns


@triton.jit
def _load_h(h_ptr, row, end, column, width, ACT: tl.constexpr, TILE: tl.constexpr):
    strides = (width * (1 + ACT.gated), 1)
    gate = widen(load_tile(h_ptr, strides, None, row, end, column, width, TILE))
    if ACT.gated:
        return gate, widen(load_tile(h_ptr + width, strides, None, row, end, column, width, TILE))
    else:
        return gate, gate


@triton.jit
def _activate_cast(end_ptr, io, out, ACT: tl.constexpr, SPEC: tl.constexpr, TILE: tl.constexpr):
    across = tl.cdiv(io.width, TILE.columns)
    row, column = tl.program_id(0) // across * TILE.rows, tl.program_id(0) % across * TILE.columns
    end = tl.load(end_ptr)
    gate, up = _load_h(io.h, row, end, column, io.width, ACT, TILE)
    a = rounded(tiles.activation_value(gate, up, ACT), io.h.dtype.element_ty)
    place = 0, row + tl.arange(0, TILE.rows), end, column + tl.arange(0, TILE.columns), 0
    tiles.store_gradients(a, None, None, place, io, ACT)
    cast_rows(a, out, None, 0, row, end, column, SPEC)


def activate(h: Tensor, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    """Computes the activation of a contiguous h, and casts it along its rows."""
    activation, casts, tile = epilogue.activation, epilogue.casts, _FORWARD_TILE
    assert activation is not None
    R, F = h.shape[0], h.shape[1] // (1 + activation.gated)
    spec, destination, a = allocate_grouped(h, (R, F), plan, casts.a, -1, casts.decoded)
    io = tiles.Buffers(F, a=h.new_empty(R, F) if casts.keeps_a else None, h=h)
    arguments = plan.ends[-1], io, destination, activation, spec, tile
    grid = (cdiv(R, tile.rows) * cdiv(F, tile.columns),)
    launch(_activate_cast, grid, h.device, *arguments, num_warps=tile.warps)
    return Outputs(h if epilogue.keep else None, io.a, a_cast=a)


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
        a, d_gate, d_up = tiles.differentiate(da, gate, up, place, io, ACT)
        tiles.store_gradients(a, d_gate, d_up, place, io, ACT)
        tile_place = group, row, end, position
        cast_columns(rounded(a, dtype), a_columns, None, tile_place, column, width, A_COLUMNS, TILE)
        for half in tl.static_range(1 + ACT.gated):
            dh, first = rounded(d_up if half else d_gate, dtype), half * width + column
            cast_rows(dh, dh_rows, None, group, row, end, first, DH_ROWS)
            cast_columns(dh, dh_columns, None, tile_place, first, (half + 1) * width, DH_COLUMNS, TILE)


def activate_backward(da: Tensor, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    """Reads contiguous da and h once. Returns dh if kept, dh's two casts, p * a's cast and dp's parts."""
    (R, F), (_, _, activation, keep, casts, h, p, _) = da.shape, epilogue
    tile = _BACKWARD_TILE if casts.a or casts.dh_columns else _BACKWARD_ROWS_TILE
    assert activation is not None and h is not None
    io = tiles.Buffers(
        F, torch.empty_like(h) if keep else None, h.new_empty(R, F) if casts.keeps_a else None, h=h
    )
    io = tiles.with_router_weights(io, p, plan, tile.columns)
    dh_rows, dh_columns, a = outputs = (
        allocate_grouped(h, (R, h.shape[1]), plan, casts.dh_rows, -1),
        allocate_grouped(h, (R, h.shape[1]), plan, casts.dh_columns, 0),
        allocate_grouped(h, (R, F), plan, casts.a, 0),
    )
    grid = (plan.tiles.shape[0] * (TILE_ROWS // tile.rows) * cdiv(F, tile.columns),)
    specs, destinations, _ = zip(*outputs, strict=True)
    arguments = da, plan.tiles, io, *destinations, activation, *specs
    usual = activation.gated and all(casts[:3]) and not casts.keeps_a
    if usual and all(fits_sm90(t, target, *casts[:3]) for t in (da, h)):
        from moe_gg.kernels.epilogue.sm90 import activate_backward_cast

        launch(activate_backward_cast, grid, h.device, *arguments, num_warps=8)
    else:
        launch(_activate_backward_cast, grid, h.device, *arguments, tile, num_warps=tile.warps)
    return Outputs(io.y, io.a, io.dp, (dh_rows.result, dh_columns.result), a.result)
