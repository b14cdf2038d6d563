"""How the scaled GEMMs read an operand: its pointers and strides, and its tiles, decoded or not.

In here an operand is a matrix [outer, k] per group, where k is the contracted axis.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.formats import Format, Quantized
from moe_gg.kernels.gemm.operands import fits_int32
from moe_gg.kernels.language import INTERPRETED, narrow
from moe_gg.runtime import tl, triton

STEP = 128  # fp32 scales that cover at least this much of k multiply sums, not elements


@dataclass(frozen=True)
class Coding:
    """Holds the compile-time constants that say how one operand is stored and scaled."""

    element: str = "plain"  # or a key of formats.ELEMENTS
    packing: int = 1  # elements in an item: a byte, or for fp8 that is read in pairs, two
    crosswise: bool = False  # stored, and packed, along the outer axis
    scale: str = "none"  # "fp32", "16-bit", "e8m0" or "e4m3"
    scale_outer: int = 0  # the extent of a scale's block; 0 stands for the whole axis
    scale_k: int = 0
    # A scale multiplies each "element", all those of a "tile", each "step"'s sum, or the "end" result.
    scaled_at: str = "never"
    factors: int = 0  # axes of the global scale: 0 if none, 1 if by group, 2 if also by output channel
    aligned: bool = True  # whether tiles start at multiples of their extent along the outer axis
    mask_outer: bool = True  # whether a tile can cross the end of that axis
    mask_k: bool = True
    in_words: bool = False  # whether to fetch packed elements 32 bits at a time


class Pointers(NamedTuple):
    """Holds an operand's pointers and strides. Triton takes no None in a tuple, so `data` fills the gaps."""

    data: Tensor
    group_stride: int
    outer_stride: int
    k_stride: int
    scale: Tensor
    scale_group_stride: int
    scale_outer_stride: int
    scale_k_stride: int
    factor: Tensor  # the global scale
    factor_stride: int
    factor_channel_stride: int


class Window(NamedTuple):
    """The part of an operand that a program multiplies."""

    group: int  # int64
    outer: int
    outer_end: int
    k: int
    k_end: int


_SCALES = {torch.float32: "fp32", torch.float8_e8m0fnu: "e8m0", torch.float8_e4m3fn: "e4m3"}


def coding(format: Format | None, crosswise: bool, factors: int) -> Coding:
    if format is None:
        return Coding(factors=factors)
    kind = _SCALES.get(format.scale_dtype, "16-bit")
    outer, k = format.block_rows, format.span
    if crosswise:
        outer, k = k, 0 if format.block == "tensor" else outer
    at = "element" if kind != "fp32" or format.packing > 1 or k % STEP else "step" if k else "end"
    return Coding(format.element, format.packing, crosswise, kind, outer, k, at, factors)


def pointers(t: Tensor | Quantized, *, columns: bool, has_fp8: bool) -> Pointers:
    """`t` is [k, outer] if `columns`, else [outer, k] or [G, outer, k]. Without `has_fp8`, fp8 is uint8."""
    if isinstance(t, Tensor):
        return Pointers(t, *_strides(t, columns), t, 0, 0, 0, t, 0, 0)
    data, scale, factor, scale_strides = t.data, t.scale, t.global_scale, (0, 0, 0)
    if scale is not None:
        if data.stride(t.axis) != 1:  # never from a cast. Triton cannot compile some such layouts.
            data = data.contiguous() if t.axis == -1 else data.mT.contiguous().mT
        per_group = columns and not t.format.span  # then the scales are [G, outer]
        scale_strides = (scale.stride(0), scale.stride(1), 0) if per_group else _strides(scale, columns)
        if not has_fp8:
            data = data.view(torch.uint8)
        if scale.dtype == torch.float8_e8m0fnu or (scale.dtype == torch.float8_e4m3fn and not has_fp8):
            scale = scale.view(torch.uint8)
    factors = data, 0, 0
    if factor is not None:
        factor = factor if fits_int32(factor) else factor.contiguous()
        by_group = factor.stride(0) if factor.shape[0] > 1 else 0
        factors = factor, by_group, factor.stride(1) if factor.ndim == 2 else 0
    scale = data if scale is None else scale
    return Pointers(data, *_strides(data, columns), scale, *scale_strides, *factors)


def in_words(q: Quantized) -> bool:
    """Whether q's rows are bytes that form aligned words, as Triton needs to load them at full width."""
    t = q.data if q.axis == -1 else q.data.mT
    *strides, last = t.stride()
    return t.itemsize == 1 and last == 1 and math.gcd(t.data_ptr(), t.shape[-1], *strides) % 4 == 0


def in_pairs(source: Pointers, crosswise: bool) -> Pointers:
    """Views fp8 that is `in_words` as items of two elements. Each decodes to a register, as fp4 bytes do."""
    data = source.data.mT.view(torch.uint16).mT if crosswise else source.data.view(torch.uint16)
    group, outer, k = _strides(data, False)
    return source._replace(data=data, group_stride=group, outer_stride=outer, k_stride=k)


def _strides(t: Tensor, columns: bool) -> tuple[int, int, int]:
    *group, outer, k = t.stride()[::-1] if columns else t.stride()
    return group[0] if group else 0, outer, k


@triton.jit
def _widen_fp8(raw, E5M2: tl.constexpr, DTYPE: tl.constexpr):
    """Widens fp8. It comes as bytes where Triton has no E4M3 or, in the interpreter, would lose NaN."""
    if raw.dtype != tl.uint8:
        return (raw.to(tl.float16) if E5M2 else raw).to(DTYPE)  # straight to bf16, E5M2 loses Inf and NaN
    elif E5M2:
        return (raw.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32).to(DTYPE)
    else:
        code = raw.to(tl.uint16)
        bits = tl.where(code & 0x7F == 0x7F, 0x7E00, ((code & 0x80) << 8) | ((code & 0x7F) << 7))
        return (bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0).to(DTYPE)


@triton.jit
def widen_scales(raw, C: tl.constexpr, DTYPE: tl.constexpr):
    if C.scale == "fp32" or C.scale == "16-bit":
        return raw.to(tl.float32)
    elif C.scale == "e4m3":
        return _widen_fp8(raw, False, DTYPE)
    else:
        bits = tl.maximum(raw.to(tl.uint32) << 7, 0x40)  # code 0 is 2^-127
        if DTYPE == tl.bfloat16:
            scales = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
        else:
            scales = (bits << 16).to(tl.float32, bitcast=True)
        return scales * 0.0 + scales  # code 255 is NaN, not Inf


# Two multiplications move a byte's magnitudes and signs to their places in a pair of bf16 values, which
# are then 2^-126 of the E2M1 ones, subnormals included. Ampere has only fma for bf16; adding -0 is exact.
_E2M1_PAIR = """{
    .reg .b32 pair, signs, bias, zero, scales, rest;
    mul.lo.u32 pair, $1, 0x00040040;
    mul.lo.u32 signs, $1, 0x01001000;
    and.b32 pair, pair, 0x01C001C0;
    lop3.b32 pair, signs, 0x80008000, pair, 0xEA;
    mov.b32 bias, 0x7E807E80;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 pair, pair, bias, zero;
"""
_TIMES_BF16 = tl.constexpr(_E2M1_PAIR + "mov.b32 scales, {$2, $2}; fma.rn.bf16x2 $0, pair, scales, zero; }")
# An fp32 scale is split into two bf16 ones, whose products are summed before they are rounded.
_TIMES_FP32 = tl.constexpr(
    _E2M1_PAIR
    + """
    .reg .f32 high, low;
    and.b32 high, $2, 0xFFFF0000;
    sub.f32 low, $2, high;
    prmt.b32 scales, high, high, 0x3232;
    cvt.rn.bf16x2.f32 rest, low, low;
    fma.rn.bf16x2 rest, pair, rest, zero;
    fma.rn.bf16x2 $0, pair, scales, rest;
}"""
)


@triton.jit
def _e2m1(code):
    return (((code & 7) << 22) | ((code & 8) << 28)).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _int4(code):
    """A code in the low bits of 2^23 spares a conversion."""
    return (code & 15 | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)


@triton.jit
def value_of(code, C: tl.constexpr):
    """Decodes the low four bits of a uint32 to fp32."""
    return _e2m1(code) if C.element == "e2m1" else _int4(code)


@triton.jit
def _scale_e2m1(raw, scales, DTYPE: tl.constexpr):
    """Decodes bytes of E2M1 [L, R], each times its scale, to [L, 2R]."""
    code = raw.to(tl.uint32)
    if DTYPE == tl.bfloat16:
        if scales.dtype == tl.bfloat16:
            bits = scales.to(tl.uint16, bitcast=True)
            pair = tl.inline_asm_elementwise(_TIMES_BF16, "=r,r,h", [code, bits], tl.uint32, True, 1)
        else:
            pair = tl.inline_asm_elementwise(_TIMES_FP32, "=r,r,f", [code, scales], tl.uint32, True, 1)
        values = tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    else:
        values = _e2m1(tl.join(code, code >> 4)) * scales[:, :, None]
    return values.reshape(raw.shape[0], 2 * raw.shape[1])


@triton.jit
def _scale_int4(raw, scales):
    """Does `_scale_e2m1` for int4, in fp32."""
    code = raw.to(tl.uint32)
    return tl.join(_int4(code) * scales, _int4(code >> 4) * scales).reshape(raw.shape[0], 2 * raw.shape[1])


_SCALED_E4M3_PAIR = tl.constexpr("""{
    .reg .b16 codes, low, high;
    .reg .b32 pair;
    .reg .f32 even, odd;
    cvt.u16.u32 codes, $1;
    cvt.rn.f16x2.e4m3x2 pair, codes;
    mov.b32 {low, high}, pair;
    cvt.f32.f16 even, low;
    cvt.f32.f16 odd, high;
    mul.f32 even, even, $2;
    mul.f32 odd, odd, $2;
    cvt.rn.bf16x2.f32 $0, odd, even;
}""")


@triton.jit
def _scale_e4m3_pairs(raw, scales):
    """Does `_scale_e2m1` for pairs of E4M3 under one fp32 scale. Each value is rounded to bf16."""
    code = raw.to(tl.uint32)
    if INTERPRETED:
        values = _widen_fp8(tl.join(code, code >> 8).to(tl.uint8), False, tl.float32) * scales[:, :, None]
        values = narrow(values, tl.bfloat16)
    else:
        pair = tl.inline_asm_elementwise(_SCALED_E4M3_PAIR, "=r,r,f", [code, scales], tl.uint32, True, 1)
        values = tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    return values.reshape(raw.shape[0], 2 * raw.shape[1])


@triton.jit
def _stored(op, w, k, C: tl.constexpr, OUTER: tl.constexpr, K: tl.constexpr, SCALES: tl.constexpr):
    """Loads the stored elements, or scales, that cover a tile [OUTER, K], or if crosswise [K, OUTER]."""
    if SCALES:
        base, strides = op.scale + w.group * op.scale_group_stride, (op.scale_outer_stride, op.scale_k_stride)
    else:
        base, strides = op.data + w.group * op.group_stride, (op.outer_stride, op.k_stride)
    SHARING: tl.constexpr = (C.scale_k if C.crosswise else C.scale_outer) if SCALES else 1
    PER: tl.constexpr = (C.scale_outer if C.crosswise else C.scale_k) if SCALES else C.packing
    ROWS: tl.constexpr = K if C.crosswise else OUTER
    COLUMNS: tl.constexpr = OUTER if C.crosswise else K
    if C.crosswise:
        box, strides = (w.k + k, w.k_end, w.outer, w.outer_end), (strides[1], strides[0])
    else:
        box = w.outer, w.outer_end, w.k + k, w.k_end

    rows, inside = box[0] + tl.arange(0, ROWS)[:, None], tl.full([1, 1], True, tl.int1)
    offsets = (rows // SHARING).to(tl.int64) * strides[0]
    if C.mask_k if C.crosswise else C.mask_outer:
        inside &= rows < box[1]
    WORDS: tl.constexpr = C.in_words and not SCALES
    PARTS: tl.constexpr = 32 // base.dtype.element_ty.primitive_bitwidth if WORDS else 1
    ITEM: tl.constexpr = PARTS * PER
    pointers = base + offsets
    if PER != 0:
        items = box[2] // ITEM + tl.arange(0, (COLUMNS + ITEM - 1) // ITEM)[None, :]
        if WORDS:
            pointers = pointers.to(tl.pointer_type(tl.uint32)) + items
        else:
            pointers += items.to(tl.int64) * strides[1]
        if C.mask_outer if C.crosswise else C.mask_k:
            inside &= items < (box[3] + ITEM - 1) // ITEM
    loaded = tl.load(pointers, inside, 0.0)
    return _split(loaded, PARTS) if WORDS else loaded


@triton.jit
def _split(words, PARTS: tl.constexpr):
    """Splits words [L, R] into bytes [L, 4R] or halves [L, 2R]. They stay in 32 bits, which saves a mask."""
    index = tl.arange(0, PARTS)[None, None, :]
    if INTERPRETED:
        parts = (words[:, :, None] >> 32 // PARTS * index) & (0xFF if PARTS == 4 else 0xFFFF)
    else:
        arguments = words[:, :, None], 0x4440 + index if PARTS == 4 else 0x4410 + 0x22 * index
        parts = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", arguments, tl.uint32, True, 1)
    return parts.reshape(words.shape[0], PARTS * words.shape[1])


@triton.jit
def stored_tile(op, w, k, C: tl.constexpr, OUTER: tl.constexpr, K: tl.constexpr):
    """Loads, undecoded, the elements of the tile that starts `k` positions into the window `w`."""
    return _stored(op, w, k, C, OUTER, K, False)


@triton.jit
def stored_scales(op, w, k, C: tl.constexpr, OUTER: tl.constexpr, K: tl.constexpr):
    """Loads the block scales of `stored_tile`'s tile undecoded, repeated for each row that shares them."""
    return _stored(op, w, k, C, OUTER, K, True)


@triton.jit
def channel_factors(op, group, first, end, ROWS: tl.constexpr):
    rows = first + tl.arange(0, ROWS)
    return tl.load(op.factor + group * op.factor_stride + rows * op.factor_channel_stride, rows < end, 0.0)


@triton.jit
def split_factors(op, group, first, end, ROWS: tl.constexpr):
    """Splits channels' global scales into the significand of the group's first, and what remains of each.

    Where a group has only one, what remains is a power of two, by which bf16 values are scaled exactly.
    """
    bits = tl.load(op.factor + group * op.factor_stride).to(tl.int32, bitcast=True)
    common = (bits & 0x7FFFFF | 0x3F800000).to(tl.float32, bitcast=True)
    return common, tl.div_rn(channel_factors(op, group, first, end, ROWS), common)


@triton.jit
def scaled_elements(raw, blocks, C: tl.constexpr, DTYPE: tl.constexpr):
    """Decodes stored elements, each times the widened scale of its block."""
    blocks = blocks[:, :, None]
    scales = blocks.broadcast_to(raw.shape[0], blocks.shape[1], raw.shape[1] // blocks.shape[1])
    scales = scales.reshape(raw.shape)
    if C.element == "e2m1":
        return _scale_e2m1(raw, scales, DTYPE)
    elif C.element == "int4":
        return _scale_int4(raw, scales).to(DTYPE)
    else:
        return (_widen_fp8(raw, C.element == "e5m2", scales.dtype) * scales).to(DTYPE)


@triton.jit
def decoded_tile(op, w, k, C: tl.constexpr, OUTER: tl.constexpr, K: tl.constexpr, DTYPE: tl.constexpr):
    """Loads a tile's values, [OUTER, K]. Scales that multiply sums are left out."""
    raw = stored_tile(op, w, k, C, OUTER, K)
    FACTORS: tl.constexpr = C.crosswise and C.factors == 2
    if FACTORS:
        factors = channel_factors(op, w.group, w.k + k, w.k_end, K)[:, None]
    if C.element == "plain":
        values = raw.to(DTYPE)
    elif C.scaled_at == "tile":
        values = _scale_e4m3_pairs(raw, sum_scales(op, w, k, C, OUTER)[:, None]).to(DTYPE)
    elif C.scaled_at != "element":
        values = _widen_fp8(raw, C.element == "e5m2", DTYPE)
    else:
        blocks = widen_scales(stored_scales(op, w, k, C, OUTER, K), C, DTYPE)
        if FACTORS and C.element == "e2m1":
            blocks = blocks.to(tl.float32) * factors
        values = scaled_elements(raw, blocks, C, DTYPE)
    if FACTORS and C.element != "e2m1":
        values = (values.to(tl.float32) * factors).to(DTYPE)
    return values.T if C.crosswise else values


@triton.jit
def sum_scales(op, w, k, C: tl.constexpr, OUTER: tl.constexpr):
    """Loads the fp32 scales of a tile's sums: [OUTER], or [1] where one block holds the whole tile."""
    scale = op.scale + w.group * op.scale_group_stride
    if C.scale_k != 0:
        scale += tl.cast((w.k + k) // C.scale_k, tl.int64) * op.scale_k_stride
    if C.scale_outer == 0:
        return tl.load(scale)[None]
    elif C.aligned and C.scale_outer >= OUTER:
        return tl.load(scale + (w.outer // C.scale_outer).to(tl.int64) * op.scale_outer_stride)[None]
    else:
        rows = w.outer + tl.arange(0, OUTER)
        scale += (rows // C.scale_outer).to(tl.int64) * op.scale_outer_stride
        return tl.load(scale, rows < w.outer_end, 0.0) if C.mask_outer else tl.load(scale)
