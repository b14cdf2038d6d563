"""Grouped fp8 products with fp32 scales on Hopper: ragged rows, with or without the activation, and wgrad.

One warp schedules, one loads, and two warp groups multiply (`fp8_loop.py`), each half of a 128x256 tile. Two
accumulators leave no registers for finishers, so each group runs its own epilogue, and a warp stores for it.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.kernels.cast_activations import allocate_rows
from moe_gg.kernels.cast_numbers import fp8_blocks, rounded
from moe_gg.kernels.epilogues import activation_value
from moe_gg.kernels.hopper import pairs, pipeline
from moe_gg.kernels.hopper.fp8_loop import MMA, K, Scales, contract, line_scales, load
from moe_gg.kernels.hopper.pairs import Ring
from moe_gg.kernels.hopper.pipeline import FIRST, HALF, ROWS, SECOND, SMEM_8BIT, SMEM_16BIT, STAGES, VECTOR
from moe_gg.kernels.hopper.schedule import (
    contraction_schedule,
    mailbox,
    receive,
    rows_schedule,
    run_scheduler,
)
from moe_gg.kernels.plan import Plan
from moe_gg.recipe import Cast

_BUFFERS = gl.constexpr(4)  # of 8 KiB, for each warp group's results


@gluon.jit
def _outbox(DTYPE: gl.constexpr):
    buffers = gl.allocate_shared_memory(DTYPE, [_BUFFERS, 64, 64], SMEM_16BIT)
    return buffers, pipeline.barriers(_BUFFERS, 1), pipeline.barriers(_BUFFERS, 1)


@gluon.jit
def _hand_over(outbox, count, piece):
    """Leave 8 KiB for the storing warp. `count` numbers the pieces."""
    buffers, ready, drained = outbox
    LAYOUT: gl.constexpr = SMEM_16BIT if piece.shape[1] == 64 else SMEM_8BIT
    mbarrier.wait(drained.index(count % _BUFFERS), count // _BUFFERS & 1 ^ 1)
    pipeline.view(buffers.index(count % _BUFFERS), piece.dtype, piece.shape, LAYOUT).store(piece)
    hopper.fence_async_shared()
    pipeline.sync_threads()
    mbarrier.arrive(ready.index(count % _BUFFERS))
    return count + 1


@gluon.jit
def _send(outbox, count, target, row, end, column):
    buffers, ready, drained = outbox
    mbarrier.wait(ready.index(count % _BUFFERS), count // _BUFFERS & 1)
    piece = pipeline.view(
        buffers.index(count % _BUFFERS), target.dtype, target.block_type.shape, target.layout
    )
    pipeline.tma_store(target, pipeline.ragged(row, end, column), piece)
    tma.store_wait(0)
    mbarrier.arrive(drained.index(count % _BUFFERS))
    return count + 1


@gluon.jit
def _store(
    outbox,
    mail,
    pair,
    height,
    y,
    out,
    width,
    GROUP: gl.constexpr,
    STACKED: gl.constexpr,
    PAIRED: gl.constexpr,
):
    """Issuing a tile's stores takes about as long as a step of its product, so a warp of its own does it."""
    pairs.meet(pair)
    count, turn = 0, 0
    job = receive(mail, turn)
    while job.group >= 0:
        top = 0 if height is None else job.group * height  # weight gradients lie one below the other
        row, end = top + job.row + (0 if STACKED else 64 * GROUP), top + job.end
        if row < end:
            columns = pipeline.half_columns(job.n, width, PAIRED)
            for i in gl.static_range(0 if y is None else 4):
                column = columns[GROUP if STACKED else i // 2] + i % 2 * 64
                count = _send(outbox, count, y, row + STACKED * (i // 2) * 64, end, column)
            for i in gl.static_range(0 if out is None else 1 if PAIRED else 2):
                count = _send(outbox, count, out, row, end, columns[i])
        turn += 1
        job = receive(mail, turn)


@gluon.jit
def _cast_activation(scales, gate, up, row, end, column, width, ACT: gl.constexpr):
    """The activation, rounded as the unfused steps would round it, in the `fp8` format. Stores its scales."""
    a = rounded(activation_value(gate.to(gl.float32), up.to(gl.float32), ACT), gate.dtype)
    codes, scale = fp8_blocks(a, 1)
    rows = row + gl.arange(0, 64, scale.type.layout)
    pointers = scales.data + (column // HALF).to(gl.int64) * scales.block_stride + rows
    gl.store(pointers, scale, (rows < end) & (column < width))
    return codes


@gluon.jit
def _multiply(
    ring, scale_stages, outbox, mail, pair, b_scales, out_scales, bias, width, GROUP: gl.constexpr,
    B_SCALES: gl.constexpr, KEEP: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    link, stage, phase, turn, count = pairs.meet(pair), 0, 0, 0, 0
    if GROUP == SECOND:
        pipeline.pass_turn(GROUP)
    job = receive(mail, turn)
    while job.group >= 0:
        row, steps = job.row + (0 if B_SCALES == "column" else 64 * GROUP), gl.cdiv(job.stop - job.start, K)
        if row < job.end:
            left, right, stage, phase = contract(
                ring, scale_stages, link, stage, phase, steps, GROUP, B_SCALES
            )
            columns, j = (
                pipeline.half_columns(job.n, width, PAIRED),
                gl.arange(0, HALF, gl.SliceLayout(0, MMA)),
            )
            if B_SCALES == "end":
                left *= gl.load(line_scales(b_scales, job.group, columns[0] + j, width), steps > 0, 0.0)[
                    None, :
                ]
                right *= gl.load(line_scales(b_scales, job.group, columns[1] + j, width), steps > 0, 0.0)[
                    None, :
                ]
            results = (
                pipeline.add_bias(left, bias, job.group, job.n, width, 0, PAIRED, ACT).to(outbox[0].dtype),
                pipeline.add_bias(right, bias, job.group, job.n, width, 1, PAIRED, ACT).to(outbox[0].dtype),
            )
            pieces = pipeline.halves(results[0]) + pipeline.halves(results[1])
            for i in gl.static_range(4 if KEEP else 0):
                count = _hand_over(outbox, count, pieces[i])
            for i in gl.static_range(0 if ACT is None else 1 if PAIRED else 2):
                codes = _cast_activation(
                    out_scales, results[i], results[1], row, job.end, columns[i], width, ACT
                )
                count = _hand_over(outbox, count, codes)
        else:
            stage, phase = pairs.pass_by(ring, link, stage, phase, steps, GROUP, 2)
        turn += 1
        job = receive(mail, turn)
    if GROUP == FIRST:
        pipeline.take_turn(GROUP)


@gluon.jit
def _run(
    a, b, y, out, schedule, a_scales, b_scales, out_scales, bias, width, pair,
    B_SCALES: gl.constexpr, DTYPE: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    PAIRED: gl.constexpr = ACT is not None and ACT.gated
    STACKED: gl.constexpr = B_SCALES == "column"
    KEEP: gl.constexpr = y is not None
    a_stages = gl.allocate_shared_memory(a.dtype, [STAGES, ROWS, K], SMEM_8BIT)
    b_stages = gl.allocate_shared_memory(b.dtype, [2 * STAGES, HALF, K], SMEM_8BIT)
    scale_stages = (
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], VECTOR),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * HALF if STACKED else 2], VECTOR),
    )
    full, free, spare = pairs.ring_barriers(pair, 1 if STACKED else 33)  # TMA, and the loader's cp.async
    ring, upper, lower, mail = (
        Ring(a_stages, b_stages, full, free),
        _outbox(DTYPE),
        _outbox(DTYPE),
        mailbox(6, False),
    )
    gl.warp_specialize(
        [
            (_multiply, (ring, scale_stages, upper, mail, pair, b_scales, out_scales, bias, width,
                         FIRST, B_SCALES, KEEP, PAIRED, ACT)),
            (_multiply, (ring, scale_stages, lower, mail, pair, b_scales, out_scales, bias, width,
                         SECOND, B_SCALES, KEEP, PAIRED, ACT)),
            (load, (ring, scale_stages, mail, pair, a, b, a_scales, b_scales, width, B_SCALES, PAIRED)),
            (_store, (upper, mail, pair, schedule.height, y, out, width, FIRST, STACKED, PAIRED)),
            (_store, (lower, mail, pair, schedule.height, y, out, width, SECOND, STACKED, PAIRED)),
            (run_scheduler, (schedule, mail, pair, True, None, ())),
        ],
        [4, 1, 1, 1, 1],
        [240, 24, 24, 24, 24] if STACKED else [232, 40, 40, 40, 40],
    )  # fmt: skip
    spare._keep_alive()


@gluon.jit(do_not_specialize=["a_block_stride", "out_block_stride", "pair"])
def _fp8_rows_kernel(
    b, a, y, out, schedule, a_scale, a_block_stride, b_scales, out_scale, out_block_stride, bias, width,
    B_SCALES: gl.constexpr, DTYPE: gl.constexpr, ACT: gl.constexpr, pair,
):  # fmt: skip
    a_scales, out_scales = Scales(a_scale, 0, 1, a_block_stride), Scales(out_scale, 0, 1, out_block_stride)
    _run(a, b, y, out, schedule, a_scales, b_scales, out_scales, bias, width, pair, B_SCALES, DTYPE, ACT)


@gluon.jit(do_not_specialize=["pair"])
def _fp8_wgrad_kernel(b, a, y, schedule, a_scales, b_scales, width, B_SCALES: gl.constexpr, pair):
    _run(a, b, y, None, schedule, a_scales, b_scales, None, None, width, pair, B_SCALES, y.dtype, None)


_OUT_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16}


def accepts(a: Any, b: Any, out_dtype: torch.dtype) -> bool:
    """Rows times weights, or two casts of grouped columns, in the formats of the three fp8 recipes."""
    if not all(
        isinstance(t, Quantized) and t.scale is not None and t.scale.dtype == torch.float32 for t in (a, b)
    ):
        return False
    if out_dtype not in _OUT_DTYPES or a.format.span != b.format.span or a.format.lines > 1 or a.hadamard:
        return False
    if a.axis != -1:
        parts = [a.data.mT, b.data.mT, *([a.scale, b.scale] if b.format.span else [])]
        return b.axis == 0 and b.shape[1] % 8 == 0 and all(map(pipeline.fits_tma, parts))
    tiled = b.format.lines == b.format.span or not b.format.span
    parts = [a.data, b.data]
    return (
        b.ndim == 3
        and b.axis == -1
        and tiled
        and b.shape[1] % 8 == 0
        and a.scale.stride(0) == 1
        and all(map(pipeline.fits_tma, parts))
    )


def _rows(
    x: Quantized, w: Quantized, plan: Plan, bias: Tensor | None, dtype: torch.dtype, y: Tensor | None,
    activation: Activation | None = None, out: Quantized | None = None,
) -> None:  # fmt: skip
    assert x.scale is not None and w.scale is not None
    blockwise, (G, N, K) = bool(x.format.span), w.shape
    schedule, tiles, paired = rows_schedule(plan, N, K)
    pairs.launch(
        _fp8_rows_kernel, tiles, paired, x.device,
        pipeline.describe(w.data, 128, 128), pipeline.describe(x.data, 128, 128),
        None if y is None else pipeline.describe_ragged(y, 64, 64),
        None if out is None else pipeline.describe_ragged(out.data, 64, 128),
        schedule, x.scale, x.scale.stride(1) if blockwise else 0, Scales(w.scale, *w.scale.stride()),
        *((x.scale, 0) if out is None or out.scale is None else (out.scale, out.scale.stride(1))),
        None if bias is None else bias.expand(G, N).contiguous(), N if out is None else out.shape[1],
        "tile" if blockwise else "end", _OUT_DTYPES[dtype], activation, maxnreg=168,
    )  # fmt: skip


def scaled_rows(
    x: Quantized, w: Quantized, plan: Plan, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    y = x.data.new_empty(x.shape[0], w.shape[1], dtype=out_dtype)
    _rows(x, w, plan, bias, out_dtype, y)
    return y


def multiply_activate(
    x: Quantized, w: Quantized, plan: Plan, activation: Activation, bias: Tensor | None, dtype: torch.dtype,
    keep: bool,
) -> tuple[Tensor | None, Quantized]:  # fmt: skip
    """The product h, if it is to be kept, and its activation in the `fp8` format. Gates fill whole blocks."""
    out = allocate_rows(x.data, x.shape[0], w.shape[1] // (1 + activation.gated), Cast(x.format), plan)
    h = x.data.new_empty(x.shape[0], w.shape[1], dtype=dtype) if keep else None
    _rows(x, w, plan, bias, dtype, h, activation, out)
    return h, out


def scaled_wgrad(dy: Quantized, x: Quantized, plan: Plan, out_dtype: torch.dtype) -> Tensor:
    assert dy.scale is not None and x.scale is not None
    blockwise, N, K = bool(x.format.span), dy.shape[1], x.shape[1]
    dw = x.data.new_empty(len(plan.groups), N, K, dtype=out_dtype)
    schedule, tiles, paired = contraction_schedule(plan, N, K)
    scales = [
        pipeline.describe(t, 1, box, swizzled=False) if blockwise else Scales(t, t.stride(0), t.stride(1), 0)
        for t, box in ((dy.scale, 128), (x.scale, 256))
    ]
    pairs.launch(
        _fp8_wgrad_kernel, tiles, paired, x.device,
        pipeline.describe(x.data.mT, 128, 128), pipeline.describe(dy.data.mT, 128, 128),
        pipeline.describe_ragged(dw.view(-1, K), 64, 64), schedule, *scales, K,
        "column" if blockwise else "end", maxnreg=168,
    )  # fmt: skip
    return dw
