"""Decodes four-bit weights from shared memory into the registers from which `wgmma` reads its left operand.

A warp group takes 128 output channels, in the order of `exchanged.py`. Values travel in pairs of bf16, as
uint32. Decoding sets the pace for tiles with few rows, and draws power in the others, so it is hand-written.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_gg.kernels.gemm.sm90.pipeline import HALF, view

STEP = gl.constexpr(64)  # elements of the contraction that are decoded at a time
_PAIRS = gl.constexpr(gl.BlockedLayout([4, 1], [8, 4], [4, 1], [1, 0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))

# E2M1's signs move six bits from their magnitudes, and then both to their places in bf16. There they are
# 2^-126 of their values, subnormals included, which the scales make up for.
_E2M1 = gl.constexpr("""{ .reg .b32 apart;
    shl.b32 apart, $2, 6; lop3.b32 apart, apart, $2, 0x22002200, 0xE4;
    shl.b32 $0, apart, 6; and.b32 $0, $0, 0x81C081C0;
    shl.b32 $1, apart, 2; and.b32 $1, $1, 0x81C081C0; }""")
# An int4 code in the low bits of 128 spares a conversion.
_INT4 = gl.constexpr("""{ .reg .b32 high, bias; mov.b32 bias, 0x43084308; shr.b32 high, $2, 4;
    lop3.b32 $0, $2, 0x000F000F, 0x43004300, 0xEA; sub.rn.bf16x2 $0, $0, bias;
    lop3.b32 $1, high, 0x000F000F, 0x43004300, 0xEA; sub.rn.bf16x2 $1, $1, bias; }""")


@gluon.jit
def _values(words, ELEMENT: gl.constexpr):
    """Decodes bytes 0 and 2 of each word: to the pair of their low codes, and the pair of their high ones."""
    CODE: gl.constexpr = _E2M1 if ELEMENT == "e2m1" else _INT4
    return gl.inline_asm_elementwise(CODE, "=r,=r,r", (words,), (gl.uint32, gl.uint32), True, 1)


@gluon.jit
def _bytes(first, second, which):
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (first, second, which), gl.uint32, True, 1
    )


@gluon.jit
def _pair(low, high):
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", (low, high), gl.uint32, True, 1)


@gluon.jit
def _along(codes, scales, step: gl.constexpr, ELEMENT: gl.constexpr):
    """Reads a weight that is packed along the contraction. Its channel 4i + j lies in row 32j + i.

    Four threads read the same words, and each takes one byte of every word.
    """
    BYTES: gl.constexpr = gl.BlockedLayout([1, STEP // 8, 1], [8, 1, 4], [4, 1, 1], [2, 1, 0])
    words = view(codes, gl.uint32, [HALF, 16], gl.NVMMASharedLayout(64, 32, 2))
    words = words.slice(step * STEP // 8, STEP // 8, 1).load(gl.SliceLayout(2, BYTES))
    even, odd = words.reshape(HALF, STEP // 16, 2).split()
    HALVES: gl.constexpr = gl.BlockedLayout([1, STEP // 16, 1], [8, 1, 4], [4, 1, 1], [2, 1, 0])
    even = gl.convert_layout(even, gl.SliceLayout(2, HALVES), True)[:, :, None]
    odd = gl.convert_layout(odd, gl.SliceLayout(2, HALVES), True)[:, :, None]
    byte = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(0, HALVES)))[None, :][None, :, :]
    low, high = _values(_bytes(even, odd, 0x400 + 0x101 * byte), ELEMENT)
    pairs = gl.join(_bytes(low, high, 0x5410), _bytes(low, high, 0x7632)).permute(0, 1, 3, 2)
    pairs = pairs.reshape(4, HALF // 4, STEP // 2).permute(1, 0, 2)

    BLOCKS: gl.constexpr = scales.shape[0] * STEP // HALF
    SHARERS: gl.constexpr = gl.BlockedLayout([4, 1, 1], [8, 1, 4], [4, 1, 1], [2, 1, 0])
    blocks = view(scales, gl.uint16, scales.shape, _PLAIN).slice(step * BLOCKS, BLOCKS).permute((1, 0))
    factors = blocks.load(gl.SliceLayout(2, SHARERS))[:, :, None]
    return pairs, _pair(factors, factors).broadcast_to(HALF, BLOCKS, STEP // 2 // BLOCKS)


@gluon.jit
def _across(codes, scales, step: gl.constexpr, ELEMENT: gl.constexpr):
    """Reads a weight that is packed along its channels: 16 bits hold a thread's four channels."""
    quads = view(codes, gl.uint16, [HALF, 32], gl.NVMMASharedLayout(64, 16, 2)).slice(step * STEP, STEP)
    quads = quads.permute((1, 0)).load(gl.BlockedLayout([1, 2], [8, 4], [4, 1], [1, 0]))
    even, odd = quads.reshape(HALF // 4, STEP // 2, 2).split()
    words = _pair(even, odd)
    low, high = _values(gl.join(words, words >> 8), ELEMENT)

    SPAN: gl.constexpr = HALF // scales.shape[0]
    SHARERS: gl.constexpr = gl.BlockedLayout([1, 4, 1], [32 // SPAN, SPAN // 4, 4], [4, 1, 1], [2, 1, 0])
    blocks = view(scales, gl.uint32, [HALF // SPAN, HALF // 2], _PLAIN).slice(step * STEP // 2, STEP // 2, 1)
    factors = blocks.load(gl.SliceLayout(1, SHARERS))[:, None, :]
    return gl.join(low, high).permute(0, 2, 3, 1), factors.broadcast_to(HALF // SPAN, SPAN, STEP // 2)


@gluon.jit
def decoded(codes, scales, step: gl.constexpr, ELEMENT: gl.constexpr, CROSSWISE: gl.constexpr):
    """Returns one step of a warp group's 128 by 128 weights, as bf16 [channels, k]."""
    READ: gl.constexpr = _across if CROSSWISE else _along
    pairs, factors = READ(codes, scales, step, ELEMENT)
    pairs = gl.convert_layout(pairs.reshape(HALF, STEP // 2), _PAIRS, True)
    factors = gl.convert_layout(factors.reshape(HALF, STEP // 2), _PAIRS, True)
    pairs = gl.inline_asm_elementwise(
        "mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", (pairs, factors), gl.uint32, True, 1
    )
    values = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).to(gl.bfloat16, bitcast=True)
    return values.reshape(HALF, STEP)
