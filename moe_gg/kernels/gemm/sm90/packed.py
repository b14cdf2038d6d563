"""`gemm` for bf16 rows and four-bit weights on Hopper. No decoded weight reaches memory.

The tiles, the warps' roles and the epilogues are those of `bf16.py`, but the operands change sides, since
`wgmma` reads only its left one from registers. Each warp group decodes half of a tile's channels there
(`packed_decode.py`), while the other has the tensor cores. They fall into that rhythm without taking turns.
A tile with few rows takes a narrower instruction.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moe_gg.formats import Quantized
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.epilogue.tiles import tile_work
from moe_gg.kernels.gemm.operands import Operand, group_factors
from moe_gg.kernels.gemm.scales import LONGEST_SPAN, scales_by_block
from moe_gg.kernels.gemm.sm90 import exchanged, multicast, pipeline, update
from moe_gg.kernels.gemm.sm90.bf16_epilogue import finish, finishing_warps, new_staging
from moe_gg.kernels.gemm.sm90.gather import copy_layout, gather, source_of
from moe_gg.kernels.gemm.sm90.multicast import Ring
from moe_gg.kernels.gemm.sm90.packed_decode import STEP, decoded
from moe_gg.kernels.gemm.sm90.pipeline import FIRST, HALF, ROWS, SECOND, SMEM_16BIT, STAGES
from moe_gg.kernels.gemm.sm90.schedule import first_tokens, gemm_schedule, mailbox, receive, run_scheduler
from moe_gg.kernels.language import product_at
from moe_gg.kernels.plan import Plan
from moe_gg.runtime.launch import launch
from moe_gg.runtime.target import Target

_K = gl.constexpr(128)  # of a stage
_STEPS = gl.constexpr(_K // STEP)
_CHUNK = gl.constexpr(32)  # rows are loaded this many at a time, and the narrowest MMA takes as many
_CHUNKS = gl.constexpr(ROWS // _CHUNK)


@gluon.jit
def _load(
    ring, scale_stages, mail, a, source, w, scales, u, u_b, width, MORE: gl.constexpr, APART: gl.constexpr
):
    """Runs the loader warps. Here `ring.a` holds the weights' codes, and `ring.b` the rows."""
    CROSSWISE: gl.constexpr = len(w.block_type.shape) == 3
    SPAN: gl.constexpr = HALF // scale_stages.shape[1]
    chunks = pipeline.view(ring.b, gl.bfloat16, [STAGES * _STEPS * _CHUNKS, _CHUNK, STEP], SMEM_16BIT)
    stage, phase, turn = 0, 1, 0
    job = receive(mail, turn)
    while job.group >= 0:
        columns = pipeline.half_columns(job.n, width, APART)
        count = gl.minimum(gl.cdiv(job.end - job.row, _CHUNK), _CHUNKS)
        tokens = ()  # type: tuple
        for i in gl.static_range(_CHUNKS if a is None else 0):
            listed = first_tokens(mail, turn).slice(i * _CHUNK, _CHUNK)
            tokens += (listed.load(copy_layout(0, gl.bfloat16, gl.num_warps())),)
        for k in range(job.start, job.stop, _K):
            landed = ring.full.index(stage)
            mbarrier.wait(ring.free.index(stage), phase)
            WEIGHTS: gl.constexpr = 2 * (w.block_type.nbytes + scales.block_type.nbytes)
            for i in gl.static_range(0 if a is None else 1, 1 if a is None else _CHUNKS + 1):
                mbarrier.expect(landed, WEIGHTS + i * _CHUNK * _K * 2, True if a is None else count == i)
            for i in gl.static_range(2):
                c, half = columns[i], 2 * stage + i
                codes_at = (job.group, k, c // 2) if CROSSWISE else (job.group, 0, c // 4, k // 2)
                scales_at = (job.group, c // SPAN, k) if CROSSWISE else (job.group, k // SPAN, c)
                pipeline.load_box(w, codes_at, landed, ring.a.index(half))
                pipeline.load_box(scales, scales_at, landed, scale_stages.index(half))
            for i in gl.static_range(_CHUNKS):
                if i < count:
                    for step in gl.static_range(_STEPS):
                        chunk = chunks.index((stage * _STEPS + step) * _CHUNKS + i)
                        if a is None:
                            gather(source, tokens[i], k + step * STEP, chunk)
                        else:
                            pipeline.load_box(a, (job.row + i * _CHUNK, k + step * STEP), landed, chunk)
            if a is None:
                async_copy.mbarrier_arrive(landed, increment_count=False)
            stage, phase = pipeline.advance(stage, phase)
        if MORE:
            stage, phase = update.load(
                ring, stage, phase, u, u_b, job, columns[0], columns[1], MORE, a is None
            )
        turn += 1
        job = receive(mail, turn)


@gluon.jit
def _contract(
    ring, scale_stages, stage, phase, job, factors, u, MORE: gl.constexpr, GROUP: gl.constexpr,
    ELEMENT: gl.constexpr, CROSSWISE: gl.constexpr, HEIGHT: gl.constexpr,
):  # fmt: skip
    """Sums a warp group's half of a tile of at most HEIGHT rows, with the LoRA's update."""
    acc = gl.zeros([HALF, HEIGHT], gl.float32, exchanged.sums_layout(HEIGHT))
    for _ in range(job.start, job.stop, _K):
        multicast.wait_full(ring, (), stage, phase)
        codes, scales = ring.a.index(2 * stage + GROUP), scale_stages.index(2 * stage + GROUP)
        for step in gl.static_range(_STEPS):
            weights = decoded(codes, scales, step, ELEMENT, CROSSWISE)
            acc = exchanged.multiply(acc, weights, ring.b.index(_STEPS * stage + step))
        multicast.release(ring, (), stage)
        stage, phase = pipeline.advance(stage, phase)
    acc *= product_at(factors, job.group)
    sums, stage, phase = exchanged.add_update((acc,), ring, (), stage, phase, u, MORE, GROUP)
    return exchanged.by_channel(sums[0]), stage, phase


@gluon.jit
def _stage(staging, phases, value, bias, job, width, GROUP: gl.constexpr, PAIRED: gl.constexpr, ACT):
    """Leaves a warp group's columns for the finishers, in parts of 64 rows with a bit of `phases` each."""
    staged, ready, drained = staging
    INTERLEAVED: gl.constexpr = PAIRED and ACT.interleaved
    if INTERLEAVED:
        value = pipeline.add_bias(value, bias, job.group, job.n, 2 * width, GROUP, False, ACT)
    else:
        value = pipeline.add_bias(value, bias, job.group, job.n, width, GROUP, PAIRED, ACT)
    parts = exchanged.in_parts(value.to(gl.bfloat16))
    HEIGHT: gl.constexpr = parts[0].shape[0]
    for part in gl.static_range(len(parts)):
        mbarrier.wait(drained.index(part), phases >> part & 1 ^ 1)
        if INTERLEAVED:
            sides = parts[part].reshape(HEIGHT, HALF // 2, 2).split()
            for i in gl.static_range(2):
                staged.index(2 * part + i).slice(0, HEIGHT).slice(64 * GROUP, 64, 1).store(sides[i])
        else:
            staged.index(2 * part + GROUP).slice(0, HEIGHT).store(parts[part])
        pipeline.sync_threads()
        mbarrier.arrive(ready.index(part))
        phases ^= 1 << part
    return phases


@gluon.jit
def _multiply(
    ring, scale_stages, staging, mail, factors, u, bias, width, MORE: gl.constexpr, GROUP: gl.constexpr,
    ELEMENT: gl.constexpr, CROSSWISE: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """Runs a multiplying warp group."""
    stage, phase, phases, turn = 0, 0, 0, 0
    job = receive(mail, turn)
    while job.group >= 0:
        level = (job.end - job.row > _CHUNK).to(gl.int32) + (job.end - job.row > 2 * _CHUNK).to(gl.int32)
        for i in gl.static_range(3):
            if level == i:
                value, stage, phase = _contract(
                    ring, scale_stages, stage, phase, job, factors, u, MORE, GROUP, ELEMENT, CROSSWISE,
                    _CHUNK << i,
                )  # fmt: skip
                phases = _stage(staging, phases, value, bias, job, width, GROUP, PAIRED, ACT)
        turn += 1
        job = receive(mail, turn)


@gluon.jit
def _packed_gemm_kernel(
    w, scales, a, source, schedule, factors, u, u_b, MORE: gl.constexpr, bias, io, EPILOGUE: gl.constexpr,
    ACT: gl.constexpr, PAIRED: gl.constexpr, WARPS: gl.constexpr, ELEMENT: gl.constexpr,
):  # fmt: skip
    CROSSWISE: gl.constexpr = len(w.block_type.shape) == 3
    APART: gl.constexpr = PAIRED and not ACT.interleaved
    rows = gl.allocate_shared_memory(gl.bfloat16, [STAGES * _STEPS, ROWS, STEP], SMEM_16BIT)
    codes = gl.allocate_shared_memory(gl.uint8, [2 * STAGES, HALF, _K // 2], gl.NVMMASharedLayout(64, 8, 2))
    BLOCKS: gl.constexpr = scales.block_type.shape[1]
    scale_stages = gl.allocate_shared_memory(
        gl.bfloat16, [2 * STAGES, BLOCKS, HALF], gl.NVMMASharedLayout(0, 16, 2)
    )
    full, free = pipeline.barriers(STAGES, 1 + (32 * WARPS if a is None else 0)), pipeline.barriers(STAGES, 2)
    ring, staging, mail = Ring(codes, rows, full, free), new_staging(gl.bfloat16, 2), mailbox(4, a is None)
    gl.warp_specialize(
        [
            (_multiply, (ring, scale_stages, staging, mail, factors, u, bias, io.width,
                         MORE, FIRST, ELEMENT, CROSSWISE, PAIRED, ACT)),
            (_multiply, (ring, scale_stages, staging, mail, factors, u, bias, io.width,
                         MORE, SECOND, ELEMENT, CROSSWISE, PAIRED, ACT)),
            (run_scheduler, (schedule, mail, None, gl.constexpr(finish),
                             (staging, io, EPILOGUE, PAIRED, ACT))),
            (_load, (ring, scale_stages, mail, a, source, w, scales, u, u_b, io.width, MORE, APART)),
        ],
        [4, WARPS, WARPS],
        [192, 120, 120] if WARPS == 2 else [192, 96, 32],  # with 184, ptxas waits after each MMA
    )  # fmt: skip


def gemm(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    """The weight's blocks may lie along either axis."""
    x, weight = a.data, w.values
    assert isinstance(weight, Quantized)
    _, N, K = weight.shape
    work, warps = tile_work(x, a.height, N, plan, epilogue, HALF.value), finishing_warps(epilogue, K)
    schedule, tiles = gemm_schedule(plan, N, K, a.tokens)
    stored = weight if weight.axis == -1 else weight.mT
    by_block, common = scales_by_block(stored, plan, target)
    factors = common, *(group_factors(a) or ())
    if weight.axis == -1:
        codes = pipeline.describe(stored.data.unflatten(1, (-1, 4)).transpose(1, 2), 4, 32, 64)
    else:
        codes = pipeline.describe(stored.data, 128, 64)
    blocks = 128 // min(weight.format.span, LONGEST_SPAN)
    scales = pipeline.describe(by_block, blocks, 128, swizzled=False)
    rows = pipeline.describe(x, _CHUNK.value, 64) if a.tokens is None else None, source_of(x, a.tokens)
    finishing = work.io.bias, work.io._replace(bias=None), work.function, work.activation, work.paired, warps
    operands = codes, scales, *rows, schedule, factors, *update.describe(epilogue.update)
    grid, registers = (min(target.sms, tiles.most),), 168 if warps == 2 else 128
    launch(
        _packed_gemm_kernel, grid, x.device, *operands, *finishing, weight.format.element, maxnreg=registers
    )
    return work.outputs
