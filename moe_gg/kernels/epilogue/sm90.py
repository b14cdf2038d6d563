"""The activation's derivative with its three `fp8` casts, on 128x128 tiles held in shared memory.

The portable kernel holds them in registers, so that one program fills an SM. Here two fit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from moe_gg.kernels.cast import sm90
from moe_gg.kernels.cast.kernel import locate
from moe_gg.kernels.cast.sm90 import BY_ROW, COPY, SIDE, STEPS, columns_from, rows_from
from moe_gg.kernels.epilogue import tiles


@gluon.jit
def activate_backward_cast(
    da_ptr, tiles_ptr, io, dh_rows, dh_columns, a_columns, ACT: gl.constexpr,
    DH_ROWS: gl.constexpr, DH_COLUMNS: gl.constexpr, A_COLUMNS: gl.constexpr,
):  # fmt: skip
    """Takes a gated activation. Results overwrite the shared inputs."""
    width, across = io.width, io.width // SIDE
    position, block = gl.program_id(0) // across * SIDE, gl.program_id(0) % across
    column = block * SIDE
    group, row, end = locate(tiles_ptr, position)
    if end > 0:
        a_tile, gate_tile, up_tile = sm90.new_tile(), sm90.new_tile(), sm90.new_tile()
        for step in gl.static_range(STEPS):
            rows = rows_from(row + step, COPY)
            real = (rows < end)[:, None]
            sm90.fetch(a_tile, step, da_ptr, width, rows, column, real)
            sm90.fetch(gate_tile, step, io.h, 2 * width, rows, column, real)
            sm90.fetch(up_tile, step, io.h + width, 2 * width, rows, column, real)
            async_copy.commit_group()
        weights = ()  # type: tuple
        for step in gl.static_range(STEPS):  # loaded now, while the copies hide the wait
            rows = rows_from(row + step, BY_ROW)[:, None]
            weights += (1.0 if io.p is None else gl.load(io.p + rows, rows < end, 0.0).to(gl.float32),)

        for step in gl.static_range(STEPS):
            async_copy.wait_group(STEPS - 1 - step)
            rows, p = rows_from(row + step, BY_ROW), weights[step]
            da = a_tile.index(step).load(BY_ROW).to(gl.float32)
            gate = gate_tile.index(step).load(BY_ROW).to(gl.float32)
            up = up_tile.index(step).load(BY_ROW).to(gl.float32)
            a, d_gate, d_up = tiles.activation_gradients(p * da, gate, up, ACT)
            if io.p is not None:
                gl.store(io.dp + rows.to(gl.int64) * across + block, gl.sum(da * a, 1), rows < end)
            place = 0, rows, end, columns_from(column, BY_ROW), block
            tiles.store_gradients(a, d_gate, d_up, place, io, ACT)
            a_tile.index(step).store((p * a).to(gl.bfloat16))
            gate_tile.index(step).store(d_gate.to(gl.bfloat16))
            up_tile.index(step).store(d_up.to(gl.bfloat16))

        tile_place = group, row, end, position
        sm90.cast_columns(a_tile, a_columns, tile_place, column, width, A_COLUMNS)
        for half in gl.static_range(2):
            tile, first = up_tile if half else gate_tile, half * width + column
            sm90.cast_rows(tile, dh_rows, row, end, first, DH_ROWS)
            sm90.cast_columns(tile, dh_columns, tile_place, first, 2 * width, DH_COLUMNS)
