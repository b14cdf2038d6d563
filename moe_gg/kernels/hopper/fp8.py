"""Grouped fp8 products with fp32 scales on Hopper: ragged rows, with or without the activation, and wgrad.

One warp loads and two warp groups multiply, each half of a 128x256 tile. The tensor cores' fp8 accumulator
keeps about 14 bits, so after every 128 elements it is scaled into an fp32 one; while one group does that, the
other has the tensor cores. Two accumulators leave no registers for finishers, so results leave by TMA.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.kernels.cast_activations import allocate_rows
from moe_gg.kernels.cast_numbers import fp8_blocks, rounded
from moe_gg.kernels.epilogues import activation_value
from moe_gg.kernels.hopper import pipeline
from moe_gg.kernels.hopper.pipeline import (
    FIRST,
    HALF,
    ROWS,
    SECOND,
    SMEM_8BIT,
    SMEM_16BIT,
    add_bias,
    advance,
    barriers,
    copy_in,
    half_columns,
    halves,
    load_box,
    pass_by,
    ragged,
    sync_threads,
    tma_store,
    view,
)  # fmt: skip
from moe_gg.kernels.hopper.schedule import contraction_schedule, mailbox, receive, rows_schedule, run_loader
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import gpu, launch
from moe_gg.recipe import Cast

_K = gl.constexpr(128)
_STAGES = gl.constexpr(3)  # 48 KiB each; a fourth, at the cost of store buffers, measured no faster
_BUFFERS = gl.constexpr(4)  # of 8 KiB, for each warp group's stores
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


class Scales(NamedTuple):
    """fp32 scales by group, line (or block of 128 lines) and block of the contraction."""

    data: Tensor
    group_stride: int
    line_stride: int
    block_stride: int


@gluon.jit
def _line_scales(scales, group, lines, end):
    return (
        scales.data
        + group.to(gl.int64) * scales.group_stride
        + gl.minimum(lines, end - 1) * scales.line_stride
    )


@gluon.jit
def _load(
    job, stage, phase, operands, a_scales, b_scales, ring, width, B_SCALES: gl.constexpr, PAIRED: gl.constexpr
):
    """Scales travel with their stage. Those of a come by cp.async: TMA needs an aligned first row."""
    group, row, end, n, start, stop = job
    a, b = operands[0], operands[1]
    a_smem, b_smem, a_scale_smem, b_scale_smem, full, free = ring
    columns = half_columns(n, width, PAIRED)
    a_ptrs = _line_scales(a_scales, group, row + gl.arange(0, ROWS, _LANES), end)
    a_ptrs += (start // _K).to(gl.int64) * a_scales.block_stride
    if B_SCALES == "tile":
        blocks = gl.where(gl.arange(0, 2, _LANES) == 0, columns[0], columns[1]) // HALF
        b_ptrs = _line_scales(b_scales, group, blocks, gl.cdiv(2 * width if PAIRED else width, HALF))
    for k in range(start, stop, _K):
        landed = full.index(stage)
        mbarrier.wait(free.index(stage), phase)
        mbarrier.expect(landed, (ROWS + 2 * HALF) * _K + (8 * HALF if B_SCALES == "column" else 0))
        load_box(a, (row, k), landed, a_smem.index(stage))
        for half in gl.static_range(2):
            at = (columns[half], k) if len(b.block_type.shape) == 2 else (group, columns[half], k)
            load_box(b, at, landed, b_smem.index(2 * stage + half))
            if B_SCALES == "column":
                load_box(operands[2], (k // _K, columns[half]), landed, b_scale_smem.index(2 * stage + half))
        copy_in(a_scale_smem.index(stage), a_ptrs)
        a_ptrs += a_scales.block_stride
        if B_SCALES == "tile":
            copy_in(b_scale_smem.index(stage), b_ptrs)
            b_ptrs += b_scales.block_stride
        async_copy.mbarrier_arrive(landed, increment_count=False)
        stage, phase = advance(stage, phase, _STAGES)
    return stage, phase


@gluon.jit
def _settled(acc):
    """Keeps the compiler from moving these sums past the next product, at the cost of a third accumulator."""
    return hopper.warpgroup_mma_wait(0, (hopper.warpgroup_mma_init(acc),))


@gluon.jit
def _step(
    acc,
    part,
    ring,
    stage,
    column_scales,
    DOWN: gl.constexpr,
    ACROSS: gl.constexpr,
    LAST: gl.constexpr,
    B_SCALES: gl.constexpr,
):
    """Add one stage's product to the 64x128 quarter of the tile that is DOWN and ACROSS."""
    a_smem, b_smem, a_scale_smem, b_scale_smem, _, free = ring
    a, b = a_smem.index(stage).slice(64 * DOWN, 64), b_smem.index(2 * stage + ACROSS).permute((1, 0))
    running = hopper.warpgroup_mma(a, b, part, use_acc=False, is_async=True)
    row_scales = a_scale_smem.index(stage).slice(64 * DOWN, 64).load(gl.SliceLayout(1, _MMA))
    if B_SCALES == "tile":
        row_scales *= b_scale_smem.index(stage).slice(ACROSS, 1).load(gl.SliceLayout(1, _MMA))
    part = hopper.warpgroup_mma_wait(0, (running,))
    if LAST:
        mbarrier.arrive(free.index(stage))
    if B_SCALES == "column":
        part *= column_scales[None, :]
    return _settled(acc + part * row_scales[:, None]), part


@gluon.jit
def _contract(ring, stage, phase, steps, GROUP: gl.constexpr, B_SCALES: gl.constexpr):
    """A warp group's two quarters: side by side, or one above the other so as to share their column scales.

    Those would otherwise be about a third of what the loop reads from shared memory.
    """
    first, second = gl.zeros([64, HALF], gl.float32, _MMA), gl.zeros([64, HALF], gl.float32, _MMA)
    part = gl.zeros([64, HALF], gl.float32, _MMA)
    for _ in range(steps):
        mbarrier.wait(ring[4].index(stage), phase)
        if B_SCALES == "column":
            scales = ring[3].index(2 * stage + GROUP).load(gl.SliceLayout(0, _MMA))
            first, part = _step(first, part, ring, stage, scales, 0, GROUP, False, B_SCALES)
            second, part = _step(second, part, ring, stage, scales, 1, GROUP, True, B_SCALES)
        else:
            first, part = _step(first, part, ring, stage, None, GROUP, 0, False, B_SCALES)
            second, part = _step(second, part, ring, stage, None, GROUP, 1, True, B_SCALES)
        stage, phase = advance(stage, phase, _STAGES)
    return first, second, stage, phase


@gluon.jit
def _store_quarters(y, first, second, buffers, rows, end, columns):
    tma.store_wait(0)
    sync_threads()
    pieces = halves(first) + halves(second)
    for i in gl.static_range(_BUFFERS):
        buffers.index(i).store(pieces[i])
    hopper.fence_async_shared()
    sync_threads()
    for i in gl.static_range(_BUFFERS):
        smem = view(buffers.index(i), buffers.dtype, y.block_type.shape, y.layout)
        tma_store(y, ragged(rows[i // 2], end, columns[i // 2] + i % 2 * 64), smem)


@gluon.jit
def _store_activation(out, scales, gate, up, buffer, row, end, block, width, ACT: gl.constexpr):
    """The activation, rounded as the unfused steps would round it, in the `fp8` format."""
    a = rounded(activation_value(gate.to(gl.float32), up.to(gl.float32), ACT), gate.dtype)
    codes, scale = fp8_blocks(a, 1)
    rows = row + gl.arange(0, 64, scale.type.layout)
    gl.store(
        scales.data + block.to(gl.int64) * scales.block_stride + rows,
        scale,
        (rows < end) & (block * HALF < width),
    )
    tma.store_wait(0)
    sync_threads()
    view(buffer, codes.dtype, [64, HALF], SMEM_8BIT).store(codes)
    hopper.fence_async_shared()
    sync_threads()
    tma_store(
        out, ragged(row, end, block * HALF), view(buffer, codes.dtype, out.block_type.shape, out.layout)
    )


@gluon.jit
def _multiply(
    ring, buffers, mail, height, b_scales, y, out, out_scales, bias, width, GROUP: gl.constexpr,
    B_SCALES: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    stage, phase, turn = 0, 0, 0
    job = receive(mail, turn)
    while job[0] >= 0:
        group, row, end, n, start, stop = job
        if B_SCALES != "column":
            row += 64 * GROUP
        if row < end:
            left, right, stage, phase = _contract(
                ring, stage, phase, gl.cdiv(stop - start, _K), GROUP, B_SCALES
            )
            columns, j = half_columns(n, width, PAIRED), gl.arange(0, HALF, gl.SliceLayout(0, _MMA))
            if B_SCALES == "end":
                left *= gl.load(_line_scales(b_scales, group, columns[0] + j, width), start < stop, 0.0)[
                    None, :
                ]
                right *= gl.load(_line_scales(b_scales, group, columns[1] + j, width), start < stop, 0.0)[
                    None, :
                ]
            gate = add_bias(left, bias, group, n, width, 0, PAIRED, ACT).to(buffers.dtype)
            up = add_bias(right, bias, group, n, width, 1, PAIRED, ACT).to(buffers.dtype)
            if height is not None:  # the groups' results lie one below the other
                row, end = row + group * height, end + group * height
            if B_SCALES == "column":
                _store_quarters(y, gate, up, buffers, (row, row + 64), end, (columns[GROUP], columns[GROUP]))
            elif y is not None:
                _store_quarters(y, gate, up, buffers, (row, row), end, columns)
            if PAIRED:
                _store_activation(out, out_scales, gate, up, buffers.index(0), row, end, n, width, ACT)
            elif ACT is not None:
                _store_activation(out, out_scales, gate, gate, buffers.index(0), row, end, 2 * n, width, ACT)
                _store_activation(out, out_scales, up, up, buffers.index(1), row, end, 2 * n + 1, width, ACT)
        else:
            stage, phase = pass_by(ring[4], ring[5], stage, phase, gl.cdiv(stop - start, _K))
        turn += 1
        job = receive(mail, turn)
    tma.store_wait(0)


@gluon.jit
def _run(
    a, b, b_scale_boxes, y, out, schedule, a_scales, b_scales, out_scales, bias, width,
    B_SCALES: gl.constexpr, DTYPE: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """`b` has a scale for each "tile" or "column" of a stage, or one for each column at the "end"."""
    PAIRED: gl.constexpr = ACT is not None and ACT.gated
    a_smem = gl.allocate_shared_memory(a.dtype, [_STAGES, ROWS, _K], SMEM_8BIT)
    b_smem = gl.allocate_shared_memory(b.dtype, [2 * _STAGES, HALF, _K], SMEM_8BIT)
    a_scale_smem = gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], _VECTOR)
    b_scale_smem = gl.allocate_shared_memory(
        gl.float32, [2 * _STAGES, HALF if B_SCALES == "column" else 2], _VECTOR
    )
    # A stage is full after the TMA and the copies of the loader's 32 threads.
    ring = a_smem, b_smem, a_scale_smem, b_scale_smem, barriers(_STAGES, 33), barriers(_STAGES, 2)
    upper = gl.allocate_shared_memory(DTYPE, [_BUFFERS, 64, 64], SMEM_16BIT)
    lower = gl.allocate_shared_memory(DTYPE, [_BUFFERS, 64, 64], SMEM_16BIT)
    mail = mailbox(2)
    gl.warp_specialize(
        [
            (_multiply, (ring, upper, mail, schedule.height, b_scales, y, out, out_scales, bias, width,
                         FIRST, B_SCALES, PAIRED, ACT)),
            (_multiply, (ring, lower, mail, schedule.height, b_scales, y, out, out_scales, bias, width,
                         SECOND, B_SCALES, PAIRED, ACT)),
            (run_loader, (schedule, mail, gl.constexpr(_load),
                          ((a, b, b_scale_boxes), a_scales, b_scales, ring, width, B_SCALES, PAIRED), True)),
        ],
        [4, 1],
        [240, 24] if B_SCALES == "column" else [232, 40],
    )  # fmt: skip


@gluon.jit(do_not_specialize=["a_block_stride", "out_block_stride"])
def _fp8_rows_kernel(
    a, b, y, out, schedule, a_scale, a_block_stride, b_scales, out_scale, out_block_stride, bias, width,
    B_SCALES: gl.constexpr, DTYPE: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    _run(
        a, b, None, y, out, schedule, Scales(a_scale, 0, 1, a_block_stride), b_scales,
        Scales(out_scale, 0, 1, out_block_stride), bias, width, B_SCALES, DTYPE, ACT,
    )  # fmt: skip


@gluon.jit
def _fp8_wgrad_kernel(a, b, b_scale_boxes, y, schedule, a_scales, b_scales, width, B_SCALES: gl.constexpr):
    _run(
        a, b, b_scale_boxes, y, None, schedule, a_scales, b_scales, None, None, width, B_SCALES, y.dtype, None
    )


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
        parts = [a.data.mT, b.data.mT, *([b.scale] if b.format.span else [])]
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


def _launch(kernel: Any, device: torch.device, most_tiles: int, *args: Any) -> None:
    launch(kernel, (min(gpu(device).sms, most_tiles),), device, *args, num_warps=4, maxnreg=168)


def _rows(
    x: Quantized, w: Quantized, plan: Plan, bias: Tensor | None, dtype: torch.dtype, y: Tensor | None,
    activation: Activation | None = None, out: Quantized | None = None,
) -> None:  # fmt: skip
    assert x.scale is not None and w.scale is not None
    blockwise, (G, N, K) = bool(x.format.span), w.shape
    schedule, tiles = rows_schedule(plan, N, K)
    _launch(
        _fp8_rows_kernel, x.device, tiles,
        pipeline.describe(x.data, 128, 128), pipeline.describe(w.data, 128, 128),
        None if y is None else pipeline.describe_ragged(y, 64, 64),
        None if out is None else pipeline.describe_ragged(out.data, 64, 128),
        schedule, x.scale, x.scale.stride(1) if blockwise else 0, Scales(w.scale, *w.scale.stride()),
        *((x.scale, 0) if out is None or out.scale is None else (out.scale, out.scale.stride(1))),
        None if bias is None else bias.expand(G, N).contiguous(), N if out is None else out.shape[1],
        "tile" if blockwise else "end", _OUT_DTYPES[dtype], activation,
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
    schedule, tiles = contraction_schedule(plan, N, K)
    scales = [
        Scales(t, 0, t.stride(1), t.stride(0)) if blockwise else Scales(t, t.stride(0), t.stride(1), 0)
        for t in (dy.scale, x.scale)
    ]
    _launch(
        _fp8_wgrad_kernel, x.device, tiles,
        pipeline.describe(dy.data.mT, 128, 128), pipeline.describe(x.data.mT, 128, 128),
        pipeline.describe(x.scale, 1, 128, swizzled=False) if blockwise else None,
        pipeline.describe_ragged(dw.view(-1, K), 64, 64), schedule, *scales, K,
        "column" if blockwise else "end",
    )  # fmt: skip
    return dw
