"""Grouped fp8 products with fp32 scales on Hopper: ragged rows, with or without the activation, and wgrad.

One warp loads and two warp groups multiply, each 64 rows of a 128x256 tile. The tensor cores' fp8 accumulator
keeps about 14 bits, so after every 128 elements it is scaled into an fp32 one; while one group does that, the
other has the tensor cores. Two accumulators leave no registers for an epilogue group, so results leave by TMA.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.kernels.cast_activations import allocate_rows
from moe_gg.recipe import Cast
from moe_gg.kernels.cast_numbers import fp8_blocks
from moe_gg.kernels.epilogues import activation_value
from moe_gg.kernels.hopper import pipeline
from moe_gg.kernels.hopper.pipeline import (
    FIRST, SECOND, HALF, ROWS, SMEM_8BIT, SMEM_16BIT, add_bias, advance, barriers, half_columns, halves, load_box, locate, pass_by,
    ragged, sync_threads, tile_count, tma_store, view,
)  # fmt: skip
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import cdiv, gpu, launch

_K = gl.constexpr(128)
_STAGES = gl.constexpr(3)  # 48 KiB each; a fourth, at the cost of store buffers, measured no faster
_BUFFERS = gl.constexpr(4)  # of 8 KiB, for each warp group's stores
_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


class Scales(NamedTuple):
    """fp32 scales by group, line (or block of 128 lines) and block of the contraction."""

    data: Tensor
    group_stride: int
    line_stride: int
    block_stride: int


@gluon.jit
def _load(a, b, b_scale_boxes, ring, schedule, width, PAIRED: gl.constexpr):
    a_smem, b_smem, scale_smem, full, free = ring
    stage, phase, count = 0, 1, tile_count(schedule)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        group, row, _, n, start, stop = locate(schedule, tile, count, True)
        columns = half_columns(n, width, PAIRED)
        for k in range(start, stop, _K):
            landed = full.index(stage)
            mbarrier.wait(free.index(stage), phase)
            mbarrier.expect(landed, (ROWS + 2 * HALF) * _K + (0 if b_scale_boxes is None else 8 * HALF))
            load_box(a, (row, k), landed, a_smem.index(stage))
            for half in gl.static_range(2):
                at = (columns[half], k) if schedule.tiles is None else (group, columns[half], k)
                load_box(b, at, landed, b_smem.index(2 * stage + half))
                if b_scale_boxes is not None:
                    load_box(b_scale_boxes, (k // _K, columns[half]), landed, scale_smem.index(2 * stage + half))
            stage, phase = advance(stage, phase, _STAGES)


@gluon.jit
def _settled(acc):
    """Keeps the compiler from moving these sums past the next product, which would need a third accumulator."""
    return hopper.warpgroup_mma_wait(0, (hopper.warpgroup_mma_init(acc),))


@gluon.jit
def _scaled(part, row_scales, column_scales):
    rows = gl.convert_layout(row_scales, gl.SliceLayout(1, part.type.layout), assert_trivial=True)
    return part * column_scales[None, :] * rows[:, None]


@gluon.jit
def _step(acc, part, row_scales, ring, stage, GROUP: gl.constexpr, SIDE: gl.constexpr, BY_COLUMN: gl.constexpr):
    """Add one stage's product to one half of the tile. The second half releases the stage."""
    a_smem, b_smem, scale_smem, _, free = ring
    a, b = a_smem.index(stage).slice(64 * GROUP, 64), b_smem.index(2 * stage + SIDE).permute((1, 0))
    running = hopper.warpgroup_mma(a, b, part, use_acc=False, is_async=True)
    if BY_COLUMN:  # in two goes, for want of registers
        left, right = halves(acc)
        smem = scale_smem.index(2 * stage + SIDE)
        scales = smem.slice(0, 64).load(gl.SliceLayout(0, left.type.layout))
        part = hopper.warpgroup_mma_wait(0, (running,))
        left = _settled(left + _scaled(halves(part)[0], row_scales, scales))
        scales = smem.slice(64, 64).load(gl.SliceLayout(0, left.type.layout))
        if SIDE:
            mbarrier.arrive(free.index(stage))
        right = _settled(right + _scaled(halves(part)[1], row_scales, scales))
        acc = gl.convert_layout(gl.join(left, right).permute(0, 2, 1).reshape(64, HALF), _MMA, assert_trivial=True)
    else:
        part = hopper.warpgroup_mma_wait(0, (running,))
        if SIDE:
            mbarrier.arrive(free.index(stage))
        acc = _settled(acc + part * row_scales[:, None])
    return acc, part


@gluon.jit
def _line_scales(scales, group, first, end, AXIS: gl.constexpr):
    lines = gl.minimum(first + gl.arange(0, HALF if AXIS else 64, gl.SliceLayout(1 - AXIS, _MMA)), end - 1)
    return scales.data + group.to(gl.int64) * scales.group_stride + lines * scales.line_stride


@gluon.jit
def _contract(ring, stage, phase, job, columns, lines, a_scales, b_scales, GROUP: gl.constexpr, B_SCALES: gl.constexpr):
    """The two halves of a warp group's 64 rows. B has a scale per "tile" or "column" of a stage, or at the "end"."""
    group, row, end, _, start, stop = job
    a_ptrs = _line_scales(a_scales, group, row + 64 * GROUP, end, 0) + (start // _K).to(gl.int64) * a_scales.block_stride
    a_scale = gl.load(a_ptrs, start < stop, 0.0)
    if B_SCALES == "tile":
        left_ptr = b_scales.data + group.to(gl.int64) * b_scales.group_stride
        right_ptr = left_ptr + gl.minimum(columns[1], lines - 1) // HALF * b_scales.line_stride
        left_ptr += columns[0] // HALF * b_scales.line_stride
        left_scale, right_scale = gl.load(left_ptr), gl.load(right_ptr)
    left, right = gl.zeros([64, HALF], gl.float32, _MMA), gl.zeros([64, HALF], gl.float32, _MMA)
    part = gl.zeros([64, HALF], gl.float32, _MMA)
    for k in range(start, stop, _K):
        left_factor, right_factor, more = a_scale, a_scale, k + _K < stop
        if B_SCALES == "tile":
            left_factor, right_factor = a_scale * left_scale, a_scale * right_scale
            left_ptr += b_scales.block_stride
            right_ptr += b_scales.block_stride
            left_scale, right_scale = gl.load(left_ptr, more), gl.load(right_ptr, more)
        a_ptrs += a_scales.block_stride  # the next block's scales load meanwhile
        a_scale = gl.load(a_ptrs, more)
        mbarrier.wait(ring[3].index(stage), phase)
        left, part = _step(left, part, left_factor, ring, stage, GROUP, 0, B_SCALES == "column")
        right, part = _step(right, part, right_factor, ring, stage, GROUP, 1, B_SCALES == "column")
        stage, phase = advance(stage, phase, _STAGES)
    if B_SCALES == "end":
        left *= gl.load(_line_scales(b_scales, group, columns[0], lines, 1), start < stop, 0.0)[None, :]
        right *= gl.load(_line_scales(b_scales, group, columns[1], lines, 1), start < stop, 0.0)[None, :]
    return left, right, stage, phase


@gluon.jit
def _store_halves(y, left, right, buffers, row, end, columns):
    tma.store_wait(0)
    sync_threads()
    pieces = halves(left) + halves(right)
    for i in gl.static_range(_BUFFERS):
        buffers.index(i).store(pieces[i])
    hopper.fence_async_shared()
    sync_threads()
    for i in gl.static_range(_BUFFERS):
        smem = view(buffers.index(i), buffers.dtype, y.block_type.shape, y.layout)
        tma_store(y, ragged(row, end, columns[i // 2] + i % 2 * 64), smem)


@gluon.jit
def _store_activation(out, scales, gate, up, buffer, row, end, block, width, ACT: gl.constexpr):
    """The activation, rounded as the unfused steps would round it, in the `fp8` format."""
    a = activation_value(gate.to(gl.float32), up.to(gl.float32), ACT).to(gate.dtype).to(gl.float32)
    codes, scale = fp8_blocks(a, 1)
    rows = row + gl.arange(0, 64, scale.type.layout)
    gl.store(scales.data + block.to(gl.int64) * scales.block_stride + rows, scale, (rows < end) & (block * HALF < width))
    tma.store_wait(0)
    sync_threads()
    view(buffer, codes.dtype, [64, HALF], SMEM_8BIT).store(codes)
    hopper.fence_async_shared()
    sync_threads()
    tma_store(out, ragged(row, end, block * HALF), view(buffer, codes.dtype, out.block_type.shape, out.layout))


@gluon.jit
def _multiply(
    ring, buffers, schedule, a_scales, b_scales, y, out, out_scales, bias, width, GROUP: gl.constexpr,
    B_SCALES: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    stage, phase, count = 0, 0, tile_count(schedule)
    next_job = locate(schedule, gl.program_id(0), count, True)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        job = next_job
        next_job = locate(schedule, tile + gl.num_programs(0), count, True)
        group, row, end, n, start, stop = job
        row += 64 * GROUP
        if row < end:
            columns, lines = half_columns(n, width, PAIRED), 2 * width if PAIRED else width
            left, right, stage, phase = _contract(
                ring, stage, phase, job, columns, lines, a_scales, b_scales, GROUP, B_SCALES
            )
            gate = add_bias(left, bias, group, n, width, 0, PAIRED, ACT).to(buffers.dtype)
            up = add_bias(right, bias, group, n, width, 1, PAIRED, ACT).to(buffers.dtype)
            if schedule.tiles is None:  # the groups' results lie one below the other
                row, end = row + group * end, end + group * end
            if y is not None:
                _store_halves(y, gate, up, buffers, row, end, columns)
            if PAIRED:
                _store_activation(out, out_scales, gate, up, buffers.index(0), row, end, n, width, ACT)
            elif ACT is not None:
                _store_activation(out, out_scales, gate, gate, buffers.index(0), row, end, 2 * n, width, ACT)
                _store_activation(out, out_scales, up, up, buffers.index(1), row, end, 2 * n + 1, width, ACT)
        else:
            stage, phase = pass_by(ring[3], ring[4], stage, phase, gl.cdiv(stop - start, _K))
    tma.store_wait(0)


@gluon.jit
def _run(
    a, b, b_scale_boxes, y, out, schedule, a_scales, b_scales, out_scales, bias, width, B_SCALES: gl.constexpr,
    DTYPE: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    PAIRED: gl.constexpr = ACT is not None and ACT.gated
    a_smem = gl.allocate_shared_memory(a.dtype, [_STAGES, ROWS, _K], SMEM_8BIT)
    b_smem = gl.allocate_shared_memory(b.dtype, [2 * _STAGES, HALF, _K], SMEM_8BIT)
    scale_smem = gl.allocate_shared_memory(gl.float32, [2 * _STAGES, HALF], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ring = a_smem, b_smem, scale_smem, barriers(_STAGES, 1), barriers(_STAGES, 2)
    upper = gl.allocate_shared_memory(DTYPE, [_BUFFERS, 64, 64], SMEM_16BIT)
    lower = gl.allocate_shared_memory(DTYPE, [_BUFFERS, 64, 64], SMEM_16BIT)
    gl.warp_specialize(
        [
            (_multiply, (ring, upper, schedule, a_scales, b_scales, y, out, out_scales, bias, width,
                         FIRST, B_SCALES, PAIRED, ACT)),
            (_multiply, (ring, lower, schedule, a_scales, b_scales, y, out, out_scales, bias, width,
                         SECOND, B_SCALES, PAIRED, ACT)),
            (_load, (a, b, b_scale_boxes, ring, schedule, width, PAIRED)),
        ],
        [4, 1],
        [240, 24],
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
    _run(a, b, b_scale_boxes, y, None, schedule, a_scales, b_scales, None, None, width, B_SCALES, y.dtype, None)


_OUT_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16}


def accepts(a: Any, b: Any, out_dtype: torch.dtype) -> bool:
    """Rows times weights, or two casts of grouped columns, in the formats of the three fp8 recipes."""
    if not all(isinstance(t, Quantized) and t.scale is not None and t.scale.dtype == torch.float32 for t in (a, b)):
        return False
    if out_dtype not in _OUT_DTYPES or a.format.span != b.format.span or a.format.lines > 1 or a.hadamard:
        return False
    if a.axis != -1:
        parts = [a.data.mT, b.data.mT, *([b.scale] if b.format.span else [])]
        return b.axis == 0 and b.shape[1] % 8 == 0 and all(map(pipeline.fits_tma, parts))
    tiled = b.format.lines == b.format.span or not b.format.span
    parts = [a.data, b.data]
    return b.ndim == 3 and b.axis == -1 and tiled and b.shape[1] % 8 == 0 and a.scale.stride(0) == 1 and all(map(pipeline.fits_tma, parts))


def _launch(kernel: Any, device: torch.device, most_tiles: int, *args: Any) -> None:
    launch(kernel, (min(gpu(device).sms, most_tiles),), device, *args, num_warps=4, maxnreg=168)


def _rows(
    x: Quantized, w: Quantized, plan: Plan, bias: Tensor | None, dtype: torch.dtype, y: Tensor | None,
    activation: Activation | None = None, out: Quantized | None = None,
) -> None:  # fmt: skip
    assert x.scale is not None and w.scale is not None
    blockwise, (G, N, K) = bool(x.format.span), w.shape
    schedule = pipeline.rows_schedule(plan, cdiv(N, 256), K)
    _launch(
        _fp8_rows_kernel, x.device, len(plan.tiles) * schedule.column_tiles,
        pipeline.describe(x.data, 128, 128), pipeline.describe(w.data, 128, 128),
        None if y is None else pipeline.describe_ragged(y, 64, 64),
        None if out is None else pipeline.describe_ragged(out.data, 64, 128),
        schedule, x.scale, x.scale.stride(1) if blockwise else 0, Scales(w.scale, *w.scale.stride()),
        *((x.scale, 0) if out is None or out.scale is None else (out.scale, out.scale.stride(1))),
        None if bias is None else bias.expand(G, N).contiguous(), N if out is None else out.shape[1],
        "tile" if blockwise else "end", _OUT_DTYPES[dtype], activation,
    )  # fmt: skip


def scaled_rows(x: Quantized, w: Quantized, plan: Plan, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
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
    schedule = pipeline.contraction_schedule(plan, cdiv(K, 256), N)
    scales = [Scales(t, 0, t.stride(1), t.stride(0)) if blockwise else Scales(t, *t.stride(), 0) for t in (dy.scale, x.scale)]
    _launch(
        _fp8_wgrad_kernel, x.device, schedule.length,
        pipeline.describe(dy.data.mT, 128, 128), pipeline.describe(x.data.mT, 128, 128),
        pipeline.describe(x.scale, 1, 128, swizzled=False) if blockwise else None,
        pipeline.describe_ragged(dw.view(-1, K), 64, 64), schedule, *scales, K,
        "column" if blockwise else "end",
    )  # fmt: skip
    return dw
