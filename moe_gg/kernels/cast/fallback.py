"""The casts in plain traceable torch: the specification of the kernel in `kernel.py`.

What the kernel leaves undefined is zero here.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from moe_gg import formats
from moe_gg.formats import ELEMENTS, Element, Format, Quantized, as_bytes, pieces, round_up
from moe_gg.kernels.plan import TILE_ROWS, Plan, pad_to_tiles, row_groups
from moe_gg.recipe import Cast

# Scales stop where fp32 does: a scale and its reciprocal are both normal numbers.
SMALLEST_SCALE = 2.0**-126
SMALLEST_GLOBAL_SCALE = 2.0**-120  # times NVFP4's smallest normal block scale, 2^-6
ROWS_STREAM, COLUMNS_STREAM = 0, 1  # two casts from one seed get independent noise


def require_seed(seed: Tensor | None, *casts: Cast | None) -> None:
    if seed is None and any(cast is not None and cast.stochastic for cast in casts):
        raise ValueError("stochastic rounding needs a seed; without one it would round to nearest")


def cast_rows_torch(
    x: Tensor,
    plan: Plan,
    rows: Cast | None,
    columns: Cast | None,
    *,
    gather: bool = False,
    seed: Tensor | None = None,
    decoded: bool = False,
) -> tuple[Quantized | None, Quantized | None]:
    require_seed(seed, rows, columns)
    if gather:
        assert plan.tokens is not None
        x = x[torch.where(row_groups(plan, plan.tokens.shape[0])[1], plan.tokens, 0)]
    return (
        None if rows is None else _along_rows(x.float(), plan, rows, seed, decoded),
        None if columns is None else _along_columns(x.float(), plan, columns, seed, decoded),
    )


def cast_weight_torch(
    w: Tensor, cast: Cast, *, plan: Plan | None = None, seed: Tensor | None = None, decoded: bool = False
) -> Quantized:
    require_seed(seed, cast)
    G, N, _ = w.shape
    axis = 0 if G * cast.format.block_rows > N else 1  # whichever has more places to cut
    unit = cast.format.block_rows if axis else 1
    cuts = [slice(None)] if torch.compiler.is_compiling() else pieces(w.shape, axis, unit)
    indices = [(slice(None), cut) if axis else (cut,) for cut in cuts]  # one, for a compiler, which fuses
    row_peaks = torch.cat([_amax(_transform(w[at].float(), cast)) for at in indices], axis)
    group_peaks = _amax(row_peaks)
    peaks = row_peaks if cast.format.block == "row" else group_peaks[:, None].expand_as(row_peaks)
    numbers = torch.arange(G * N, device=w.device).view(G, N, 1)

    def encode(at: tuple[slice, ...]) -> tuple[Tensor, Tensor | None]:
        vectors = _transform(w[at].float(), cast)
        noise = _noise(vectors, seed, ROWS_STREAM, numbers[at]) if cast.stochastic else None
        return _encode(vectors, cast, peaks[at][:, :: cast.format.block_rows, None], noise, decoded)

    encoded = [encode(at) for at in indices]
    data, scale = encoded[0]
    if len(encoded) > 1:
        data = aligned(torch.cat([as_bytes(part) for part, _ in encoded], axis)).view(data.dtype)
        scale = None if decoded else torch.cat([part for _, part in encoded if part is not None], axis)
    return quantized(data, scale, _global_scale(group_peaks, cast), cast, tuple(w.shape), -1, None)


def quantized(
    data: Tensor, scale: Tensor | None, global_scale: Tensor | None, cast: Cast, shape: tuple[int, ...],
    axis: int, ends: Tensor | None,
) -> Quantized:  # fmt: skip
    scale = None if scale is None else formats.convert_scale(scale, cast.format.scale_dtype)
    return Quantized(data, scale, global_scale, cast.format, shape, axis, ends, cast.hadamard, cast.seed)


def _along_rows(x: Tensor, plan: Plan, cast: Cast, seed: Tensor | None, decoded: bool) -> Quantized:
    ends = plan.groups[:, 1]
    group, owned = row_groups(plan, x.shape[0])
    vectors = _transform(torch.where(owned[:, None], x, 0), cast)
    row_peaks = _amax(vectors)
    group_peaks = _group_max(row_peaks, group, ends.shape[0])
    peaks = row_peaks if cast.format.block == "row" else group_peaks[group]
    noise = _noise(vectors, seed, ROWS_STREAM) if cast.stochastic else None
    data, scale = _encode(vectors, cast, peaks[:, None], noise, decoded)
    if scale is not None:
        scale = torch.where(owned[:, None], scale, 0)
        scale = aligned(scale.T).T if cast.format.scale_dtype == torch.float32 else scale
    return quantized(data, scale, _global_scale(group_peaks, cast), cast, tuple(x.shape), -1, ends)


def _along_columns(x: Tensor, plan: Plan, cast: Cast, seed: Tensor | None, decoded: bool) -> Quantized:
    group, end = plan.tiles[:, 0].long(), plan.tiles[:, 2:3]
    vectors = _transform(pad_to_tiles(x, plan).T, cast)
    tile_peaks = _amax(rearrange(vectors, "column (tile row) -> tile column row", row=TILE_ROWS))
    row_peaks = _group_max(tile_peaks, group, plan.groups.shape[0])
    group_peaks = _amax(row_peaks)
    peaks = row_peaks if cast.format.block == "row" else group_peaks[:, None].expand_as(row_peaks)
    span = cast.format.span or TILE_ROWS
    block_peaks = repeat(peaks[group], "tile column -> column (tile block)", block=TILE_ROWS // span)
    noise = _noise(vectors, seed, COLUMNS_STREAM) if cast.stochastic else None
    data, scale = _encode(vectors, cast, block_peaks[:: cast.format.block_rows], noise, decoded, span)
    if scale is not None and cast.format.span:
        scale = torch.where(end.repeat_interleave(TILE_ROWS // span, dim=0) > 0, scale.T, 0).contiguous()
    elif scale is not None:
        scale = fp32_scales(peaks, cast.format)[1].contiguous()
    global_scale = _global_scale(group_peaks, cast)
    return quantized(data.T, scale, global_scale, cast, tuple(x.shape), 0, plan.groups[:, 1])


def _transform(vectors: Tensor, cast: Cast) -> Tensor:
    """Applies the Hadamard transform to each segment of the last axis, from bf16 to bf16."""
    if not (size := cast.hadamard):
        return vectors
    vectors = F.pad(vectors, (0, -vectors.shape[-1] % size)).bfloat16().float()
    segments = vectors.unflatten(-1, (vectors.shape[-1] // size, size))
    mixed = segments @ formats.hadamard_matrix(size, cast.seed, vectors.device) * size**-0.5
    return mixed.flatten(-2).bfloat16().float()


def _amax(x: Tensor) -> Tensor:
    return x.abs().amax(-1) if x.shape[-1] else x.new_zeros(x.shape[:-1])


def _group_max(peaks: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Takes each group's maximum as integers, where NaN is the largest magnitude on every device."""
    bits = peaks.view(torch.int32)
    index = group.view(-1, *[1] * (peaks.ndim - 1)).expand_as(bits)
    zeros = bits.new_zeros(num_groups, *bits.shape[1:])
    return zeros.scatter_reduce(0, index, bits, "amax").view(torch.float32)


def _divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Divides with correct fp32 rounding. In fp32, torch may multiply by a reciprocal instead."""
    wide: list[Any] = [v.double() if isinstance(v, Tensor) else v for v in (a, b)]
    return (wide[0] / wide[1]).float()


def fp32_scales(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Returns the multipliers that encode and decode a block."""
    largest = ELEMENTS[format.element].largest
    encode = _divide(largest, amax.clamp(min=largest * SMALLEST_SCALE))
    if format.scale_rule == "pow2":
        encode = torch.where(encode.isnan(), encode, power_of_two(encode))
    return encode, _divide(1.0, encode)


def _mx_scales(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    code = (amax.view(torch.int32) - mx_bias(format)).clamp(min=0) >> 23
    decode = (code << 23).clamp(min=1 << 22).view(torch.float32)
    return ((254 - code) << 23).view(torch.float32), torch.where(amax < math.inf, decode, math.nan)


def mx_bias(format: Format) -> int:
    """Returns what to subtract from the bits of a block's maximum to make its exponent the E8M0 code."""
    largest = {"e4m3": (8, 0x600000), "e5m2": (15, 0x600000), "e2m1": (2, 0x400000)}
    exponent, mantissa = largest[format.element]
    return (exponent << 23) - (0x7FFFFF - mantissa if format.scale_rule == "rceil" else 0)


def _nvfp4_global(peaks: Tensor) -> Tensor:
    return _divide(peaks, 448.0 * 6.0).clamp(min=SMALLEST_GLOBAL_SCALE)


def _global_scale(group_peaks: Tensor, cast: Cast) -> Tensor | None:
    if cast.format.scale_rule == "nvfp4":
        return _nvfp4_global(group_peaks)
    return torch.full_like(group_peaks, 4 / 3) if cast.headroom else None


def power_of_two(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def snap(x: Tensor, element: Element, noise: Tensor | None = None) -> Tensor:
    """Rounds to the element's grid, ties to even, after adding `noise` steps. It saturates."""
    x = x.clamp(-element.largest, element.largest)
    step = power_of_two(x).clamp(min=element.smallest_normal) * 2.0**-element.mantissa_bits
    steps = x / step if noise is None else x / step + noise
    return torch.copysign(steps.round() * step, x)


def _noise(vectors: Tensor, seed: Tensor | None, stream: int, row: Tensor | None = None) -> Tensor:
    """Draws pairwise independent noise, uniform on (-1/2, 1/2): a multiply-add hash of row and position."""
    assert seed is not None
    row = torch.arange(vectors.shape[0], device=vectors.device)[:, None] if row is None else row
    key = _mix(_mix(seed >> 32) ^ seed ^ stream)
    slope = _mix(row ^ key)
    position = _mix(torch.arange(vectors.shape[-1], device=vectors.device) ^ _mix(key))
    top_bits = ((slope * (position >> 1) + _mix(slope)) >> 16) & 0xFFFF
    return (top_bits.float() + 0.5) * 2.0**-16 - 0.5


@torch.library.custom_op("moe_gg::mix", mutates_args=())
def _mix(h: Tensor) -> Tensor:
    """The hash is a registered op, because Inductor takes minutes to inline hashes of hashes."""
    return formats.mix(h & 0xFFFFFFFF)


_mix.register_fake(lambda h: torch.empty_like(h))


def _encode(
    vectors: Tensor, cast: Cast, peaks: Tensor, noise: Tensor | None, decoded: bool, span: int = 0
) -> tuple[Tensor, Tensor | None]:
    """Returns data and fp32 scales. `peaks` holds, for each block, the maximum of its whole row or group."""
    if cast.via:
        first, second = cast.steps()
        values = (
            _encode(vectors, first, peaks, noise, True)[0].float() + 0.0
        )  # the kernel drops a zero's sign
        data, scale = _encode(values, second, peaks, None, False)
        return data, scale * (4 / 3) if first.headroom and scale is not None else scale
    format, element = cast.format, ELEMENTS[cast.format.element]
    count, length = vectors.shape[-2:]
    height, span = format.block_rows, span or format.span or max(length, 1)
    down = (count + height - 1) // height
    across = (length + span - 1) // span if format.span else peaks.shape[-1]
    sizes = {"down": down, "h": height, "across": across, "s": span}

    def to_blocks(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, across * span - length, 0, down * height - count))
        return rearrange(padded, "... (down h) (across s) -> ... down h across s", **sizes)

    blocks = to_blocks(vectors)
    amax = blocks.abs().amax((-3, -1)) if format.span else peaks
    if format.scale_rule == "nvfp4":
        outer = _nvfp4_global(peaks)
        inverse = _divide(1.0, outer)
        least = (inverse * SMALLEST_SCALE).clamp(min=2.0**-9)  # E4M3's last subnormal, unless fp32 ends first
        decode = snap(_divide(_divide(amax, 6.0), outer).maximum(least), ELEMENTS["e4m3"])
        encode = _divide(inverse, decode)
    elif format.scale_dtype == torch.float32:
        encode, decode = fp32_scales(amax, format)
    else:
        encode, decode = _mx_scales(amax, format)
    encode = encode * 0.75 if cast.headroom else encode
    values = snap(blocks * encode[..., None, :, None], element, None if noise is None else to_blocks(noise))
    if decoded:
        values = values * decode[..., None, :, None]
    values = rearrange(values, "... down h across s -> ... (down h) (across s)")[..., :count, :length]
    if decoded:
        return aligned(values.bfloat16()), None
    data = pack(values) if format.packing == 2 else values.to(element.dtype).view(torch.uint8)
    return aligned(data).view(element.dtype), decode.contiguous()


def pack(values: Tensor) -> Tensor:
    """Packs values on the E2M1 grid as codes, two to a byte."""
    values = F.pad(values, (0, values.shape[-1] % 2))
    size = values.abs()
    codes = torch.where(size < 1, (size * 2).int(), (size.view(torch.int32) >> 22) - 252) & 7
    codes = codes | ((values.view(torch.int32) >> 28) & 8)
    return (codes[..., 0::2] | (codes[..., 1::2] << 4)).to(torch.uint8)


def along_last_axis(q: Quantized) -> Quantized:
    """Lays out the `.mT` of a stack in square fp8 blocks as a cast along its last axis. No value changes."""
    assert q.scale is not None
    return replace(q, data=aligned(as_bytes(q.data)).view(q.data.dtype), scale=q.scale.contiguous(), axis=-1)


def aligned(x: Tensor) -> Tensor:
    """Copies x so that its rows are contiguous and start a multiple of 16 elements apart."""
    length = x.shape[-1]
    return F.pad(x, (0, round_up(length, 16) - length)).contiguous()[..., :length]
