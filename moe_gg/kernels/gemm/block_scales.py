"""Packs block scales as sm_100's tensor cores read them, so that they need not pass through registers.

The scales of 128 rows and 4 blocks form a chunk of 512 bytes, [32, 4, 4], with row `32 * j + i` at `[i, j]`.
A *band* holds the chunks of 128 rows, in the order in which a GEMM's tile takes those rows.
"""

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels.gemm.decode import Coding, Pointers
from moe_gg.kernels.gemm.portable import described, weight_channels
from moe_gg.kernels.plan import TILE_ROWS
from moe_gg.runtime import Descriptor, tl, triton
from moe_gg.runtime.launch import cdiv, launch

_BAND, _CHUNKS = tl.constexpr(TILE_ROWS), 8  # a program packs that many chunks of one band


@triton.jit(do_not_specialize=["blocks", "chunks"])
def _pack_scales(
    scale_ptr, strides, out_ptr, blocks, chunks, tiles_ptr, tokens_ptr, width, bands, ACT: tl.constexpr,
    PAIRED: tl.constexpr, BLOCK_N: tl.constexpr, SHARING: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Packs the rows of the plan's tiles or, without `tiles_ptr`, `bands` bands of each group's channels."""
    band, i = tl.program_id(0), tl.arange(0, _BAND)[:, None]
    if tiles_ptr is not None:
        rows = tl.load(tiles_ptr + 4 * band + 1) + i
        real = rows < tl.load(tiles_ptr + 4 * band + 2)
        if tokens_ptr is not None:
            rows = tl.load(tokens_ptr + rows, real, 0)
    else:
        scale_ptr += (band // bands).to(tl.int64) * strides[0]
        i += band % bands * _BAND
        rows, real = weight_channels(i // BLOCK_N, i % BLOCK_N, width, ACT, PAIRED, BLOCK_N)
    block = 4 * CHUNKS * tl.program_id(1) + tl.arange(0, 4 * CHUNKS)[None, :]
    scale_ptrs = scale_ptr + (rows // SHARING).to(tl.int64) * strides[1] + block.to(tl.int64) * strides[2]
    scales = tl.load(scale_ptrs, real & (block < blocks), 0).reshape(4, 32, CHUNKS, 4).permute(2, 1, 0, 3)
    chunk = CHUNKS * tl.program_id(1) + tl.arange(0, CHUNKS)[:, None]
    out_ptrs = out_ptr + (band.to(tl.int64) * chunks + chunk) * 512 + tl.arange(0, 512)[None, :]
    tl.store(out_ptrs, scales.reshape(CHUNKS, 512), chunk < chunks)


def pack(
    op: Pointers, C: Coding, shape: tuple[int, int, int], tile: tuple[int, int],
    rows: tuple[Tensor, Tensor | None] | None = None, pairs: Activation | None = None,
) -> Descriptor:  # fmt: skip
    """Packs the scales of an operand [G, N, K], and describes those of one `tile`, [n, k].

    Grouped `rows` are given as the plan's tiles and their tokens, and N then counts whole tiles. With
    `pairs`, a tile holds gate and up channels.
    """
    (G, N, K), (n, k), paired = shape, tile, pairs is not None
    bands, blocks = cdiv(N, n) * n // TILE_ROWS, cdiv(K, C.scale_k)
    chunks = max(cdiv(blocks, 4), 1)
    out = op.scale.new_empty(G * bands, chunks, 2, 256)  # no side of a box may pass 256
    strides = op.scale_group_stride, op.scale_outer_stride, op.scale_k_stride
    order = (*rows, None, None) if rows else (None, None, N // (1 + paired), bands)
    arguments = op.scale.view(torch.uint8), strides, out.view(torch.uint8), blocks, chunks, *order
    constants = pairs, paired, n, C.scale_outer, _CHUNKS
    launch(_pack_scales, (G * bands, cdiv(chunks, _CHUNKS)), out.device, *arguments, *constants)
    return described(out, n // TILE_ROWS, k // (4 * C.scale_k), 2, 256)


@triton.jit
def packed_scales(packed, band, k, C: tl.constexpr, OUTER: tl.constexpr, K: tl.constexpr):
    """Loads the scales of a tile [OUTER, K]. Triton sees the chunks' order, and moves no byte."""
    chunks = packed.load([band, k // (4 * C.scale_k), 0, 0])
    chunks = chunks.reshape(OUTER // _BAND, K // (4 * C.scale_k), 32, 4, 4)
    return chunks.permute(0, 3, 2, 1, 4).reshape(OUTER, K // C.scale_k)
