"""The activation's derivative with its three `fp8` casts, on 128x128 tiles held in shared memory.

The portable kernel holds them in registers: one program fills an SM, and columns are reduced across warps.
Here two fit, and a warp reads whole rows for one cast and whole columns for the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from moe_gg.kernels.cast.kernel import locate
from moe_gg.kernels.cast.rounding import amax, fp8_blocks, fp32_scales, rounded
from moe_gg.kernels.epilogue import tiles
from moe_gg.runtime.triton_private import gluon_names

copy_in = gluon_names().copy_in
WARPS = 8
_SIDE = gl.constexpr(128)
_STEPS = gl.constexpr(4)  # step i handles every fourth row from row i, in a buffer of its own
_STEP_ROWS = gl.constexpr(32)
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0]))
_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [WARPS, 1], [1, 0]))
_BY_COLUMN = gl.constexpr(gl.BlockedLayout([16, 4], [8, 4], [1, WARPS], [0, 1]))
_BY_COLUMN_STEP = gl.constexpr(gl.BlockedLayout([4, 4], [8, 4], [1, WARPS], [0, 1]))
_SHARED = gl.constexpr(gl.SwizzledSharedLayout(8, 4, 8, [1, 0]))  # a column's threads use different banks


@gluon.jit
def _rows(first, LAYOUT: gl.constexpr):
    return first + _STEPS * gl.arange(0, _STEP_ROWS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _columns(first, LAYOUT: gl.constexpr):
    return first + gl.arange(0, _SIDE, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _fetch(tile, x_ptr, stride, row, end, column, step):
    """Start to copy a step's rows. Those from `end` on become zeros."""
    rows = _rows(row + step, _COPY)
    pointers = x_ptr + rows.to(gl.int64)[:, None] * stride + _columns(column, _COPY)[None, :]
    copy_in(tile.index(step), pointers, (rows < end)[:, None])


@gluon.jit
def _cast_rows(x, out, rows, end, column, POW2: gl.constexpr):
    codes, scale = fp8_blocks(x, 1, POW2)
    at = rows.to(gl.int64)[:, None] * out.data_strides[1] + _columns(column, _BY_ROW)[None, :]
    gl.store(out.data + at, codes.to(gl.uint8, bitcast=True), (rows < end)[:, None])
    gl.store(out.scale + (column // _SIDE).to(gl.int64) * out.scale_strides[2] + rows, scale, rows < end)


@gluon.jit
def _cast_columns(tile, out, position, column, SQUARE: gl.constexpr, POW2: gl.constexpr):
    even = gl.join(tile.index(0).load(_BY_COLUMN_STEP), tile.index(2).load(_BY_COLUMN_STEP))
    odd = gl.join(tile.index(1).load(_BY_COLUMN_STEP), tile.index(3).load(_BY_COLUMN_STEP))
    x = gl.join(even, odd).permute(0, 2, 3, 1).reshape(_SIDE, _SIDE)
    x = gl.convert_layout(x, _BY_COLUMN, assert_trivial=True).to(gl.float32)
    rows = position + gl.arange(0, _SIDE, gl.SliceLayout(1, _BY_COLUMN))
    columns = _columns(column, _BY_COLUMN)
    if SQUARE:
        encode, scale = fp32_scales(amax(amax(x, 0), 0), 448.0, POW2)
        codes, blocks = (x * encode).to(gl.float8e4nv), column // _SIDE
    else:
        codes, scale = fp8_blocks(x, 0, POW2)
        blocks = columns
    at = columns.to(gl.int64)[None, :] * out.data_strides[1] + rows[:, None]
    gl.store(out.data + at, codes.to(gl.uint8, bitcast=True))
    gl.store(out.scale + (position // _SIDE).to(gl.int64) * out.scale_strides[2] + blocks, scale)


@gluon.jit
def activate_backward_cast(
    da_ptr, tiles_ptr, io, dh_rows, dh_columns, a_columns, ACT: gl.constexpr, SQUARE: gl.constexpr,
    POW2: gl.constexpr,
):  # fmt: skip
    """Takes a gated activation, cast in SQUARE blocks or by column. Results overwrite the shared inputs."""
    width, across = io.width, io.width // _SIDE
    position, block = gl.program_id(0) // across * _SIDE, gl.program_id(0) % across
    column = block * _SIDE
    _, row, end = locate(tiles_ptr, position)
    if end > 0:
        dtype: gl.constexpr = io.h.dtype.element_ty
        a_tile = gl.allocate_shared_memory(dtype, [_STEPS, _STEP_ROWS, _SIDE], _SHARED)
        gate_tile = gl.allocate_shared_memory(dtype, [_STEPS, _STEP_ROWS, _SIDE], _SHARED)
        up_tile = gl.allocate_shared_memory(dtype, [_STEPS, _STEP_ROWS, _SIDE], _SHARED)
        for step in gl.static_range(_STEPS):
            _fetch(a_tile, da_ptr, width, row, end, column, step)
            _fetch(gate_tile, io.h, 2 * width, row, end, column, step)
            _fetch(up_tile, io.h + width, 2 * width, row, end, column, step)
            async_copy.commit_group()
        weights = ()  # type: tuple
        for step in gl.static_range(_STEPS):  # loaded now, while the copies hide the wait
            rows = _rows(row + step, _BY_ROW)[:, None]
            weights += (1.0 if io.p is None else gl.load(io.p + rows, rows < end, 0.0).to(gl.float32),)

        for step in gl.static_range(_STEPS):
            async_copy.wait_group(_STEPS - 1 - step)
            rows, p = _rows(row + step, _BY_ROW), weights[step]
            da = a_tile.index(step).load(_BY_ROW).to(gl.float32)
            gate = gate_tile.index(step).load(_BY_ROW).to(gl.float32)
            up = up_tile.index(step).load(_BY_ROW).to(gl.float32)
            a, d_gate, d_up = tiles.activation_gradients(p * da, gate, up, ACT)
            if io.p is not None:
                gl.store(io.dp + rows.to(gl.int64) * across + block, gl.sum(da * a, 1), rows < end)
            place = 0, rows, end, _columns(column, _BY_ROW), block
            tiles.store_gradients(a, d_gate, d_up, place, io, ACT)
            a_tile.index(step).store((p * a).to(dtype))
            gate_tile.index(step).store(d_gate.to(dtype))
            up_tile.index(step).store(d_up.to(dtype))
            _cast_rows(rounded(d_gate, dtype), dh_rows, rows, end, column, POW2)
            _cast_rows(rounded(d_up, dtype), dh_rows, rows, end, width + column, POW2)

        _cast_columns(a_tile, a_columns, position, column, SQUARE, POW2)
        _cast_columns(gate_tile, dh_columns, position, column, False, POW2)
        _cast_columns(up_tile, dh_columns, position, width + column, False, POW2)
