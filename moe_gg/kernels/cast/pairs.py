"""Casts to E4M3 in fewer instructions, for Hopper's kernels: two bf16 values travel in one uint32."""

from moe_gg.kernels.cast.rounding import float_of
from moe_gg.runtime import tl, triton

# Rounds four fp32 values to fp8, saturating. Triton's `to` repacks byte by byte.
CONVERSION = (
    "{ .reg .b16 low, high; cvt.rn.satfinite.TYPEx2.f32 low, $2, $1; "
    "cvt.rn.satfinite.TYPEx2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
)
_TO_E4M3 = tl.constexpr(CONVERSION.replace("TYPE", "e4m3"))


@triton.jit
def widen_pairs(pairs):
    """Returns the low and the high value of each pair, in fp32."""
    return float_of(pairs << 16), float_of(pairs >> 16 << 16)


@triton.jit
def larger_pairs(a, b):
    """Keeps the larger magnitude of each half, or NaN. Its sign means nothing."""
    code: tl.constexpr = "max.NaN.xorsign.abs.bf16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(code, "=r,r,r", (a, b), tl.uint32, True, 1)


@triton.jit
def magnitudes(pairs):
    return widen_pairs(pairs & 0x7FFF7FFF)


@triton.jit
def to_e4m3(x):
    """Rounds fp32 values, of which each thread holds a multiple of four."""
    codes = tl.inline_asm_elementwise(_TO_E4M3, "=r,f,f,f,f", (x,), tl.uint8, True, 4)
    return codes.to(tl.float8e4nv, bitcast=True)
