"""Results that leave by TMA: a warp group puts them into its outbox in pieces, and one warp sends them on.

Issuing a tile's stores takes about as long as a step of its main loop, so the groups hand that over.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moe_gg.kernels.gemm.sm90 import pipeline
from moe_gg.kernels.gemm.sm90.pipeline import HALF, SMEM_16BIT
from moe_gg.runtime import Descriptor

_BUFFERS = gl.constexpr(4)  # of 8 KiB
DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}


@dataclass(frozen=True)
class Gradient:
    """How the tiles of a weight's gradient reach memory."""

    dtype: gl.dtype
    transposed: bool
    adds: bool  # to what is there. Each element gets one sum, so the bits repeat.
    stacked: bool = False  # whether a warp group's two quarters lie one above the other, or side by side


def describe_gradient(dw: Tensor, transposed: bool) -> Descriptor:
    columns = 128 // dw.itemsize
    return pipeline.describe(dw, *((columns, 64) if transposed else (64, columns)))


@gluon.jit
def new_outbox(DTYPE: gl.constexpr):
    buffers = gl.allocate_shared_memory(DTYPE, [_BUFFERS, 64, 64], SMEM_16BIT)
    return buffers, pipeline.barriers(_BUFFERS, 1), pipeline.barriers(_BUFFERS, 1)


@gluon.jit
def hand_over(outbox, count, piece):
    """Leave 8 KiB for the sending warp. `count` numbers the pieces."""
    buffers, ready, drained = outbox
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, piece.dtype.primitive_bitwidth, 2)
    mbarrier.wait(drained.index(count % _BUFFERS), count // _BUFFERS & 1 ^ 1)
    pipeline.view(buffers.index(count % _BUFFERS), piece.dtype, piece.shape, LAYOUT).store(piece)
    hopper.fence_async_shared()
    pipeline.sync_threads()
    mbarrier.arrive(ready.index(count % _BUFFERS))
    return count + 1


@gluon.jit
def send(outbox, count, target, at, ADDS: gl.constexpr = False):
    buffers, ready, drained = outbox
    mbarrier.wait(ready.index(count % _BUFFERS), count // _BUFFERS & 1)
    buffer = buffers.index(count % _BUFFERS)
    piece = pipeline.view(buffer, target.dtype, target.block_type.shape, target.layout)
    if ADDS:
        pipeline.tma_add(target, at, piece)
    else:
        pipeline.tma_store(target, at, piece)
    tma.store_wait(0)
    mbarrier.arrive(drained.index(count % _BUFFERS))
    return count + 1


@gluon.jit
def hand_over_gradient(outbox, count, quarters, HOW: gl.constexpr):
    for i in gl.static_range(2):
        pieces = pipeline.halves(quarters[i].to(HOW.dtype))
        if HOW.dtype == gl.float32:
            pieces = pipeline.halves(pieces[0]) + pipeline.halves(pieces[1])
        for j in gl.static_range(len(pieces)):
            count = hand_over(outbox, count, pieces[j].permute(1, 0) if HOW.transposed else pieces[j])
    return count


@gluon.jit
def send_gradient(job, count, outbox, dw, GROUP: gl.constexpr, HOW: gl.constexpr):
    WIDTH: gl.constexpr = 1024 // dw.dtype.primitive_bitwidth
    if job.row + (0 if HOW.stacked else 64 * GROUP) < job.end:
        for i in range(2 * HALF // WIDTH):
            quarter, within = i * WIDTH // HALF, i * WIDTH % HALF
            row = job.row + 64 * (quarter if HOW.stacked else GROUP)
            column = (2 * job.n + (GROUP if HOW.stacked else quarter)) * HALF + within
            at = (job.group, column, row) if HOW.transposed else (job.group, row, column)
            count = send(outbox, count, dw, at, HOW.adds)
    return count
