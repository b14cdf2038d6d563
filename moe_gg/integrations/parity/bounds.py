"""The relative error that a recipe is expected to cause in one layer."""

import math
from typing import NamedTuple

import torch

from moe_gg.recipe import Cast, Product, Recipe

MARGIN = 1.5  # a bound is this many times the expected error

# Signal to noise, in dB, of Gaussian data rounded to nearest. A product of two such operands has 3 dB less.
_ELEMENTS = {"e4m3": 31.5, "e5m2": 25.5, "e2m1": 18.8}
_DTYPES = {torch.bfloat16: 46.0, torch.float16: 64.0}
_FP32 = 110.0


class Noise(NamedTuple):
    output: float
    gradient: float


def noise_power(cast: Cast | None, dtype: torch.dtype) -> float:
    """Of one operand, as a share of its own power, in a layer that computes in `dtype`."""
    rounding = 10 ** (-_DTYPES.get(dtype, _FP32) / 10)
    if cast is None:
        return rounding
    return rounding + 10 ** (-_ELEMENTS[cast.format.element] / 10) * (2 if cast.stochastic else 1)


def expected_noise(recipe: Recipe, dtype: torch.dtype) -> Noise:
    """For Gaussian data, from the SQNR of the products on the longest path."""

    def product(casts: Product | None) -> float:
        return sum(
            noise_power(cast, dtype) for cast in ((casts.left, casts.right) if casts else (None, None))
        )

    # The gate, up and down projections; the two products back through them; the weight gradient.
    forward = 3 * product(recipe.forward)
    return Noise(math.sqrt(forward), math.sqrt(forward + 2 * product(recipe.dgrad) + product(recipe.wgrad)))
