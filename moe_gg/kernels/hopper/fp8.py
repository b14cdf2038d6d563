"""Grouped fp8 products with fp32 scales on Hopper: ragged rows, with or without the activation, and wgrad.

Two warps load and two warp groups multiply (`fp8_loop.py`), each half of a 128x256 tile. Two accumulators
leave no registers for finishers, so each group runs its own epilogue, and has one warp that stores the
result (`fp8_finish.py`). The first of those also keeps the schedule.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.kernels.cast_activations import allocate_rows
from moe_gg.kernels.hopper import pairs, pipeline
from moe_gg.kernels.hopper.fp8_finish import finish, new_outbox, store
from moe_gg.kernels.hopper.fp8_loop import MMA, K, Scales, contract, line_scales, load
from moe_gg.kernels.hopper.gather import source_of
from moe_gg.kernels.hopper.pairs import Ring
from moe_gg.kernels.hopper.pipeline import FIRST, HALF, ROWS, SECOND, SMEM_8BIT, STAGES, VECTOR
from moe_gg.kernels.hopper.schedule import (
    contraction_schedule,
    follow,
    mailbox,
    receive,
    rows_schedule,
    run_scheduler,
)
from moe_gg.kernels.plan import Plan
from moe_gg.recipe import Cast


@gluon.jit
def _column_scales(scales, job, WHICH: gl.constexpr, width, PAIRED: gl.constexpr):
    columns = pipeline.half_columns(job.n, width, PAIRED)[WHICH] + gl.arange(0, HALF, gl.SliceLayout(0, MMA))
    return gl.load(line_scales(scales, job.group, columns, width), job.stop > job.start, 0.0)[None, :]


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
            if B_SCALES == "end":
                left *= _column_scales(b_scales, job, 0, width, PAIRED)
                right *= _column_scales(b_scales, job, 1, width, PAIRED)
            count = finish(left, right, job, row, outbox, count, out_scales, bias, width, KEEP, PAIRED, ACT)
        else:
            stage, phase = pairs.pass_by(ring, link, stage, phase, steps, GROUP, 2)
        turn += 1
        job = receive(mail, turn)
    if GROUP == FIRST:
        pipeline.take_turn(GROUP)


@gluon.jit
def _run(
    a, source, b, y, out, schedule, a_scales, b_scales, out_scales, bias, width, pair,
    B_SCALES: gl.constexpr, DTYPE: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    PAIRED: gl.constexpr = ACT is not None and ACT.gated
    STACKED: gl.constexpr = B_SCALES == "column"
    KEEP: gl.constexpr = y is not None
    A_DTYPE: gl.constexpr = b.dtype if a is None else a.dtype
    a_stages = gl.allocate_shared_memory(A_DTYPE, [STAGES, ROWS, K], SMEM_8BIT)
    b_stages = gl.allocate_shared_memory(b.dtype, [2 * STAGES, HALF, K], SMEM_8BIT)
    scale_stages = (
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], VECTOR),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * HALF if STACKED else 2], VECTOR),
    )
    full, free, spare = pairs.ring_barriers(pair, 1 if STACKED else 65)  # TMA, and the loaders' cp.async
    ring, mail = Ring(a_stages, b_stages, full, free), mailbox(5, a is None)
    upper, lower = new_outbox(DTYPE), new_outbox(DTYPE)
    gl.warp_specialize(
        [
            (_multiply, (ring, scale_stages, upper, mail, pair, b_scales, out_scales, bias, width,
                         FIRST, B_SCALES, KEEP, PAIRED, ACT)),
            (_multiply, (ring, scale_stages, lower, mail, pair, b_scales, out_scales, bias, width,
                         SECOND, B_SCALES, KEEP, PAIRED, ACT)),
            (load, (ring, scale_stages, mail, pair, a, source, b, a_scales, b_scales, width,
                    B_SCALES, PAIRED)),
            (run_scheduler, (schedule, mail, pair, True, gl.constexpr(store),
                             (upper, schedule.height, y, out, width, FIRST, STACKED, PAIRED))),
            (follow, (mail, pair, gl.constexpr(store),
                      (lower, schedule.height, y, out, width, SECOND, STACKED, PAIRED))),
        ],
        [4, 2, 1, 1],
        [240, 24, 24, 24] if STACKED else [232, 40, 40, 40],
    )  # fmt: skip
    spare._keep_alive()


@gluon.jit(do_not_specialize=["a_block_stride", "out_block_stride", "pair"])
def _fp8_rows_kernel(
    b, a, source, y, out, schedule, a_scale, a_line_stride, a_block_stride, b_scales, out_scale,
    out_block_stride, bias, width, B_SCALES: gl.constexpr, DTYPE: gl.constexpr, ACT: gl.constexpr, pair,
):  # fmt: skip
    _run(
        a, source, b, y, out, schedule, Scales(a_scale, 0, a_line_stride, a_block_stride), b_scales,
        Scales(out_scale, 0, 1, out_block_stride), bias, width, pair, B_SCALES, DTYPE, ACT,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["pair"])
def _fp8_wgrad_kernel(b, a, y, schedule, a_scales, b_scales, width, B_SCALES: gl.constexpr, pair):
    _run(a, None, b, y, None, schedule, a_scales, b_scales, None, None, width, pair, B_SCALES, y.dtype, None)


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
        b.ndim == 3 and b.axis == -1 and tiled and b.shape[1] % 8 == 0 and all(map(pipeline.fits_tma, parts))
    )


def _rows(
    x: Quantized, tokens: Tensor | None, w: Quantized, plan: Plan, bias: Tensor | None, dtype: torch.dtype,
    y: Tensor | None, activation: Activation | None = None, out: Quantized | None = None,
) -> None:  # fmt: skip
    assert x.scale is not None and w.scale is not None
    blockwise, (G, N, K) = bool(x.format.span), w.shape
    schedule, tiles, paired = rows_schedule(plan, N, K)
    pairs.launch(
        _fp8_rows_kernel, tiles, paired, x.device, pipeline.describe(w.data, 128, 128),
        pipeline.describe(x.data, 128, 128) if tokens is None else None, source_of(x.data, tokens),
        None if y is None else pipeline.describe_ragged(y, 64, 64),
        None if out is None else pipeline.describe_ragged(out.data, 64, 128),
        schedule._replace(tokens=tokens), x.scale, x.scale.stride(0), x.scale.stride(1) if blockwise else 0,
        Scales(w.scale, *w.scale.stride()),
        *((x.scale, 0) if out is None or out.scale is None else (out.scale, out.scale.stride(1))),
        None if bias is None else bias.expand(G, N).contiguous(), N if out is None else out.shape[1],
        "tile" if blockwise else "end", _OUT_DTYPES[dtype], activation, maxnreg=168,
    )  # fmt: skip


def scaled_rows(
    x: Quantized, w: Quantized, plan: Plan, bias: Tensor | None, out_dtype: torch.dtype,
    tokens: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """With `tokens`, of those rows of x, which then has w's element type and a width that 16 divides."""
    y = x.data.new_empty((x if tokens is None else tokens).shape[0], w.shape[1], dtype=out_dtype)
    _rows(x, tokens, w, plan, bias, out_dtype, y)
    return y


def multiply_activate(
    x: Quantized, w: Quantized, plan: Plan, activation: Activation, bias: Tensor | None, dtype: torch.dtype,
    keep: bool, tokens: Tensor | None = None,
) -> tuple[Tensor | None, Quantized]:  # fmt: skip
    """The product h, if it is to be kept, and its activation in the `fp8` format. Gates fill whole blocks."""
    M, N = (x if tokens is None else tokens).shape[0], w.shape[1]
    out = allocate_rows(x.data, M, N // (1 + activation.gated), Cast(x.format), plan)
    h = x.data.new_empty(M, N, dtype=dtype) if keep else None
    _rows(x, tokens, w, plan, bias, dtype, h, activation, out)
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
