"""bf16 rows times quantised weights on Hopper: the kernel of `bf16.py`, with loaders that decode.

They write a stage as TMA would have written the decoded weight. The tensor cores read either orientation, so
the input's gradient costs the same as forward. In both, a stage is four squares of 64 stored lines by 64
elements, and a thread takes runs of 32.
"""

from dataclasses import replace
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.epilogue.tiles import tile_work
from moe_gg.kernels.gemm import decode
from moe_gg.kernels.gemm.operands import Operand, factor_of
from moe_gg.kernels.gemm.sm90 import multicast, pipeline, update
from moe_gg.kernels.gemm.sm90.bf16 import allocate, multiply
from moe_gg.kernels.gemm.sm90.bf16_epilogue import finish
from moe_gg.kernels.gemm.sm90.gather import copy_layout, gather, source_of
from moe_gg.kernels.gemm.sm90.pipeline import FIRST, HALF, ROWS, SECOND, SMEM_16BIT, STAGES
from moe_gg.kernels.gemm.sm90.schedule import first_tokens, receive, rows_schedule, run_scheduler
from moe_gg.kernels.plan import Plan
from moe_gg.runtime.target import Target

_SIDE, _RUN = gl.constexpr(64), gl.constexpr(32)
_AHEAD = gl.constexpr(3)  # steps by which weights are asked into L2
WARPS = 4


@gluon.constexpr_function
def _by_run(items, warps):
    return gl.BlockedLayout([1, items], [32, 1], [warps, 1], [1, 0])


@gluon.jit
def _runs(shape, k, column, C: gl.constexpr, ITEMS: gl.constexpr):
    """Each run's line and first element, and a row of ITEMS. Past the weight's edges real runs repeat.

    Their products are dropped, or meet zeros.
    """
    LAYOUT: gl.constexpr = _by_run(ITEMS, gl.num_warps())
    line, start = (k, column) if C.crosswise else (column, k)
    i = gl.arange(0, 2 * _SIDE, gl.SliceLayout(1, LAYOUT))[:, None]
    starts = gl.minimum(start // _SIDE, shape[1] // _SIDE - 1) * _SIDE + i % 2 * _RUN
    return (
        gl.minimum(line + i // 2, shape[0] - 1),
        starts,
        gl.arange(0, ITEMS, gl.SliceLayout(0, LAYOUT))[None, :],
    )


@gluon.jit
def _data(w, shape, group, k, column, C: gl.constexpr, ITEMS: gl.constexpr):
    lines, starts, items = _runs(shape, k, column, C, ITEMS)
    offsets = lines * w.outer_stride + starts // _RUN * (_RUN // C.packing)
    return w.data + group * w.group_stride + offsets + items


@gluon.jit
def _scales(w, shape, group, k, column, C: gl.constexpr, ITEMS: gl.constexpr):
    lines, starts, items = _runs(shape, k, column, C, ITEMS)
    offsets = lines // C.scale_outer * w.scale_outer_stride
    if C.scale_k:
        offsets += (starts // C.scale_k + items) * w.scale_k_stride
    return w.scale + group * w.scale_group_stride + offsets


@gluon.jit
def _fetch(w, shape, group, k, column, C: gl.constexpr):
    """A square's elements, its scales, and its lines' factors if it has those."""
    raw = gl.load(_data(w, shape, group, k, column, C, _RUN // C.packing))
    scales = gl.load(_scales(w, shape, group, k, column, C, 2 if C.scale_k == 16 else 1))
    if C.factors == 2:
        lines = _runs(shape, k, column, C, 1)[0]
        return raw, scales, gl.load(w.factor + group * w.factor_stride + lines * w.factor_line_stride)
    else:
        return raw, scales


@gluon.jit
def _prefetch(pointers):
    gl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], gl.int32, False, 1
    )


@gluon.jit
def _decoded(fetched, C: gl.constexpr):
    EXACT: gl.constexpr = gl.bfloat16 if C.element == "e2m1" else gl.float32
    raw, scales = fetched[0], decode.widen_scales(fetched[1], C, EXACT)
    values = decode.scale_elements(raw, _spread(scales, raw), C, EXACT)
    if C.factors == 2:
        values = values.to(gl.float32) * _spread(fetched[2], values)
    return values.to(gl.bfloat16).reshape(_SIDE, _SIDE)


@gluon.jit
def _spread(blocks, t):
    """Each of a run's `blocks` repeated over its share of that run in t."""
    wide = blocks.reshape(t.shape[0], blocks.shape[1], 1)
    wide = wide.broadcast_to(t.shape[0], blocks.shape[1], t.shape[1] // blocks.shape[1])
    return gl.convert_layout(wide.reshape(t.shape), t.type.layout, assert_trivial=True)


@gluon.jit
def _load(
    ring, mail, a, source, w, shape, u, u_b, width, MORE: gl.constexpr, C: gl.constexpr, APART: gl.constexpr
):
    squares = pipeline.view(ring.b, gl.bfloat16, [4 * STAGES, _SIDE, _SIDE], SMEM_16BIT)
    stage, phase, turn = 0, 1, 0
    job = receive(mail, turn)
    while job.group >= 0:
        left, right = pipeline.half_columns(job.n, width, APART)
        group, columns = job.group.to(gl.int64), (left, left + _SIDE, right, right + _SIDE)
        for k in range(0, job.stop, _SIDE):
            fetched = ()
            for i in gl.static_range(4):
                fetched += (_fetch(w, shape, group, k, columns[i], C),)
            for i in gl.static_range(4):
                _prefetch(_data(w, shape, group, k + _AHEAD * _SIDE, columns[i], C, 1))
                _prefetch(_scales(w, shape, group, k + _AHEAD * _SIDE, columns[i], C, 1))
            landed = ring.full.index(stage)
            mbarrier.wait(ring.free.index(stage), phase)
            for i in gl.static_range(4):
                squares.index(4 * stage + i).store(_decoded(fetched[i], C))
            hopper.fence_async_shared()
            pipeline.sync_threads()
            if a is None:  # tokens are read again at each step, as their pointers would not stay in registers
                tokens = first_tokens(mail, turn).load(copy_layout(0, gl.bfloat16, gl.num_warps()))
                gather(source, tokens, k, ring.a.index(stage))
                async_copy.mbarrier_arrive(landed, increment_count=False)
                mbarrier.arrive(landed)
            else:
                mbarrier.expect(landed, 2 * _SIDE * ROWS)
                pipeline.load_box(a, (job.row, k), landed, ring.a.index(stage))
            stage, phase = pipeline.advance(stage, phase)
        if MORE:
            stage, phase = update.load(ring, stage, phase, u, u_b, job, left, right, MORE, a is None)
        turn += 1
        job = receive(mail, turn)


@gluon.jit
def _packed_rows_kernel(
    w, shape, a, source, schedule, scale, u, u_b, MORE: gl.constexpr, bias, io, EPILOGUE: gl.constexpr,
    ACT: gl.constexpr, PAIRED: gl.constexpr, C: gl.constexpr, WARPS: gl.constexpr, pair,
):  # fmt: skip
    APART: gl.constexpr = PAIRED and not ACT.interleaved
    N: gl.constexpr = 256 if WARPS == 2 else 128
    COPIERS: gl.constexpr = 32 * WARPS if a is None else 0
    ring, staging, mail, spare = allocate(
        gl.bfloat16, _SIDE if C.crosswise else HALF, None, ROWS, COPIERS, False
    )
    gl.warp_specialize(
        [
            (multiply, (ring, staging, mail, None, scale, u, bias, io.width, MORE, FIRST, N, PAIRED, ACT)),
            (multiply, (ring, staging, mail, None, scale, u, bias, io.width, MORE, SECOND, N, PAIRED, ACT)),
            (run_scheduler, (schedule, mail, None, False, gl.constexpr(finish),
                             (staging, io, EPILOGUE, PAIRED, ACT))),
            (_load, (ring, mail, a, source, w, shape, u, u_b, io.width, MORE, C, APART)),
        ],
        [4, WARPS, WARPS],
        [168, 168, 168] if WARPS == 2 else [160, 112, 80],
    )  # fmt: skip
    pipeline.keep_alive(spare)


def rows(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    x, (_, N, K) = a.data, w.values.shape
    q: Any = w.values
    crosswise, factors = q.axis != -1, 0 if q.global_scale is None else q.global_scale.ndim
    stored = q.mT if crosswise else q
    coding = replace(decode.coding(q.format, False, factors), crosswise=crosswise)
    work = tile_work(x, a.height, N, plan, epilogue, HALF.value)
    schedule, tiles = rows_schedule(plan, N, K, a.tokens)
    weights = decode.pointers(stored, columns=False, has_fp8=True), tuple(stored.shape[1:])
    operands = *weights, pipeline.describe(x, 128, 64) if a.tokens is None else None, source_of(x, a.tokens)
    finishing = work.io.bias, work.io._replace(bias=None), work.function, work.activation, work.paired
    arguments = (
        *operands,
        schedule,
        factor_of(a, w),
        *update.describe(epilogue.update),
        *finishing,
        coding,
        WARPS,
    )
    alone = tiles._replace(in_pairs=False)
    multicast.launch_persistent(
        _packed_rows_kernel, alone, target, arguments, maxnreg=168 if WARPS == 2 else 128
    )
    return work.outputs
