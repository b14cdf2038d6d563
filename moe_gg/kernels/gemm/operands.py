"""A GEMM's operands, and the descriptions of them from which its kernel is chosen."""

import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.formats import Format, Quantized, is_transposed
from moe_gg.runtime.triton_private import widens_fp8


class Operand(NamedTuple):
    """Holds a plain tensor or a cast. A cast is *stored*, with its scales, or *decoded* to plain values."""

    values: Tensor | Quantized
    tokens: Tensor | None = None  # if given, row i is `values[tokens[i]]`
    format: Format | None = None  # of a plain weight that `gemm` is to cast

    @property
    def data(self) -> Tensor:
        return self.values.data if isinstance(self.values, Quantized) else self.values

    @property
    def is_stored(self) -> bool:
        return isinstance(self.values, Quantized) and self.values.scale is not None

    @property
    def height(self) -> int:
        return self.values.shape[0] if self.tokens is None else self.tokens.shape[0]


def group_factors(*operands: Operand) -> tuple[Tensor, ...] | None:
    """Returns the operands' global scales that have one value for each group, or None if there are none."""
    casts = [each.values for each in operands if isinstance(each.values, Quantized)]
    factors = [cast.global_scale for cast in casts if cast.global_scale is not None]
    return tuple(factor for factor in factors if factor.ndim == 1) or None


def channel_factors(w: Operand) -> Tensor | None:
    """Returns a weight's global scales, if it has one for each output channel."""
    factor = w.values.global_scale if isinstance(w.values, Quantized) else None
    return factor if factor is not None and factor.ndim == 2 else None


class Kind(NamedTuple):
    """Describes an operand, apart from its sizes."""

    dtype: torch.dtype
    format: Format | None = None  # if it is stored, or if the GEMM casts it
    crosswise: bool = False  # whether its blocks lie across the contraction
    aligned: bool = True  # whether Hopper's kernels take it: by TMA and 16-byte copies


class Problem(NamedTuple):
    """Describes a GEMM: rows times weights or, if `wgrad`, two operands contracted over each group's rows."""

    wgrad: bool
    left: Kind
    right: Kind
    dtype: torch.dtype  # that sums are rounded to
    cast: Format | None = None  # of the activation, where a tile can make it
    casts_derivative: bool = False  # whether one step could make the activation's gradients and their casts


def fits_tma(t: Tensor) -> bool:
    """Whether t is contiguous along its last axis, and its start and other strides are 16-byte aligned."""
    *outer, inner = t.stride()
    return inner == 1 and (t.data_ptr() | math.gcd(*outer) * t.itemsize) % 16 == 0 and all((*outer, *t.shape))


def fits_int32(t: Tensor) -> bool:
    """Whether every index of t times its stride fits 32 bits, in which some main loops address scales."""
    return all(n * stride < 2**31 for n, stride in zip(t.shape, t.stride(), strict=True))


def describe(operand: Operand, wgrad: bool, right: bool) -> Kind:
    """Reads the operand's address, so the fallbacks, which a compiler traces, must not call it."""
    q, t = operand.values, operand.data
    if not isinstance(q, Quantized) or q.scale is None:
        stored = t.mT if is_transposed(t) else t
        widths = stored.shape[-1], stored.stride(-2), t.shape[1]  # Triton sees alignment from 16 elements on
        return Kind(t.dtype, operand.format, aligned=math.gcd(*widths) % 16 == 0 and fits_tma(stored))
    stored = t if q.axis == -1 else t.mT
    if q.format.packing == 2:
        aligned = q.ndim == 3 and math.gcd(*q.shape[1:]) % 32 == 0 and fits_tma(stored)
    else:
        parts = [stored, *[q.scale] * (wgrad and q.format.span > q.format.block_rows)]
        aligned = all(map(fits_tma, parts)) and not (right and (q.shape[1] % 8 or q.ndim != 3 - wgrad))
        aligned = aligned and q.global_scale is None and fits_int32(q.scale)
    return Kind(t.dtype, q.format, not wgrad and q.axis != -1, aligned)


class Route(enum.Enum):
    """How a GEMM's operands reach the tensor cores."""

    FP8 = "fp8 tensor cores"
    BLOCK_SCALED = "block-scaled tensor cores"
    DECODED = "decoded to bf16"
    FALLBACK = "decoded operands"

    @property
    def native(self) -> bool:
        return self in (Route.FP8, Route.BLOCK_SCALED)


def route(left: Format | None, right: Format | None, capability: int) -> Route:
    """How kernels multiply operands with blocks along the contraction. A format of None is a plain tensor."""
    if left is None or right is None or left.scale_dtype != right.scale_dtype:
        return Route.DECODED
    if left.scale_dtype == torch.float32:
        return Route.FP8 if capability >= 89 else Route.DECODED
    native = capability // 10 == 10 or (scales_in_warps(capability) and left.packing == right.packing)
    return Route.BLOCK_SCALED if native else Route.DECODED


def scales_in_warps(capability: int) -> bool:
    """Whether Triton uses this GPU's block-scaled `mma.sync`, whose operands must be equally wide."""
    return capability // 10 == 12 and not widens_fp8(capability)
