"""Pairs of blocks that load their common operand once, half each, by TMA multicast.

That spares a third of the traffic from L2, and the power that it draws. Gluon has its own multicast from
Triton 3.7, for blocks on one schedule, whereas these decide tile by tile whether they share. So the
instructions are inline PTX, which needs addresses that Gluon does not give. Hence three conventions:

- the common operand's descriptor is the kernel's first argument;
- its stages are the largest buffer in shared memory, which Triton puts at the start;
- the kernel makes `ring_barriers` before any others, and `launch_persistent` passes their offset as `pair`.

Where blocks work alone `pair` is None, a `link` is empty, and these functions use plain Gluon.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_gg.kernels.gemm.sm90 import pipeline
from moe_gg.kernels.gemm.sm90.pipeline import STAGES, advance, barriers, load_box, threads
from moe_gg.runtime import TritonKernel, triton_private
from moe_gg.runtime.launch import cdiv, compile_kernel, launch
from moe_gg.runtime.target import Target

_FULL, _FREE, _LETTERS = gl.constexpr(0), gl.constexpr(32), gl.constexpr(64)  # bytes from `pair`


class TileCount(NamedTuple):
    most: int
    in_pairs: bool  # whether neighbouring blocks can share an operand


class Ring(NamedTuple):
    """The stages of the two operands, those of `b` in halves, and their barriers."""

    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def ring_barriers(pair, ARRIVALS: gl.constexpr):
    """Makes the barriers `full`, `free` and `post`'s, which must be kept alive. They lie side by side."""
    gl.static_assert(STAGES <= 4)
    full, free = barriers(4, ARRIVALS), barriers(4, 2 if pair is None else 16)
    spare = gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(2):  # the other places hold data, which a barrier made there can overwrite later
        mbarrier.init(spare.index(i), count=1)
    return full, free, spare


@gluon.constexpr_function
def _scoped(code):
    return f"{{ .reg .pred one, p; elect.sync _|one, 0xffffffff; mov.u32 $0, 0; {code} }}"


@gluon.constexpr_function
def _constraints(count):
    return "=r" + ",r" * count


@gluon.jit
def _ptx(CODE: gl.constexpr, values):
    """Run CODE, which has a spare predicate `p`, and `one`, true in one lane of each warp.

    It must not read %tid: ptxas would take the whole kernel for divergent, and give up its uniform registers.
    """
    return gl.inline_asm_elementwise(_scoped(CODE), _constraints(len(values)), values, gl.int32, False, 1)


@gluon.jit
def meet(pair):
    """Every warp of both blocks calls this first, so that no barrier is used before it is made.

    It gives the warp's link: the addresses of shared memory, of the barriers, and of the other block's.
    """
    if pair is None:
        return ()
    else:
        base = _ptx(
            "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned; mov.u32 $0, global_smem;", (pair,)
        )
        there = _ptx("mapa.shared::cluster.u32 $0, $1, $2;", (base + pair, gl.program_id(0) & 1 ^ 1))
        return base, base + pair, there


@gluon.jit
def wait_full(ring, link, stage, phase):
    """Waits for a stage. In a pair, neither this nor `release` synchronises the group's four warps."""
    if len(link) == 0:
        mbarrier.wait(ring.full.index(stage), phase)
    else:
        code: gl.constexpr = "again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again;"
        _ptx(code, (link[1] + _FULL + 8 * stage, phase))


@gluon.jit
def release(ring, link, stage):
    """Releases a stage, which is free once both warp groups have; in a pair, all sixteen warps."""
    if len(link) == 0:
        pipeline.sync_threads()
        mbarrier.arrive(ring.free.index(stage))
    else:
        _ptx(
            "@one mbarrier.arrive.shared::cluster.b64 _, [$2]; @one mbarrier.arrive.shared::cta.b64 _, [$1];",
            (link[1] + _FREE + 8 * stage, link[2] + _FREE + 8 * stage),
        )


@gluon.jit
def pass_by(ring, link, stage, phase, steps, GROUP: gl.constexpr, TURNS: gl.constexpr):
    """Lets a warp group with no rows in this tile release each stage, and pass its TURNS turns at each."""
    for _ in range(steps):
        wait_full(ring, link, stage, phase)
        release(ring, link, stage)
        for _turn in gl.static_range(TURNS):
            pipeline.take_turn(GROUP)
            pipeline.pass_turn(GROUP)
        stage, phase = advance(stage, phase)
    return stage, phase


@gluon.jit
def outlast(ring, link, stage, phase):
    """Holds the loader at its end: a block must not exit while the other still arrives at its barriers."""
    for _ in gl.static_range(STAGES if len(link) else 0):
        mbarrier.wait(ring.free.index(stage), phase)
        stage, phase = advance(stage, phase)


@gluon.jit
def post(link, turn, value):
    """Sends the other block a 32-bit value. Two barriers take turns, each with its value 16 bytes on."""
    code: gl.constexpr = """setp.lt.and.u32 one, $4, 32, one;
        @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], 4;
        @one st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [$2 + 16], $3, [$2];"""
    at = _LETTERS + turn % 2 * 8
    _ptx(code, (link[1] + at, link[2] + at, value, threads()))


@gluon.jit
def collect(link, turn):
    """Returns what the other block posts in this turn. Both must post, and collect before posting again."""
    code: gl.constexpr = """again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again;
        ld.volatile.shared.u32 $0, [$1 + 16];"""
    return _ptx(code, (link[1] + _LETTERS + turn % 2 * 8, turn // 2 % 2))


@gluon.constexpr_function
def _multicast(kernel, rank):
    box = ", ".join(f"${3 + rank - i}" for i in range(rank))  # PTX names the last axis first
    kind = "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    return f""".reg .b64 map; mov.b64 map, {kernel}_param_0; cvta.param.u64 map, map;
        .reg .b16 both; mov.u16 both, 3; setp.lt.and.u32 one, $3, 32, one;
        @one cp.async.bulk.tensor.{rank}d.{kind}
        [$2], [map, {{{box}}}], [$1], both;"""


@gluon.jit
def load_halves(ring, link, shared, stage, b, first, second, KERNEL: gl.constexpr):
    """Fill a stage of `b` from the boxes at `first` and `second`, which if `shared` serve both blocks."""
    if len(link) > 0 and shared != 0:
        RANK: gl.constexpr = len(first)
        BYTES: gl.constexpr = b.block_type.nbytes
        STEP: gl.constexpr = 1024 // b.dtype.primitive_bitwidth  # TMA moves rows of 128 bytes
        PIECES: gl.constexpr = b.block_type.shape[RANK - 1] // STEP
        half = gl.program_id(0) % 2
        for piece in gl.static_range(PIECES):
            target = link[0] + (2 * stage + half) * BYTES + piece * (BYTES // PIECES)
            values = link[1] + _FULL + 8 * stage, target, threads()  # type: tuple
            for i in gl.static_range(RANK):
                values += (gl.where(half == 0, first[i], second[i]) + (piece * STEP if i == RANK - 1 else 0),)
            _ptx(_multicast(KERNEL, RANK), values)
    else:
        load_box(b, first, ring.full.index(stage), ring.b.index(2 * stage))
        load_box(b, second, ring.full.index(stage), ring.b.index(2 * stage + 1))


def launch_persistent(
    kernel: TritonKernel, tiles: TileCount, target: Target, arguments: tuple[Any, ...], **options: int
) -> None:
    """Runs a persistent kernel over the tiles, adding its last argument, `pair`."""
    device, blocks, pair = arguments[0].base.device, min(target.sms, tiles.most), None
    if tiles.in_pairs:
        pair = triton_private.pair_up(compile_kernel(kernel, device, *arguments, 0, **options))
        blocks = cdiv(blocks, 2)  # Triton's grid counts clusters
    launch(kernel, (blocks,), device, *arguments, pair, **options)
