"""MMAs with the operands exchanged: weights from registers on the left, and a tile's rows on the right.

Each thread holds neighbouring output channels, two or four. That is the order in which `ldmatrix` delivers a
transposed weight, so no weight is rearranged in memory. The instruction numbers its rows otherwise, and
going between the two orders moves no data.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from moe_gg.kernels.gemm.sm90 import multicast, pipeline, update
from moe_gg.kernels.gemm.sm90.pipeline import HALF, ROWS


@gluon.constexpr_function
def sums_layout(height, bits=16):
    """Returns the layout of the sums [channels, height] of operands of so many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, height, 256 // bits])


@gluon.constexpr_function
def weights_layout(channels, bits=16):
    """Returns the layout in which `multiply` takes weights [channels, k]."""
    return gl.BlockedLayout([channels // 32, 32 // bits], [8, 4], [4, 1], [1, 0])


@gluon.jit
def multiply(acc, weights, rows, ADDS: gl.constexpr = True):
    """Computes `weights @ rows.T`. It waits, since the MMA reads the weights' registers."""
    BITS: gl.constexpr = weights.dtype.primitive_bitwidth
    SUMS: gl.constexpr = sums_layout(acc.shape[1], BITS)
    left = weights.reshape(4, 8, acc.shape[0] // 64, 2, weights.shape[1]).permute(2, 0, 3, 1, 4)
    left = gl.convert_layout(left.reshape(weights.shape), gl.DotOperandLayout(0, SUMS, 32 // BITS), True)
    right, sums = rows.slice(0, acc.shape[1]).permute((1, 0)), gl.convert_layout(acc, SUMS, True)
    running = hopper.warpgroup_mma(left, right, sums, use_acc=ADDS, is_async=True)
    return gl.convert_layout(hopper.warpgroup_mma_wait(0, (running,)), acc.type.layout, True)


@gluon.jit
def add_update(sums, ring, link, stage, phase, u, STEPS: gl.constexpr, GROUP: gl.constexpr):
    """Does `update.add` for a warp group's half of the channels, which `sums` holds in one or two parts."""
    CHANNELS: gl.constexpr = HALF // len(sums)
    for _ in gl.static_range(STEPS):
        multicast.wait_full(ring, link, stage, phase)
        added = ()  # type: tuple
        for i in gl.static_range(len(sums)):
            b = update.part_of(ring.b, stage, u, CHANNELS, 2 * HALF, GROUP * len(sums) + i)
            rows = update.part_of(ring.a, stage, u, ROWS, ROWS, 0)
            added += (multiply(sums[i], b.load(weights_layout(CHANNELS)), rows),)
        multicast.release(ring, link, stage)
        sums = added
        stage, phase = pipeline.advance(stage, phase)
    return sums, stage, phase


@gluon.jit
def by_channel(sums):
    """Turns sums into [rows, channels]."""
    CHANNELS: gl.constexpr = sums.shape[0]
    values = sums.reshape(CHANNELS // 64, 4, 2, 8, sums.shape[1]).permute(4, 1, 3, 0, 2)
    LAYOUT: gl.constexpr = gl.BlockedLayout([2, CHANNELS // 32], [4, 8], [1, 4], [0, 1])
    return gl.convert_layout(values.reshape(sums.shape[1], CHANNELS), LAYOUT, True)


@gluon.jit
def in_parts(value):
    """Cuts [rows, channels] into a tuple of parts of at most 64 rows."""
    return value.reshape(2, 64, value.shape[1]).permute(1, 2, 0).split() if value.shape[0] > 64 else (value,)
