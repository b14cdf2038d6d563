"""The warps that take a tile from shared memory through its epilogue, a chunk of rows at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_gg.kernels.epilogue.request import Epilogue
from moe_gg.kernels.epilogue.tiles import gate_offsets, halves_of, load_p
from moe_gg.kernels.gemm.sm90.pipeline import HALF, ROWS, barriers, sync_threads, view

# Two warps finish a tile of the backward epilogue in the time that an H100 takes to contract about this much.
_HIDES_BACKWARD = 5120


def finishing_warps(epilogue: Epilogue, length: int) -> int:
    return 4 if epilogue.h is not None and length < _HIDES_BACKWARD else 2


@gluon.jit
def new_staging(DTYPE: gl.constexpr, WRITERS: gl.constexpr):
    """Allocates a tile, in two parts of 64 rows, and each part's barriers. WRITERS groups fill a part."""
    staged = gl.allocate_shared_memory(DTYPE, [4, 64, HALF], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    return staged, barriers(2, WRITERS), barriers(2, 1)


@gluon.constexpr_function
def _layout(run, warps):
    """Gives a row eight lanes, for whole cache lines and the fewest shuffles in a row's sum."""
    return gl.BlockedLayout([1, run], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _load_ahead(io, row, end, block, i, ACT: gl.constexpr):
    """Loads a chunk's h and p. Values stay paired in int32s, to halve the registers, until `_unpack`."""
    RUN: gl.constexpr = 8 if ACT.gated and ACT.interleaved else 4
    LAYOUT: gl.constexpr = _layout(RUN, gl.num_warps())
    rows = row + gl.arange(0, i.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    columns = block * (HALF // 8 * RUN) + gl.arange(0, HALF // 8 * RUN, gl.SliceLayout(0, LAYOUT))[None, :]
    width = io.width // 16 * (2 * RUN)
    offsets, gap = (
        (rows.to(gl.int64) * width + columns, 0) if RUN == 8 else gate_offsets(rows, columns, width, ACT)
    )
    pointers, mask = io.h.to(gl.pointer_type(gl.int32)) + offsets, (rows < end) & (columns < width)
    gate = gl.load(pointers, mask, 0)
    return (
        gate,
        gl.load(pointers + gap, mask, 0) if ACT.gated and RUN == 4 else gate,
        load_p(row + i, end, io),
    )


@gluon.jit
def _unpack(pairs, like, dtype: gl.constexpr, UP: gl.constexpr):
    """Returns the gate or up values. A pair is two neighbours or, if interleaved, one of each."""
    if dtype == gl.bfloat16:
        low, high = (pairs << 16).to(gl.float32, bitcast=True), (pairs & -65536).to(gl.float32, bitcast=True)
    else:
        low, high = halves_of(pairs, dtype)
    values = (low, high)[UP] if pairs.shape[1] == HALF else gl.join(low, high).reshape(like.shape)
    return gl.convert_layout(values, like.type.layout, assert_trivial=True)


@gluon.jit
def _chunk_place(step, row, n, CHUNK: gl.constexpr, PAIRED: gl.constexpr):
    """Returns the first row and the block of columns of chunk number `step`, in the order of staging."""
    DOWN: gl.constexpr = 64 // CHUNK
    if PAIRED:
        return row + step * CHUNK, n
    else:
        return row + step // (2 * DOWN) * 64 + step % DOWN * CHUNK, 2 * n + step // DOWN % 2


@gluon.jit
def finish(job, phases, staging, io, EPILOGUE: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr):
    """`staging` holds the left and right halves of each part of the tile.

    `phases` has a bit for each part's barrier.
    """
    staged, ready, drained = staging
    AHEAD: gl.constexpr = io.h is not None
    CHUNK: gl.constexpr = (8 if io.h is None else 4) * gl.num_warps()
    DOWN: gl.constexpr = 64 // CHUNK
    STEPS: gl.constexpr = DOWN if PAIRED else 2 * DOWN
    LAYOUT: gl.constexpr = _layout(8, gl.num_warps())
    chunks = view(staged, staged.dtype, [4 * DOWN, CHUNK, HALF], staged.layout)
    i, j = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT)), gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT))
    row, end, n = job.row, gl.minimum(job.end, job.row + ROWS), job.n
    if AHEAD:
        ahead = _load_ahead(io, row, end, 2 * n, i, ACT)
    for part in range(gl.cdiv(end - row, 64)):
        mbarrier.wait(ready.index(part), phases >> part & 1)
        for chunk in range(STEPS):
            if AHEAD:
                gate, up, p = ahead
                first, block = _chunk_place(part * STEPS + chunk + 1, row, n, CHUNK, PAIRED)
                ahead = _load_ahead(io, first, end, block, i, ACT)
                sync_threads()  # keeps ptxas from moving those loads down to their use
            first, block = _chunk_place(part * STEPS + chunk, row, n, CHUNK, PAIRED)
            place = job.group, first + i, end, block * HALF + j, block
            value = chunks.index(2 * DOWN * part + chunk).load(LAYOUT).to(gl.float32)
            if AHEAD:
                loaded = _unpack(gate, value, staged.dtype, 0), _unpack(up, value, staged.dtype, 1), p
                EPILOGUE(value, loaded, place, io, ACT)
            elif PAIRED:
                up_values = chunks.index(2 * DOWN * part + DOWN + chunk).load(LAYOUT).to(gl.float32)
                EPILOGUE(value, up_values, place, io, ACT)
            else:
                EPILOGUE(value, None, place, io, ACT)
        sync_threads()
        mbarrier.arrive(drained.index(part))
        phases ^= 1 << part
    return phases
