"""`gemm`, with or without the activation, and `wgrad` for fp8 operands with fp32 scales on Hopper.

Two warps load and two warp groups multiply (`fp8_loop.py`), each half of a 128x256 tile. Two accumulators
leave no registers for finishers, so each group runs its own epilogue, and has one warp that sends the
result on (`fp8_epilogue.py`, `outbox.py`). The first of those also keeps the schedule.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_gg.formats import Quantized
from moe_gg.kernels.cast.launcher import allocate_grouped
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.gemm.sm90 import fp8_casting, fp8_crosswise, multicast, outbox, pipeline, update
from moe_gg.kernels.gemm.sm90.fp8_casting import WeightCast
from moe_gg.kernels.gemm.sm90.fp8_epilogue import Kept, finish, send_rows
from moe_gg.kernels.gemm.sm90.fp8_loop import MMA, K, Scales, contract, load, row_scales_at
from moe_gg.kernels.gemm.sm90.gather import source_of
from moe_gg.kernels.gemm.sm90.multicast import Ring
from moe_gg.kernels.gemm.sm90.pipeline import FIRST, HALF, ROWS, SECOND, SMEM_8BIT, STAGES, VECTOR
from moe_gg.kernels.gemm.sm90.schedule import (
    follow,
    gemm_schedule,
    mailbox,
    receive,
    run_scheduler,
    wgrad_schedule,
)
from moe_gg.kernels.plan import Plan
from moe_gg.runtime import Descriptor
from moe_gg.runtime.target import Target


@gluon.jit
def _column_scales(scales, job, WHICH: gl.constexpr, width, PAIRED: gl.constexpr):
    columns = pipeline.half_columns(job.n, width, PAIRED)[WHICH] + gl.arange(0, HALF, gl.SliceLayout(0, MMA))
    return gl.load(row_scales_at(scales, job.group, columns, width), job.stop > job.start, 0.0)[None, :]


@gluon.jit
def _multiply(
    ring, scale_stages, box, mail, pair, b_scales, u, out_scales, bias, width, MORE: gl.constexpr,
    GROUP: gl.constexpr, B_SCALES: gl.constexpr, KEEP: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr,
    GRADIENT: gl.constexpr, CAST: gl.constexpr,
):  # fmt: skip
    link, stage, phase, turn, count = multicast.meet(pair), 0, 0, 0, 0
    if GROUP == SECOND:
        pipeline.pass_turn(GROUP)
    job = receive(mail, turn)
    while job.group >= 0:
        row, steps = job.row + (0 if B_SCALES == "column" else 64 * GROUP), gl.cdiv(job.stop - job.start, K)
        if CAST is not None:
            gl.static_assert(not MORE)
            stage, phase, count = fp8_casting.multiply_tile(
                ring, scale_stages, link, stage, phase, job, box, count, bias, width, GROUP, CAST
            )
        elif B_SCALES == "crosswise":
            stage, phase, count = fp8_crosswise.multiply_tile(
                ring, scale_stages, link, stage, phase, job, box, count, u, bias, width, MORE, GROUP
            )
        elif row < job.end:
            left, right, stage, phase = contract(
                ring, scale_stages, link, stage, phase, steps, GROUP, B_SCALES
            )
            if B_SCALES == "end":
                left *= _column_scales(b_scales, job, 0, width, PAIRED)
                right *= _column_scales(b_scales, job, 1, width, PAIRED)
            if MORE:
                sums, stage, phase = update.add((left, right), ring, link, stage, phase, u, MORE, GROUP)
                left, right = sums
            if GRADIENT is None:
                count = finish(left, right, job, row, box, count, out_scales, bias, width, KEEP, PAIRED, ACT)
            else:
                count = outbox.hand_over_gradient(box, count, (left, right), GRADIENT)
        else:
            stage, phase = multicast.pass_by(ring, link, stage, phase, steps + MORE, GROUP, 2)
        turn += 1
        job = receive(mail, turn)
    if GROUP == FIRST:
        pipeline.take_turn(GROUP)


@gluon.jit
def _run(
    a, source, b, y, plain, out, schedule, a_scales, b_scales, u, u_b, out_scales, bias, width, pair,
    MORE: gl.constexpr, B_SCALES: gl.constexpr, DTYPE: gl.constexpr, ACT: gl.constexpr,
    KEEP: gl.constexpr, GRADIENT: gl.constexpr, CAST: gl.constexpr,
):  # fmt: skip
    PAIRED: gl.constexpr = ACT is not None and ACT.gated
    STACKED: gl.constexpr = B_SCALES == "column"
    B_DTYPE: gl.constexpr = b.dtype if CAST is None else gl.float8e4nv
    A_DTYPE: gl.constexpr = B_DTYPE if a is None else a.dtype
    a_stages = gl.allocate_shared_memory(A_DTYPE, [STAGES, ROWS, K], SMEM_8BIT)
    b_stages = gl.allocate_shared_memory(B_DTYPE, [2 * STAGES, HALF, K], SMEM_8BIT)
    B_SCALE_COUNT: gl.constexpr = 2 * HALF if STACKED else 2 if CAST is None else 4  # 4 peaks, one a warp
    scale_stages = (
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], VECTOR),
        gl.allocate_shared_memory(gl.float32, [STAGES, B_SCALE_COUNT], VECTOR),
    )
    full, free, spare = multicast.ring_barriers(pair, 1 if STACKED else 65)  # TMA, and the loaders' cp.async
    ring, mail = Ring(a_stages, b_stages, full, free), mailbox(5, a is None)
    upper, lower = outbox.new_outbox(DTYPE), outbox.new_outbox(DTYPE)
    SEND_TILE: gl.constexpr = fp8_crosswise.send_channels if B_SCALES == "crosswise" else send_rows
    SEND: gl.constexpr = SEND_TILE if GRADIENT is None else outbox.send_gradient
    HOW: gl.constexpr = PAIRED if GRADIENT is None else GRADIENT
    results = (y, plain, out, width) if GRADIENT is None else y
    gl.warp_specialize(
        [
            (_multiply, (ring, scale_stages, upper, mail, pair, b_scales, u, out_scales, bias, width,
                         MORE, FIRST, B_SCALES, KEEP, PAIRED, ACT, GRADIENT, CAST)),
            (_multiply, (ring, scale_stages, lower, mail, pair, b_scales, u, out_scales, bias, width,
                         MORE, SECOND, B_SCALES, KEEP, PAIRED, ACT, GRADIENT, CAST)),
            (load, (ring, scale_stages, mail, pair, a, source, b, a_scales, b_scales, u, u_b, width,
                    MORE, B_SCALES, PAIRED, CAST)),
            (run_scheduler, (schedule, mail, pair, SEND, (upper, results, FIRST, HOW))),
            (follow, (mail, pair, SEND, (lower, results, SECOND, HOW))),
        ],
        [4, 2, 1, 1],
        [240, 24, 24, 24] if STACKED or (B_SCALES == "crosswise" and CAST is None) else [232, 40, 40, 40],
    )  # fmt: skip
    pipeline.keep_alive(spare)


@gluon.jit(do_not_specialize=["a_block_stride", "out_block_stride", "pair"])
def _fp8_gemm_kernel(
    b, a, source, y, plain, out, schedule, a_scale, a_row_stride, a_block_stride, b_scales, out_scale,
    out_block_stride, u, u_b, MORE: gl.constexpr, bias, width, B_SCALES: gl.constexpr, DTYPE: gl.constexpr,
    ACT: gl.constexpr, KEEP: gl.constexpr, CAST: gl.constexpr, pair,
):  # fmt: skip
    """A LoRA's update, u times u_b, takes MORE extra steps of the main loop."""
    _run(
        a, source, b, y, plain, out, schedule, Scales(a_scale, 0, a_row_stride, a_block_stride), b_scales,
        u, u_b, Scales(out_scale, 0, 1, out_block_stride), bias, width, pair, MORE, B_SCALES, DTYPE, ACT,
        KEEP, None, CAST,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["pair"])
def _fp8_wgrad_kernel(
    b, a, dw, schedule, a_scales, b_scales, width, B_SCALES: gl.constexpr, HOW: gl.constexpr, pair
):
    operands = a, None, b, dw, None, None, schedule, a_scales, b_scales
    _run(*operands, None, None, None, None, width, pair, 0, B_SCALES, gl.bfloat16, None, None, HOW, None)


def _describe_weight(w: Operand) -> tuple[Descriptor, Scales | None, str, WeightCast | None]:
    """Returns the kernel's b, b_scales, B_SCALES and CAST."""
    if w.format is not None:
        b, cast = fp8_casting.describe(w.data, w.format)
        return b, None, "crosswise", cast
    weight = w.values
    assert isinstance(weight, Quantized) and weight.scale is not None
    codes, kind = (weight.data, "tile") if weight.axis == -1 else (weight.data.mT, "crosswise")
    return pipeline.describe(codes, 128, 128), Scales(weight.scale, *weight.scale.stride()), kind, None


def gemm(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    """An activation is cast to E4M3 in blocks of 128. Gathered rows must have w's element type."""
    x, weight = a.values, w.values
    assert isinstance(x, Quantized) and x.scale is not None
    (dtype, bias, activation, keep, casts, *_), M, (_, N, K) = epilogue, a.height, weight.shape
    width, blockwise = N // 2 if activation and activation.gated else N, bool(x.format.span)
    out = allocate_grouped(x.data, (M, width), plan, casts.a, -1).result
    y = x.data.new_empty(M, N, dtype=dtype) if keep or out is None else None
    plain = x.data.new_empty(M, width, dtype=dtype) if casts.keeps_a else None
    schedule, tiles = gemm_schedule(plan, N, K, a.tokens)
    boxes = pipeline.describe(x.data, 128, 128) if a.tokens is None else None
    b, b_scales, kind, cast = _describe_weight(w)
    operands = b, boxes, source_of(x.data, a.tokens)
    results = (
        *(None if each is None else pipeline.describe_ragged(each, 64, 64) for each in (y, plain)),
        out and pipeline.describe_ragged(out.data, 64, 128),
    )
    scales = (
        *(x.scale, x.scale.stride(0), x.scale.stride(1) if blockwise else 0),
        b_scales,
        *((out.scale, out.scale.stride(1)) if out and out.scale is not None else (x.scale, 0)),
    )
    bias = None if bias is None else bias.contiguous()
    kept = Kept(y is not None, plain is not None, out is not None and out.format.scale_rule == "pow2")
    finishing = bias, width, kind if blockwise else "end", outbox.DTYPES[dtype], activation, kept, cast
    arguments = *operands, *results, schedule, *scales, *update.describe(epilogue.update), *finishing
    multicast.launch_persistent(_fp8_gemm_kernel, tiles, target, arguments, maxnreg=168)
    return Outputs(y, plain, a_cast=out)


def wgrad(dy: Operand, x: Operand, plan: Plan, dw: Tensor, adds: bool, target: Target) -> None:
    """Square blocks take the tile's long side, where they spare the loop a scale for each column."""
    assert isinstance(dy.values, Quantized) and isinstance(x.values, Quantized)
    swapped = dy.values.format.block_rows > 1
    a, b = (x.values, dy.values) if swapped else (dy.values, x.values)
    assert a.scale is not None and b.scale is not None
    schedule, tiles = wgrad_schedule(plan, a.shape[1], b.shape[1], alignment=plan.alignment)
    if not b.format.span:
        kind, scales = "end", [Scales(t, t.stride(0), t.stride(1), 0) for t in (a.scale, b.scale)]
    elif b.format.block_rows > 1:
        kind, scales = "tile", [Scales(t, 0, t.stride(1), t.stride(0)) for t in (a.scale, b.scale)]
    else:
        boxes = (a.scale, 1, 128), (b.scale, 1, 256)
        kind, scales = "column", [pipeline.describe(*box, swizzled=False) for box in boxes]
    operands = [pipeline.describe_ragged_columns(t.data.mT, 128, 128) for t in (b, a)]
    how = outbox.Gradient(outbox.DTYPES[dw.dtype], swapped, adds, stacked=kind == "column")
    arguments = *operands, outbox.describe_gradient(dw, swapped), schedule, *scales, b.shape[1], kind, how
    multicast.launch_persistent(_fp8_wgrad_kernel, tiles, target, arguments, maxnreg=168)
