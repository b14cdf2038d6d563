"""How far a result lies from the reference, and how far a recipe may take it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.recipe import Cast, Product, Recipe

MARGIN = 1.5  # a bound is this many times the expected error

# Signal to noise, in dB, of Gaussian data rounded to nearest. A GEMM of two such operands has 3 dB less.
_ELEMENTS = {"e4m3": 31.5, "e5m2": 25.5, "e2m1": 18.8}
_DTYPES = {torch.bfloat16: 46.0, torch.float16: 64.0}
_FP32 = 110.0


class Deviation(NamedTuple):
    """Four-bit noise is as large as the error of a halved gradient, but leaves the slope near 1."""

    error: float  # |ours - reference| / |reference|
    slope: float  # of ours against the reference, by least squares
    size: int  # the tensor's elements

    @property
    def slope_bound(self) -> float:
        """How far from 1 the slope may lie. Noise moves it more in a small tensor."""
        return min(0.2 + 0.5 / math.sqrt(max(self.size, 1)), 1 / 3)

    def share(self, bound: float) -> float:
        """Returns the larger share that the error or the slope takes of its bound. Above 1 is a miss."""
        if math.isnan(self.error + self.slope):
            return math.inf
        return max(self.error / bound, abs(self.slope - 1) / self.slope_bound)


def deviation(got: Tensor | None, want: Tensor | None) -> Deviation:
    """Compares two tensors in fp64. A gradient that is missing counts as zero."""
    if want is None or not want.any():
        return Deviation(math.inf if got is not None and got.any() else 0.0, 1.0, 0)
    if got is None:
        return Deviation(1.0, 0.0, want.numel())
    size = 2**22 if got.is_cuda else 2**16  # no whole fp64 copy is made, and on a CPU a piece fits its cache
    sums = got.new_zeros(3, dtype=torch.float64)
    for a, b in zip(got.detach().flatten().split(size), want.detach().flatten().split(size), strict=True):
        off = a - (b := b.double())
        sums += torch.stack([off @ off, off @ b, b @ b])
    noise, bias = (sums[:2] / sums[2]).tolist()
    return Deviation(math.sqrt(noise), 1 + bias, want.numel())


class Noise(NamedTuple):
    output: float
    gradient: float


def _noise_power(cast: Cast | None, dtype: torch.dtype) -> float:
    """Returns an operand's noise as a share of its power, in a layer that computes in `dtype`."""
    rounding = 10 ** (-_DTYPES.get(dtype, _FP32) / 10)
    if cast is None:
        return rounding
    return rounding + 10 ** (-_ELEMENTS[cast.format.element] / 10) * (2 if cast.stochastic else 1)


def expected_noise(recipe: Recipe, dtype: torch.dtype) -> Noise:
    """Returns a layer's relative errors on Gaussian data, from the SQNR of the GEMMs on the longest path."""

    def gemm(casts: Product | None) -> float:
        operands = (casts.left, casts.right) if casts else (None, None)
        return sum(_noise_power(cast, dtype) for cast in operands)

    # The gate, up and down projections; the two GEMMs back through them; the weight gradient.
    forward = 3 * gemm(recipe.forward)
    return Noise(math.sqrt(forward), math.sqrt(forward + 2 * gemm(recipe.dgrad) + gemm(recipe.wgrad)))
