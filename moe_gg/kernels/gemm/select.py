"""Picks the first kernel that supports a GEMM. What that kernel cannot fuse runs before or after it.

The choices that depend on this one are here too: whether casts are decoded, and when rows are gathered.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.formats import FORMATS, Quantized
from moe_gg.kernels.gemm import fallback, portable, portable_quantized
from moe_gg.kernels.gemm.operands import Kind, Operand, Problem, Route, describe, route
from moe_gg.recipe import Cast, Product, Recipe, as_fp8
from moe_gg.runtime.target import Target

# A copy in expert order costs the same whatever the width of h, and gathering in the main loop costs a
# share of the GEMM. On an H100 they meet between 2048 and 4096. In fp8 the copy is a cast, and gathering
# gains 7% of a layer where h is 512 wide and under 1% at 2048, and loses 5% at 28672.
COPY_FROM_WIDTH = 3072
# Rewriting a stack of weights to scratch costs the same for any number of rows, and lets the fastest kernels
# run. Doing so in the loop costs a share of the GEMM. On an H100 they meet near these rows an expert:
UNPACK_FROM_ROWS = 384  # decoding in the portable loop
SM90_UNPACK_FROM_ROWS = 2048  # decoding in Hopper's own
TRANSPOSE_FROM_ROWS = 640  # transposing fp8 for dgrad
CAST_FROM_ROWS = 400  # casting bf16 to fp8
# Below this many rows an expert, padding to whole tiles would more than double the casts for wgrad.
COMPACT_BELOW_ROWS = 128
_MOST_SCRATCH = 2**32  # bytes


class Choice(NamedTuple):
    name: str  # what `explain` and the benchmark print
    launchers: ModuleType  # with `gemm` and `wgrad`
    route: Route | None = None  # of stored operands
    gathers: bool = False  # whether it reads rows through an index
    fuses: bool = False  # whether it runs the activation or its derivative


FALLBACK = Choice("torch operations", fallback, Route.FALLBACK)


def _route(problem: Problem, target: Target) -> Route:
    right = None if problem.right.crosswise else problem.right.format
    return route(problem.left.format, right, target.capability)


def _sm90_fp8(problem: Problem, target: Target) -> Choice | None:
    """Takes the formats of the three fp8 recipes, in which weights' blocks are square, if there are any."""
    left, right = problem.left.format, problem.right.format
    if not (left and right and _fits_sm90(problem, target) and _route(problem, target) is Route.FP8):
        return None
    if problem.wgrad:
        fits = min(left.block_rows, right.block_rows) == 1
    else:
        fits = left.block_rows == 1 and (right.block_rows == right.span or not right.span)
    if not fits or left.span != right.span:
        return None
    from moe_gg.kernels.gemm.sm90 import fp8

    fuses = problem.cast is not None and (problem.cast.element, problem.cast.block) == ("e4m3", 128)
    fuses &= problem.right.dtype == right.dtype  # a loop that casts the weight holds gate and up apart
    return Choice("Gluon kernels", fp8, Route.FP8, not problem.wgrad, fuses)


def _sm90_fp8_crosswise(problem: Problem, target: Target) -> Choice | None:
    """Square blocks are the same along either axis, so only the elements need transposing."""
    square = problem.right.format is not None and problem.right.format.block_rows > 1
    if not (problem.right.crosswise and square):
        return None
    return _sm90_fp8(problem._replace(right=problem.right._replace(crosswise=False), cast=None), target)


def _sm90_packed(problem: Problem, target: Target) -> Choice | None:
    """Takes four-bit weights whose scales bf16 holds exactly."""
    left, format = problem.left, problem.right.format
    if problem.wgrad or left.format or not (format and format.packing == 2 and format.block_rows == 1):
        return None
    exact = format.element == "e2m1" or format.scale_dtype == torch.bfloat16
    if not (exact and _fits_sm90(problem, target) and left.dtype == problem.dtype == torch.bfloat16):
        return None
    from moe_gg.kernels.gemm.sm90 import packed

    return Choice("Gluon kernels", packed, Route.DECODED, gathers=True, fuses=True)


def _portable_quantized(problem: Problem, target: Target) -> Choice | None:
    """Fuses only where sums lie in tensor memory, as on sm_100, which leaves the registers to the epilogue.

    A derivative that is to be cast stays with its casts: dh would otherwise be written and read again.
    """
    if not (problem.left.format or problem.right.format):
        return None
    how = _route(problem, target)
    whole = how is Route.BLOCK_SCALED and not (target.warp_mma or problem.wgrad)
    return Choice("Triton kernels", portable_quantized, how, whole, whole and not problem.casts_derivative)


def _sm90_bf16(problem: Problem, target: Target) -> Choice | None:
    same = problem.right.dtype if problem.wgrad else problem.dtype
    if not (_fits_sm90(problem, target) and problem.left.dtype == same and same.itemsize == 2):
        return None
    from moe_gg.kernels.gemm.sm90 import bf16

    return Choice("Gluon kernels", bf16, gathers=True, fuses=True)


def _portable(problem: Problem, target: Target) -> Choice:
    """Does not gather in wgrad: Triton pipelines an indexed load in that loop badly, so a copy is faster."""
    return Choice("Triton kernels", portable, gathers=not problem.wgrad, fuses=True)


def _fits_sm90(problem: Problem, target: Target) -> bool:
    stores = problem.wgrad or problem.dtype.itemsize == 2
    return target.gluon and stores and problem.left.aligned and problem.right.aligned


_KERNELS: list[Callable[[Problem, Target], Choice | None]] = [
    _sm90_fp8, _sm90_fp8_crosswise, _sm90_packed, _portable_quantized, _sm90_bf16,
]  # fmt: skip


@functools.cache
def select(problem: Problem, target: Target) -> Choice:
    if not target.kernels:
        return FALLBACK
    return next(filter(None, (kernel(problem, target) for kernel in _KERNELS)), _portable(problem, target))


def rewrites_mx(target: Target) -> bool:
    """Whether MX casts are written as fp8: where there are tensor cores for fp8, but none for MX."""
    fp8, mx = FORMATS["fp8"], FORMATS["mxfp8"]
    capability = target.capability
    return target.kernels and route(fp8, fp8, capability).native and not route(mx, mx, capability).native


def recipe_on(recipe: Recipe, target: Target) -> Recipe:
    """Returns the recipe with the formats that its casts write on this target."""
    return as_fp8(recipe) if rewrites_mx(target) else recipe


def decodes(gemm: Product, target: Target) -> bool:
    """Whether the casts write bf16, which holds MX and NVFP4 values exactly, for the bf16 kernels."""
    left, right = gemm.left.format, gemm.right.format
    if torch.float32 in (left.scale_dtype, right.scale_dtype):
        return False
    return not (target.kernels and route(left, right, target.capability).native)


def copies_first(gemm: Product | None, h_width: int) -> bool:
    """Whether to copy the tokens into expert order. Casts gather as they read, and so do narrow GEMMs."""
    return gemm is None and h_width >= COPY_FROM_WIDTH


def unpacks_first(w: Quantized, num_rows: int, dtype: torch.dtype, target: Target) -> bool:
    """Whether to decode a quantised weight before a GEMM that no recipe casts."""
    if not target.kernels or dtype != torch.bfloat16 or 2 * math.prod(w.shape) > _MOST_SCRATCH:
        return False
    problem = Problem(False, Kind(dtype), describe(Operand(w), False, True), dtype)
    least = SM90_UNPACK_FROM_ROWS if _sm90_packed(problem, target) else UNPACK_FROM_ROWS
    return num_rows >= least * w.shape[0]


def transposes_first(w: Quantized, gemm: Product, num_rows: int, dtype: torch.dtype, target: Target) -> bool:
    """Whether to transpose a weight in square fp8 blocks that lies across the contraction."""
    if not target.kernels or num_rows >= TRANSPOSE_FROM_ROWS * w.shape[0]:
        return True
    left = Kind(gemm.left.format.dtype, gemm.left.format)
    return not _sm90_fp8_crosswise(Problem(False, left, describe(Operand(w), False, True), dtype), target)


def casts_weight(gemm: Product, w: Tensor, dtype: torch.dtype, target: Target) -> bool:
    """Whether the GEMM can cast a plain weight itself, as Hopper's can from bf16 to square blocks of E4M3."""
    left, right = gemm.left.format, gemm.right.format
    simple = gemm.right == Cast(right) and (right.element, right.block) == ("e4m3", (128, 128))
    if not (target.kernels and simple and w.dtype == torch.bfloat16) or left.dtype != right.dtype:
        return False
    kinds = Kind(left.dtype, left), describe(Operand(w, format=right), False, True)
    return not gemm.left.headroom and _sm90_fp8(Problem(False, *kinds, dtype), target) is not None


def casts_first(w: Operand, num_rows: int) -> bool:
    """Whether a kernel of its own is to cast a weight that the GEMM could cast itself."""
    return num_rows >= CAST_FROM_ROWS * len(w.data)


def compacts_columns(gemm: Product, widths: list[int], rows_per_group: int, target: Target) -> bool:
    """Whether to cast wgrad's operands compactly, which only Hopper's fp8 kernel can read.

    A Hadamard transform would spread a group's values into the padding that is left out.
    """
    casts = gemm.left, gemm.right
    simple = not any(cast.hadamard or cast.headroom for cast in casts)
    if not (target.kernels and simple) or rows_per_group >= COMPACT_BELOW_ROWS:
        return False
    aligned = math.gcd(*widths) % 16 == 0
    left, right = (Kind(cast.format.dtype, cast.format, aligned=aligned) for cast in casts)
    return _sm90_fp8(Problem(True, left, right, torch.float32), target) is not None


def casts_tokens(
    gemm: Product, x: Operand, w: Operand, h_width: int, dtype: torch.dtype, target: Target
) -> bool:
    """Whether to cast each token once and let the GEMM gather them, and not each of its K rows."""
    (T, D), format = x.values.shape, gemm.left.format
    # NVFP4 has a scale for each expert, and a stochastic cast rounds each row anew.
    fp8 = format.span == 128 and format.dtype == gemm.right.format.dtype
    fits = (fp8 or format.span == 32) and gemm.left == Cast(format) and not decodes(gemm, target)
    if not (target.kernels and fits) or h_width >= COPY_FROM_WIDTH:
        return False
    cast = Kind(format.dtype, format, aligned=D % 16 == 0)
    return x.height > T and select(Problem(False, cast, describe(w, False, True), dtype), target).gathers
