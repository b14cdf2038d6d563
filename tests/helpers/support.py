"""Comparisons that fail on zeros."""

import math


def relative_error(got, want):
    """|got - want| / |want| in fp64. Where `want` is all zero, anything else is infinitely wrong."""
    assert got.shape == want.shape, f"shape {tuple(got.shape)}, wanted {tuple(want.shape)}"
    got, want = got.detach().double(), want.detach().to(got.device).double()
    error, size = (got - want).norm().item(), want.norm().item()
    if math.isnan(error) or (size == 0 and error > 0):
        return math.inf
    return error / size if size else 0.0


def sqnr(got, want):
    """Signal to quantisation noise, in dB."""
    error = relative_error(got, want)
    return -20 * math.log10(error) if error else math.inf
