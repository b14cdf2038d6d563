"""Four-bit weights, rewritten as E4M3 in square blocks for the fp8 GEMMs, with no wider copy between.

A square's scale follows from the largest of the stored scales in it, so no pass looks for its largest value.
Over MXFP4 it is a power of two, and the values do not change: E4M3 holds them down to 2^-14 of that scale.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from moe_gg.formats import FORMATS, Format, Quantized, convert_scale, round_up
from moe_gg.kernels.cast import fallback, rounding
from moe_gg.kernels.gemm import decode
from moe_gg.kernels.layout import copy
from moe_gg.kernels.plan import Plan
from moe_gg.recipe import Cast
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch
from moe_gg.runtime.target import Target

_SQUARES = FORMATS["fp8_128x128"]
_SIDE = tl.constexpr(128)
_LARGEST = {"e2m1": 6.0, "int4": 8.0}


def can_recast(w: Quantized, cast: Cast) -> bool:
    plain = w.scale is not None and w.format.block_rows == 1 and not w.hadamard
    return plain and w.format.packing == 2 and cast in (Cast(_SQUARES), Cast(_format(w)))


def _format(w: Quantized) -> Format:
    return replace(_SQUARES, scale_rule="pow2") if w.format.scale_dtype == torch.float8_e8m0fnu else _SQUARES


@triton.jit
def _quad(a, b, c, d, NATIVE: tl.constexpr):
    """Rounds four fp32 tensors to E4M3, as the bytes of one int32 tensor."""
    if NATIVE:
        code: tl.constexpr = """{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
            cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"""
        return tl.inline_asm_elementwise(code, "=r,f,f,f,f", [a, b, c, d], tl.int32, True, 1)
    else:
        word = tl.zeros(a.shape, tl.int32)
        for i in tl.static_range(4):
            x = (a, b, c, d)[i]
            byte = rounding.code_of(rounding.snap(x, None, 448.0, 2.0**-6, 3), 2.0**-6, 3, 8)
            word |= (byte | rounding.sign_of(x, 8)).to(tl.int32) << 8 * i
        return word


@triton.jit
def _quarters(x):
    """Splits [4n, m] into the four tensors [n, m] of every fourth row."""
    even, odd = x.reshape(x.shape[0] // 4, 2, 2, x.shape[1]).permute(0, 3, 1, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _recast(
    w, groups_ptr, out_ptr, out_strides, scale_ptr, N: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    LARGEST: tl.constexpr, TURNED: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """Reads words of eight codes, and writes words of four: from a row or, if TURNED, from a column."""
    DOWN: tl.constexpr = (N + _SIDE - 1) // _SIDE
    ACROSS: tl.constexpr = (K + _SIDE - 1) // _SIDE
    group = (tl.program_id(0) // (DOWN * ACROSS)).to(tl.int64)
    if tl.load(groups_ptr + 4 * group) == tl.load(groups_ptr + 4 * group + 1):
        return
    down, across = tl.program_id(0) // ACROSS % DOWN, tl.program_id(0) % ACROSS
    rows, columns = down * _SIDE + tl.arange(0, _SIDE)[:, None], across * 16 + tl.arange(0, 16)[None, :]
    words_ptr = w.data + group * w.group_stride + rows.to(tl.int64) * w.outer_stride
    words = tl.load(
        words_ptr.to(tl.pointer_type(tl.uint32)) + columns, (rows < N) & (columns < (K + 7) // 8), 0
    )
    scales = decode.stored_scales(
        w, decode.Window(group, down * _SIDE, N, 0, K), across * _SIDE, C, _SIDE, _SIDE
    )
    scales = decode.widen_scales(scales, C, tl.float32)
    if C.factors > 0:
        scales *= decode.channel_factors(w, group, down * _SIDE, N, _SIDE)[:, None]
    peak = rounding.amax(rounding.amax(scales, 1), 0) * LARGEST
    encode, scale = rounding.fp32_scales(peak, 448.0, C.scale == "e8m0")
    place = across * DOWN + down if TURNED else down * ACROSS + across
    tl.store(scale_ptr + group * DOWN * ACROSS + place, scale)
    scales = (scales * encode)[:, :, None].broadcast_to(_SIDE, scales.shape[1], 16 // scales.shape[1])
    scales = scales.reshape(_SIDE, 16)

    if TURNED:
        words, scales = _quarters(words), _quarters(scales)
    made = ()  # type: tuple
    for i in tl.static_range(8 if TURNED else 2):
        four = ()  # type: tuple
        for j in tl.static_range(4):
            if TURNED:
                four += (decode.value_of(words[j] >> 4 * i, C) * scales[j],)
            else:
                four += (decode.value_of(words >> 16 * i + 4 * j, C) * scales,)
        made += (_quad(four[0], four[1], four[2], four[3], NATIVE),)
    if TURNED:
        even = tl.join(tl.join(made[0], made[4]), tl.join(made[2], made[6]))
        odd = tl.join(tl.join(made[1], made[5]), tl.join(made[3], made[7]))
        quads, first, start = tl.join(even, odd).reshape(32, _SIDE).T, across, down
    else:
        quads, first, start = tl.join(made[0], made[1]).reshape(_SIDE, 32), down, across
    rows, columns = first * _SIDE + tl.arange(0, _SIDE)[:, None], start * 32 + tl.arange(0, 32)[None, :]
    inside = (rows < (K if TURNED else N)) & (columns < ((N if TURNED else K) + 15) // 16 * 4)
    out_ptr += group * out_strides[0] + rows.to(tl.int64) * out_strides[1]
    tl.store(out_ptr.to(tl.pointer_type(tl.int32)) + columns, quads, inside)


def recast(w: Quantized, plan: Plan, target: Target) -> Quantized:
    """Casts w along its last axis, whichever way it is packed. A group with no rows is left unwritten."""
    q, (G, height, length) = w if w.axis == -1 else w.mT, w.shape
    if not decode.in_words(q):
        q = replace(q, data=copy(q.data, q.data.new_empty(*q.shape[:2], round_up(q.data.shape[2], 4))))
    data = q.data.new_empty(G, height, round_up(length, 16))
    scale = q.data.new_empty(G, cdiv(height, 128), cdiv(length, 128), dtype=torch.float32)
    coding = decode.coding(q.format, False, 0 if q.global_scale is None else q.global_scale.ndim)
    native = target.capability >= 89
    tensors = decode.pointers(q, columns=False, has_fp8=native), plan.groups, data, data.stride(), scale
    constants = *q.shape[1:], coding, _LARGEST[q.format.element], w.axis != -1, native
    launch(_recast, (math.prod(scale.shape),), q.device, *tensors, *constants, num_warps=4)
    return Quantized(data[..., :length].view(_SQUARES.dtype), scale, None, _format(w), w.shape)


def recast_torch(w: Quantized, plan: Plan, target: Target) -> Quantized:
    q, format = w if w.axis == -1 else w.mT, _format(w)
    assert q.scale is not None
    scales, across = convert_scale(q.scale, torch.float32), 128 // q.format.span
    if q.global_scale is not None:
        scales = scales * q.global_scale.view(len(q.global_scale), -1, 1)
    G, N, blocks = scales.shape
    squares = F.pad(scales, (0, -blocks % across, 0, -N % 128)).view(G, cdiv(N, 128), 128, -1, across)
    encode, scale = fallback.fp32_scales(squares.abs().amax((2, 4)) * _LARGEST[q.format.element], format)
    scales = (squares * encode[:, :, None, :, None]).flatten(3).flatten(1, 2)[:, :N, :blocks]
    data = replace(q, scale=scales, global_scale=None).dequantize(format.dtype)
    cast = Quantized(data, scale, None, format, q.shape)
    return cast if w.axis == -1 else fallback.along_last_axis(cast.mT)
