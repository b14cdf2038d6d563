"""Stand-alone casts to low-precision formats."""

from dataclasses import replace
from types import EllipsisType

import torch
from torch import Tensor

from moe_gg.formats import Format, Quantized
from moe_gg.kernels.cast import fallback, launcher
from moe_gg.kernels.plan import plan_groups, plan_groups_torch
from moe_gg.layers.checks import group_ends, kind_of
from moe_gg.recipe import Cast
from moe_gg.runtime.launch import cdiv
from moe_gg.runtime.op import Op
from moe_gg.runtime.target import resolve_backend
from moe_gg.runtime.tensors import plain


def quantize(
    x: Tensor,
    format: Format | str,
    *,
    axis: int = -1,
    sizes: Tensor | None = None,
    ends: Tensor | None = None,
    rounding: str = "nearest",
    hadamard: int | None = None,
    backend: str = "auto",
) -> Quantized:
    """Cast a matrix [M, K] or a stack of weights [G, N, K], with blocks along `axis`, one of the last two.

    `sizes` or `ends` splits a matrix's rows into groups. No scale spans two groups, or two weights of a
    stack. `rounding="stochastic"` draws from torch's generator. `hadamard` is the size of a random Hadamard
    transform along the axis, applied first. The result has no gradient.
    """
    _check_input(x)
    if axis not in (-1, -2, x.ndim - 1, x.ndim - 2):
        raise ValueError(f"axis must be one of the last two of shape {tuple(x.shape)}; got {axis!r}")
    last = axis in (-1, x.ndim - 1)
    cast = Cast(Format.load(format), rounding, hadamard)
    return _quantize(x, cast, sizes, ends, last, not last, backend)[0]


def quantize_both(
    x: Tensor,
    format: Format | str,
    *,
    sizes: Tensor | None = None,
    ends: Tensor | None = None,
    rounding: str = "nearest",
    hadamard: int | None = None,
    backend: str = "auto",
) -> tuple[Quantized, Quantized]:
    """Returns what `quantize` gives along the last axis and along the one before, each with its own noise.

    A matrix whose blocks are not square is read once for both.
    """
    _check_input(x)
    cast = Cast(Format.load(format), rounding, hadamard)
    rows, columns = _quantize(x, cast, sizes, ends, True, True, backend)
    return rows, columns


def _check_input(x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.element_size() == 1:
        raise TypeError(f"x must be a floating-point tensor of 16 bits or more; got {kind_of(x)}")
    if x.ndim not in (2, 3):
        raise ValueError(f"x must be a matrix [M, K] or a stack [G, N, K]; got shape {tuple(x.shape)}")


def _quantize(
    x: Tensor, cast: Cast, sizes: Tensor | None, ends: Tensor | None, rows: bool, columns: bool, backend: str
) -> list[Quantized]:
    if sizes is not None or ends is not None:
        if x.ndim == 3:
            raise ValueError(
                "sizes and ends split the rows of a matrix; a stack is grouped by its first axis"
            )
        if cast.format.block_rows > 1:
            raise ValueError(f"blocks of {cast.format.block} are for weights, and cannot be cut into groups")
        ends = group_ends(sizes, ends, x.shape[0], x.device)
    backend, grouped, x = resolve_backend(backend, x), ends is not None, plain("x", x.detach())
    seeds = torch.randint(2**62, (2,), device=x.device) if cast.stochastic else None
    ends = x.new_full((1,), x.shape[-2], dtype=torch.int32) if ends is None else ends
    parts = _CAST(backend, x, ends, seeds, cast, (grouped, rows, columns))

    ends = parts[-1] if grouped else None
    axes = [-1] * rows + [0 if x.ndim == 2 else -2] * columns
    results = []
    for i, axis in enumerate(axes):
        data, scale, factor = parts[3 * i : 3 * i + 3]
        results.append(Quantized(data, scale, factor, cast.format, tuple(x.shape), axis, ends, cast.hadamard))
    return results


def _cast(
    x: Tensor, ends: Tensor, seeds: Tensor | None, cast: Cast, options: tuple[bool, ...], kernels: bool = True
) -> list[Tensor | None]:
    """Returns the data, scale and global scale of each cast and then, if x is grouped, the plan's ends."""
    (grouped, rows, columns), seed = options, (None, None) if seeds is None else (seeds[:1], seeds[1:])
    if x.ndim == 3 or cast.format.block_rows > 1:
        cast_weight = launcher.cast_weight if kernels else fallback.cast_weight_torch
        stack = x if x.ndim == 3 else x[None]
        casts = [cast_weight(stack, cast, seed=seed[0])] if rows else []
        casts += [cast_weight(stack.mT, cast, seed=seed[1]).mT] if columns else []
        return [part for q in casts for part in _parts(q, ... if x.ndim == 3 else 0)]

    plan = (plan_groups if kernels else plan_groups_torch)(ends, x.shape[0])
    cast_rows = launcher.cast_rows if kernels else fallback.cast_rows_torch
    both = cast_rows(x, plan, cast if rows else None, cast if columns else None, seed=seed[0])
    casts = [q for q in both if q is not None]
    if not grouped:
        return [part for q in casts for part in _parts(_unpadded(q), ...)]
    for q in casts if kernels else ():
        launcher.zero_undefined(q, plan)
    return [part for q in casts for part in _parts(q, ...)] + [plan.ends.clone()]


def _cast_torch(
    x: Tensor, ends: Tensor, seeds: Tensor | None, cast: Cast, options: tuple[bool, ...]
) -> list[Tensor | None]:
    return _cast(x, ends, seeds, cast, options, kernels=False)


_CAST = Op(_cast, _cast_torch, fake=_cast_torch)  # the fallbacks lay out their results as the kernels do


def _unpadded(q: Quantized) -> Quantized:
    """Turns the cast of a single group into the cast of a plain matrix."""
    q = replace(q, ends=None)
    if q.axis == -1:
        return q
    assert q.scale is not None
    blocks = cdiv(q.length, q.format.span) if q.format.span else 1
    return replace(q, data=q.data[: cdiv(q.length, q.format.packing)], scale=q.scale[:blocks])


def _parts(q: Quantized, index: int | EllipsisType) -> list[Tensor | None]:
    assert q.scale is not None
    return [q.data[index], q.scale[index], q.global_scale]
