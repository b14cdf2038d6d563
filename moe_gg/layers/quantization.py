"""Stand-alone casts to low-precision formats."""

from dataclasses import replace
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from moe_gg.backends import compiled, resolve_backend
from moe_gg.formats import Format, Quantized
from moe_gg.kernels import cast as steps
from moe_gg.kernels import replay
from moe_gg.kernels.plan import group_ends, plan_groups, plan_groups_torch
from moe_gg.kernels.runtime import cdiv, is_traced, kind_of, plain
from moe_gg.recipe import Cast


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
    """`quantize` along the last axis and along the one before it, each with its own noise.

    A matrix whose blocks are not square is read once for both.
    """
    _check_input(x)
    rows, columns = _quantize(
        x, Cast(Format.load(format), rounding, hadamard), sizes, ends, True, True, backend
    )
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
        if cast.format.lines > 1:
            raise ValueError(f"blocks of {cast.format.block} are for weights, and cannot be cut into groups")
        ends = group_ends(sizes, ends, x.shape[0], x.device)
    backend = resolve_backend(backend, x)
    seeds = torch.randint(2**62, (2,), device=x.device) if cast.stochastic else None
    options, grouped = (cast.format.spec, cast.rounding, cast.hadamard, rows, columns), ends is not None
    x = plain("x", x.detach())
    ends = x.new_full((1,), x.shape[-2], dtype=torch.int32) if ends is None else ends
    parts: Any
    if backend != "triton":
        run = compiled(_cast) if backend == "inductor" else _cast
        parts = run(x, ends, grouped, seeds, cast, rows, columns, True)
    elif is_traced(x):
        parts = _quantize_op(x, ends, grouped, seeds, *options)
    else:
        parts = replay.run(_cast, x, ends, grouped, seeds, cast, rows, columns, False)

    ends = parts[-1] if grouped else None
    axes = [-1] * rows + [0 if x.ndim == 2 else -2] * columns
    results = []
    for i, axis in enumerate(axes):
        data, scale, factor = parts[3 * i : 3 * i + 3]
        factor = factor if cast.headroom or cast.format.scale_rule == "nvfp4" else None
        results.append(Quantized(data, scale, factor, cast.format, tuple(x.shape), axis, ends, cast.hadamard))
    return results


def _cast(
    x: Tensor, ends: Tensor, grouped: bool, seeds: Tensor | None, cast: Cast, rows: bool, columns: bool,
    twins: bool,
) -> list[Tensor | None]:  # fmt: skip
    """Data, scale and global scale of each cast, then, if `grouped`, the plan's ends."""
    seed = (None, None) if seeds is None else (seeds[:1], seeds[1:])
    if x.ndim == 3 or cast.format.lines > 1:
        cast_weight = steps.cast_weight_torch if twins else steps.cast_weight
        stack = x if x.ndim == 3 else x[None]
        casts = [cast_weight(stack, cast, seed=seed[0])] if rows else []
        casts += [cast_weight(stack.mT, cast, seed=seed[1]).mT] if columns else []
        return [part for q in casts for part in _parts(q, ... if x.ndim == 3 else 0)]

    plan = (plan_groups_torch if twins else plan_groups)(ends, x.shape[0])
    cast_rows = steps.cast_rows_torch if twins else steps.cast_rows
    both = cast_rows(x, plan, cast if rows else None, cast if columns else None, seed=seed[0])
    casts = [q for q in both if q is not None]
    if not grouped:
        return [part for q in casts for part in _parts(_unpadded(q), ...)]
    if not twins:
        for q in casts:
            steps.zero_undefined(q, plan)
    return [part for q in casts for part in _parts(q, ...)] + [plan.groups[:, 1].clone()]


def _unpadded(q: Quantized) -> Quantized:
    """The cast of a single group as that of a plain matrix."""
    q = replace(q, ends=None)
    if q.axis == -1:
        return q
    assert q.scale is not None
    blocks = cdiv(q.length, q.format.span) if q.format.span else 1
    return replace(q, data=q.data[: cdiv(q.length, q.format.packing)], scale=q.scale[:blocks])


def _parts(q: Quantized, index: int | EllipsisType) -> list[Tensor | None]:
    assert q.scale is not None
    return [q.data[index], q.scale[index], q.global_scale]


def _filled(parts: list[Tensor | None], x: Tensor) -> list[Tensor]:
    """An op cannot return None."""
    return [x.new_empty(0, dtype=torch.float32) if part is None else part for part in parts]


@torch.library.custom_op("moe_gg::quantize", mutates_args=())
def _quantize_op(
    x: Tensor, ends: Tensor, grouped: bool, seeds: Tensor | None,
    format: str, rounding: str, hadamard: int | None, rows: bool, columns: bool,
) -> list[Tensor]:  # fmt: skip
    cast = Cast(Format.from_spec(format), rounding, hadamard)
    return _filled(_cast(x, ends, grouped, seeds, cast, rows, columns, False), x)


@_quantize_op.register_fake
def _(
    x: Tensor, ends: Tensor, grouped: bool, seeds: Tensor | None,
    format: str, rounding: str, hadamard: int | None, rows: bool, columns: bool,
) -> list[Tensor]:  # fmt: skip
    # The twins lay out their results as the kernels do.
    cast = Cast(Format.from_spec(format), rounding, hadamard)
    return _filled(_cast(x, ends, grouped, seeds, cast, rows, columns, True), x)
