"""A training step's time from FLOPs and bytes alone. Times are in microseconds."""

import bisect
from collections.abc import Callable
from functools import cache
from math import comb
from typing import NamedTuple

from moe_gg.cli.shapes import Shape
from moe_gg.formats import Format
from moe_gg.kernels.gemm.operands import Route, route
from moe_gg.kernels.gemm.select import CAST_FROM_ROWS, COPY_FROM_WIDTH
from moe_gg.recipe import OPERANDS, Cast, Product, Recipe, as_fp8

_LEAST_US = 2.0  # no kernel is faster
# Stochastic rounding or a Hadamard transform: about 30 instructions an element, at an H100's 26e12 a second.
_ARITHMETIC_US = 30 / 26e6
_REWRITING_US = 20 / 26e6  # more for such a cast, if it rewrites MX as fp8
_RESULTS = {"forward": "dy", "dgrad": "x", "wgrad": "dw"}  # what each GEMM's result is shaped like
MOST_TOKENS = 2**17  # per expert, in the search for a break-even point


class Gpu(NamedTuple):
    """Peak rates in TFLOP/s, 0 for none. Tensor cores for fp4 imply those for block scales."""

    bf16: float
    fp8: float
    fp4: float
    bandwidth: float  # TB/s
    flop_efficiency: float = 0.78
    byte_efficiency: float = 0.92

    def emulates(self, gemm: Product) -> bool:
        """Returns whether the operands must be decoded to bf16 before they are multiplied."""
        how = route(gemm.left.format, gemm.right.format, capability=100)
        return not {Route.FP8: self.fp8, Route.BLOCK_SCALED: self.fp4}.get(how)

    def runs(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with the formats that its casts write. Without block scales, MX becomes fp8."""
        return as_fp8(recipe) if self.fp8 and not self.fp4 else recipe

    def kernel_us(self, nbytes: float, flops: float = 0, peak: float = 1) -> float:
        memory = nbytes / (self.byte_efficiency * self.bandwidth)
        return max(flops / (self.flop_efficiency * peak) / 1e6, memory / 1e6, _LEAST_US)


GPUS = {
    "H100": Gpu(989, 1979, 0, 3.35),
    "H200": Gpu(989, 1979, 0, 4.8),
    "B200": Gpu(2250, 4500, 9000, 7.67232),
}


class Dense(NamedTuple):
    """A linear layer: [tokens, dim] to [tokens, out_dim]."""

    tokens: int
    dim: int
    out_dim: int


class Setup(NamedTuple):
    gpu: Gpu
    fused: bool = False  # an activation's first cast is done by the kernel that makes it
    accumulate: int = 1  # micro-batches that share one cast of the weights
    ranks: int = 1  # expert-parallel GPUs, each with the shape's tokens
    link: float = 450.0  # GB/s that one GPU sends


class Times(NamedTuple):
    gemms: float
    casts: float
    combine: float = 0.0
    all_to_all: float = 0.0


def _element_bytes(format: Format | None) -> float:
    return 1 / format.packing if format else 2


def _stored_bytes(format: Format | None) -> float:
    """Counts the scales too where there is a byte of them for 16 or 32 elements. Others are negligible."""
    return _element_bytes(format) + (1 / format.span if format and format.span in (16, 32) else 0)


def _sizes(rows: float, k: int, n: int, groups: int, active: float) -> dict[str, float]:
    """Counts the elements of a linear map, [rows, k] by [groups, n, k], where `active` groups have rows."""
    return {"x": rows * k, "w": active * n * k, "dy": rows * n, "dw": groups * n * k}


def moe_gemms(shape: Shape, active: int) -> dict[str, tuple[float, float, float]]:
    """Returns each GEMM's FLOPs, the elements that it must read (each token once), and those it writes."""
    rows, D, F = shape.rows, shape.dim, shape.hidden_dim
    found = {}
    for name, k, n, tokens in ("up", D, 2 * F, "x"), ("down", F, D, "dy"):
        size = _sizes(rows, k, n, shape.experts, active)
        read = size | {tokens: shape.tokens * D}
        for step, (gemm, result) in zip(("", " dgrad", " wgrad"), _RESULTS.items(), strict=True):
            found[name + step] = 2.0 * rows * k * n, sum(read[t] for t in OPERANDS[gemm]), size[result]
    return found


def _casts_in_loop(setup: Setup, weight: Format | None, rows: float) -> bool:
    """Whether the GEMM casts its weight itself, as Hopper's does with few rows, at about the bf16 rate."""
    square = weight is not None and weight.block_rows == 128
    return square and not setup.gpu.fp4 and setup.accumulate == 1 and rows < CAST_FROM_ROWS


class _Source(NamedTuple):
    """Where an operand comes from, which decides what its casts read and write."""

    activation: bool = False  # whether the activation or its derivative makes it
    repeats: int = 1  # the rows that each token is gathered into
    narrow: bool = False  # whether its GEMM gathers tokens that were cast once


def _cast_us(
    setup: Setup, cast: Cast, size: float, storage: Format | None, source: _Source, first: bool
) -> float:
    """Times one cast of `size` elements, which may be the `first` of an operand other than the weight."""
    format, arithmetic = cast.format, cast.stochastic or cast.hadamard
    # A scale over a whole row, column or expert needs a pass for the maximum.
    reads = 2 if not format.span or format.spans_group else 1
    by_tile = reads == 1 and storage is not None and not arithmetic
    if first and (setup.fused or source.activation and by_tile):
        reads -= 1
    elif first and source.activation and not format.span:  # the activation is then a kernel of its own
        reads += 1
    writes = 1 if source.narrow and by_tile else source.repeats
    nbytes = size / source.repeats * (2 * reads + writes * _element_bytes(storage))
    least = size * (_ARITHMETIC_US + _REWRITING_US * bool(cast.via)) if arithmetic else 0
    return max(setup.gpu.kernel_us(nbytes), reads * _LEAST_US, least)


def _linear(
    setup: Setup, recipe: Recipe, rows: float, k: int, n: int, groups: int, **sources: _Source
) -> Times:
    """Times the three GEMMs of [rows, k] by [groups, n, k], and the casts of their operands."""
    gpu, size = setup.gpu, _sizes(rows, k, n, groups, min(groups, rows))
    steps = [(getattr(recipe, name), OPERANDS[name], size[result]) for name, result in _RESULTS.items()]
    gemms = casts = 0.0
    uncast = {"x", "dy"}
    for gemm, operands, written in steps:
        wanted = (gemm.left.format, gemm.right.format) if gemm else (None, None)
        stored = (None, None) if gemm and gpu.emulates(gemm) else wanted
        if in_loop := "w" in operands and _casts_in_loop(setup, stored[1], rows / groups):
            stored = stored[0], None
        peak = {2: gpu.bf16, 1: gpu.fp8, 0.5: gpu.fp4}[max(map(_element_bytes, stored))]
        read = sum(size[name] * _stored_bytes(format) for name, format in zip(operands, stored, strict=True))
        gemms += gpu.kernel_us(read + 2 * written, 2 * rows * k * n, peak)
        if gemm is None:
            continue
        for name, cast, storage in zip(operands, (gemm.left, gemm.right), stored, strict=True):
            if name == "w" and in_loop:
                continue
            source = sources.get(name, _Source())
            source = source._replace(narrow=source.narrow and "w" in operands)  # wgrad does not gather
            us = _cast_us(setup, cast, size[name], storage, source, name in uncast)
            casts += us / setup.accumulate if name == "w" else us
            uncast.discard(name)
    return Times(gemms, casts)


@cache
def remote_ranks(experts: int, top_k: int, ranks: int) -> float:
    """Counts the other ranks that hold one of a token's experts, on average under uniform routing."""
    return (ranks - 1) * (1 - comb(experts - experts // ranks, top_k) / comb(experts, top_k))


def predict(setup: Setup, recipe: Recipe, shape: Shape | Dense, per_expert: float | None = None) -> Times:
    """Predicts forward plus backward on one GPU. `per_expert` rescales to that many tokens an expert."""
    recipe = setup.gpu.runs(recipe)
    if isinstance(shape, Dense):
        return _linear(setup, recipe, per_expert or shape.tokens, shape.dim, shape.out_dim, 1)
    groups = shape.experts // setup.ranks
    rows = per_expert * groups if per_expert else shape.rows
    tokens, made = rows / shape.top_k, _Source(activation=True)
    gathered = _Source(repeats=shape.top_k, narrow=2 * shape.hidden_dim < COPY_FROM_WIDTH)
    up = _linear(setup, recipe, rows, shape.dim, 2 * shape.hidden_dim, groups, x=gathered, dy=made)
    down = _linear(setup, recipe, rows, shape.hidden_dim, shape.dim, groups, x=made, dy=gathered)
    combine = 2 * setup.gpu.kernel_us(2 * (rows + tokens) * shape.dim)
    sent = 2 * tokens * shape.dim * remote_ranks(shape.experts, shape.top_k, setup.ranks)
    all_to_all = 4 * sent / setup.link / 1e3  # out and back, in forward and in backward
    return Times(up.gemms + down.gemms, up.casts + down.casts, combine, all_to_all)


def speed_up(setup: Setup, recipe: Recipe, shape: Shape | Dense, per_expert: float | None = None) -> float:
    bf16, ours = (sum(predict(setup, r, shape, per_expert)) for r in (Recipe.load("bf16"), recipe))
    return bf16 / ours


def break_even(curve: Callable[[int], float]) -> int | None:
    """Finds the fewest tokens per expert from which the speed-up stays above 1; None if it ends below."""
    high = MOST_TOKENS
    if curve(high) <= 1:
        return None
    while high > 1 and curve(high // 2) > 1:
        high //= 2
    return bisect.bisect_left(range(high), True, lo=high // 2 + 1, key=lambda tokens: curve(tokens) > 1)
