"""Scales, rounding and element codes inside kernels. Elementwise and reductions only, so Gluon can call it.

Each function has its counterpart in `fallback.py`, and gives the same bits.
"""

from moe_gg.kernels.cast import fallback
from moe_gg.kernels.language import INTERPRETED, narrow
from moe_gg.runtime import tl, triton

SMALLEST_SCALE = tl.constexpr(fallback.SMALLEST_SCALE)
SMALLEST_GLOBAL_SCALE = tl.constexpr(fallback.SMALLEST_GLOBAL_SCALE)


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x):
    if INTERPRETED and x.dtype == tl.bfloat16:  # the interpreter misreads subnormals
        return float_of(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return x.to(tl.float32)


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """Rounds fp32 values to those of `dtype`, and keeps them in fp32."""
    if dtype == tl.bfloat16 and not INTERPRETED:  # a lone bf16 conversion runs at a quarter of this rate
        code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        return tl.inline_asm_elementwise(code, "=r,f", [x], tl.float32, True, 1)
    else:
        return widen(narrow(x, dtype))


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax(x, axis: tl.constexpr):
    """The largest magnitude along `axis`, or NaN if there is one."""
    if INTERPRETED:  # the interpreter's general reduction is a Python loop, and its maximum skips NaN
        return float_of(tl.max(bits_of(x) & 0x7FFFFFFF, axis))
    else:
        return tl.reduce(tl.abs(x), axis, larger)


@triton.jit
def reciprocal(x):
    """Returns 1 / x, correctly rounded where both are normal. It lacks `div_rn`'s branch for the rest."""
    if INTERPRETED:
        return tl.div_rn(1.0, x)
    else:
        guess = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
        return tl.fma(guess, tl.fma(-x, guess, 1.0), guess)


@triton.jit
def divide(a, b, inverse):
    """a / b, correctly rounded where all are normal, given `inverse = 1 / b`."""
    if INTERPRETED:
        return tl.div_rn(a, b)
    else:
        guess = a * inverse
        return tl.fma(tl.fma(guess, -b, a), inverse, guess)


@triton.jit
def fp32_scales(peak, LARGEST: tl.constexpr, POW2: tl.constexpr):
    """Returns the multipliers that encode and decode a block whose largest magnitude is `peak`."""
    peak = larger(peak, LARGEST * SMALLEST_SCALE) * (1.75 / LARGEST)  # a power of two, to stay normal
    encode = divide(1.75, peak, reciprocal(peak))
    if POW2:
        encode = tl.where(encode != encode, encode, float_of(bits_of(encode) & 0x7F800000))
    return encode, reciprocal(encode)


@triton.jit
def mx_scales(peak, BIAS: tl.constexpr):
    """Returns the multipliers that encode and decode a block, and the scale's E8M0 code."""
    code = tl.maximum(bits_of(peak) - BIAS, 0) >> 23
    finite = bits_of(peak) < 0x7F800000
    decode = float_of(tl.where(finite, tl.maximum(code << 23, 1 << 22), 0x7FC00000))
    return float_of((254 - code) << 23), decode, tl.where(finite, code, 255).to(tl.uint8)


@triton.jit
def nvfp4_global(peak):
    return larger(tl.div_rn(peak, 448.0 * 6.0), SMALLEST_GLOBAL_SCALE)


@triton.jit
def nvfp4_scales(peak, outer):
    """Returns the multipliers that encode and decode under the global scale `outer`, and the E4M3 code."""
    inverse = reciprocal(outer)
    least = tl.maximum(inverse * SMALLEST_SCALE, 2.0**-9)
    decode = tl.maximum(divide(divide(peak, 6.0, 1 / 6), outer, inverse), least)
    decode = snap(decode, None, 448.0, 2.0**-6, 3)
    return divide(inverse, decode, reciprocal(decode)), decode, code_of(decode, 2.0**-6, 3, 8)


@triton.jit
def snap(x, noise, LARGEST: tl.constexpr, SMALLEST_NORMAL: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """Rounds to the nearest value of an element's grid, ties to even. Zero has no sign.

    `noise`, from `uniform_noise`, first moves x by less than half a step. LARGEST is None if x cannot clip.
    """
    if LARGEST is not None:
        x = tl.clamp(x, -LARGEST, LARGEST)
    binade = tl.maximum(float_of(bits_of(x) & 0x7F800000), SMALLEST_NORMAL)
    if noise is not None:
        UNIT: tl.constexpr = 2.0 ** (-16 - MANTISSA_BITS)
        x += tl.fma(noise, UNIT, UNIT / 2) * binade
    SHIFT: tl.constexpr = 1.5 * 2.0 ** (23 - MANTISSA_BITS)  # times `binade`, its last bit is one step
    return tl.fma(binade, -SHIFT, tl.fma(binade, SHIFT, x))


@triton.jit
def code_of(value, SMALLEST_NORMAL: tl.constexpr, MANTISSA_BITS: tl.constexpr, BITS: tl.constexpr):
    """Returns the unsigned code of a value on the grid, by scaling the grid's subnormals onto fp32's."""
    aligned = bits_of(value * (SMALLEST_SCALE / SMALLEST_NORMAL))
    return ((aligned >> (23 - MANTISSA_BITS)) & (2 ** (BITS - 1) - 1)).to(tl.uint8)


@triton.jit
def sign_of(x, BITS: tl.constexpr):
    return ((bits_of(x) >> (32 - BITS)) & 2 ** (BITS - 1)).to(tl.uint8)


@triton.jit
def fp8_blocks(x, axis: tl.constexpr, POW2: tl.constexpr = False):
    """Casts an fp32 tile, whose `axis` is one block, to the `fp8` format: (E4M3 values, decode scales).

    For epilogues. On sm_89 Triton converts through fp16, so there a rare value differs from the fallback's.
    """
    encode, decode = fp32_scales(amax(x, axis), 448.0, POW2)
    x *= tl.expand_dims(encode, axis)
    if INTERPRETED:  # the interpreter's conversion loses carries
        codes = code_of(snap(x, None, 448.0, 2.0**-6, 3), 2.0**-6, 3, 8) | sign_of(x, 8)
        return codes.to(tl.float8e4nv, bitcast=True), decode
    else:
        return x.to(tl.float8e4nv), decode


@triton.jit
def mix(h):
    h = h.to(tl.uint32)
    h = (h ^ (h >> 16)) * 0x21F0AAAD
    h = (h ^ (h >> 15)) * 0x735A2D97
    return h ^ (h >> 15)


@triton.jit
def hadamard(rows, columns, SIGNS: tl.constexpr):
    """Returns `formats.hadamard_matrix` in bf16, at these indices, divided by 8 for size 64 and else by 4.

    An entry's sign is the parity of `row & column`. With their bits set three apart, in opposite orders,
    one multiplication adds up the common bits at bit 15, which is the sign of a bf16.
    """
    left, right = tl.zeros_like(rows), tl.zeros_like(columns)
    for bit in tl.static_range(6):
        left |= (rows >> bit & 1) << 3 * bit
        right |= (columns >> bit & 1) << 15 - 3 * bit
    # Built transposed, so that a thread has one row's sign to hash.
    signs = left[None, :] * right[:, None] + (mix(rows + SIGNS) << 15).to(tl.int32)[None, :]
    size: tl.constexpr = 0x3E00 if rows.shape[0] == 64 else 0x3E80
    return (signs & 0x8000 | size).to(tl.int16).to(tl.bfloat16, bitcast=True).T


@triton.jit
def uniform_noise(seed, STREAM: tl.constexpr, row, position):
    """Hashes to whole numbers in [-2^15, 2^15), with one multiply-add each where Philox takes dozens."""
    key = mix(mix(seed >> 32) ^ seed.to(tl.uint32) ^ STREAM)
    slope = mix(row.to(tl.uint32) ^ key)
    hashed = slope[:, None] * (mix(position.to(tl.uint32) ^ mix(key)) >> 1)[None, :] + mix(slope)[:, None]
    return float_of((hashed >> 16) + 0x4B000000) - (2.0**23 + 2.0**15)
