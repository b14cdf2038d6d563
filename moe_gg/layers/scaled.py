"""Grouped products of operands that are already quantised."""

from typing import Any

import torch
from torch import Tensor

from moe_gg.backends import KERNEL_FLOATS, compiled, resolve_backend
from moe_gg.formats import Quantized
from moe_gg.kernels import replay, scaled
from moe_gg.kernels.boundary import flatten, plain_operand, unflatten
from moe_gg.kernels.combine import zero_tail, zero_tail_torch
from moe_gg.kernels.plan import TILE_ROWS, group_ends, max_tiles, plan_groups, plan_groups_torch
from moe_gg.kernels.runtime import cdiv, is_readable, is_traced, kind_of


def scaled_grouped_gemm(
    x_q: Quantized | Tensor,
    w_q: Quantized | Tensor,
    *,
    sizes: Tensor | None = None,
    ends: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str = "auto",
) -> Tensor:
    """Each group of the rows of x_q [M, K] times its w_q [G, N, K], transposed: [M, N]. Later rows give 0.

    One operand may be a plain tensor. w_q may be one [N, K] for all groups, or the `.mT` of a cast. The
    groups default to those that x_q was cast with. There is no gradient: `grouped_gemm` has one.
    """
    x_q, w_q = plain_operand("x_q", x_q), plain_operand("w_q", w_q)
    _check_operands({"x_q": x_q, "w_q": w_q}, out_dtype)
    if x_q.ndim != 2 or w_q.ndim not in (2, 3) or x_q.shape[1] != w_q.shape[-1]:
        raise ValueError(
            f"x_q must be [M, K] and w_q [G, N, K]; got {tuple(x_q.shape)} and {tuple(w_q.shape)}"
        )
    if isinstance(x_q, Quantized) and x_q.axis != -1:
        raise ValueError(f"x_q must be cast along the contracted axis, axis=-1; got axis={x_q.axis}")
    if isinstance(w_q, Quantized) and w_q.ends is not None:
        raise ValueError("w_q was cast as grouped rows; cast it as [G, N, K], without sizes or ends")
    if isinstance(w_q, Quantized) and w_q.hadamard and w_q.axis != -1:
        raise ValueError("w_q's Hadamard transform is not along the contracted axis, so it would not cancel")

    cast_with = x_q.ends if isinstance(x_q, Quantized) else None
    given = cast_with if sizes is None and ends is None else ends
    ends = group_ends(sizes, given, x_q.shape[0], x_q.device)
    if cast_with is not None:
        _check_same_groups(cast_with, ends, "x_q was cast with other groups than the ones given")
    if w_q.ndim == 3 and w_q.shape[0] != ends.shape[0]:
        raise ValueError(f"w_q holds {w_q.shape[0]} groups, but the rows are in {ends.shape[0]}")
    return _run(x_q, w_q, ends, False, out_dtype, backend)


def scaled_grouped_wgrad(
    dy_q: Quantized | Tensor,
    x_q: Quantized | Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str = "auto",
) -> Tensor:
    """Each group's rows of dy_q [M, N], transposed, times its rows of x_q [M, K]: [G, N, K].

    Both are cast with `axis=0` and the same groups, or one is a plain tensor. An empty group gives 0.
    """
    dy_q, x_q = plain_operand("dy_q", dy_q), plain_operand("x_q", x_q)
    operands = {"dy_q": dy_q, "x_q": x_q}
    _check_operands(operands, out_dtype)
    if dy_q.ndim != 2 or x_q.ndim != 2 or dy_q.shape[0] != x_q.shape[0]:
        raise ValueError(
            f"dy_q must be [M, N] and x_q [M, K]; got {tuple(dy_q.shape)} and {tuple(x_q.shape)}"
        )
    groups = []
    for name, q in operands.items():
        if isinstance(q, Quantized):
            if q.axis == -1 or q.ends is None:
                raise ValueError(f"{name} must be cast along each group's rows: axis=0, with sizes or ends")
            groups.append(q.ends)
    _check_same_groups(groups[0], groups[-1], "dy_q and x_q were cast with different groups")
    return _run(dy_q, x_q, group_ends(None, groups[0], x_q.shape[0], x_q.device), True, out_dtype, backend)


def _check_operands(operands: dict[str, Quantized | Tensor], out_dtype: torch.dtype) -> None:
    for name, t in operands.items():
        if isinstance(t, Quantized):
            check_storage(name, t)
        elif not isinstance(t, Tensor) or t.dtype not in KERNEL_FLOATS:
            raise TypeError(
                f"{name} must come from quantize, or be a bf16, fp16 or fp32 tensor; got {kind_of(t)}"
            )
        elif t.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which this product does not give: detach it, or use "
                "grouped_gemm, which takes quantised weights too"
            )
    (left, a), (right, b) = operands.items()
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        raise TypeError(f"neither {left} nor {right} is quantised: use grouped_gemm for plain tensors")
    if a.device != b.device:
        raise ValueError(f"{left} is on {a.device}, but {right} is on {b.device}")
    if _transform(a) != _transform(b):
        raise ValueError(
            f"a Hadamard transform cancels only if both operands have the same; {left} has {_transform(a)}, "
            f"and {right} has {_transform(b)}"
        )
    if out_dtype not in KERNEL_FLOATS:
        raise TypeError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32; got {out_dtype}")


def _transform(t: Quantized | Tensor) -> str:
    return f"size {t.hadamard}, seed {t.hadamard_seed}" if isinstance(t, Quantized) and t.hadamard else "none"


def _check_same_groups(a: Tensor, b: Tensor, problem: str) -> None:
    if a is b:
        return
    if a.shape != b.shape:
        raise ValueError(f"{problem}: {a.shape[0]} groups and {b.shape[0]}")
    if not is_readable(a):
        torch._assert_async((a == b).all(), f"moe_gg: {problem}")
    elif (a != b).any():
        raise ValueError(f"{problem}: they end at {a.tolist()} and at {b.tolist()}")


def check_storage(name: str, q: Quantized) -> None:
    """Refuse a tensor whose parts disagree with its shape and format: kernels would read out of bounds."""
    if q.ndim not in (2, 3):
        raise ValueError(f"{name} must have 2 or 3 axes; got shape {tuple(q.shape)}")
    format, G = q.format, q.ends.shape[0] if q.ends is not None else q.shape[0] if q.ndim == 3 else 1
    lines, columns = q.shape[-2 if q.axis == -1 else -1], q.axis != -1 and q.ends is not None
    length = TILE_ROWS * max_tiles(q.shape[0], G) if columns else q.length
    blocks = cdiv(length, format.span) if format.span else G if columns else 1
    parts = {
        "data": (q.data, format.dtype, lines, cdiv(length, format.packing)),
        "scale": (q.scale, format.scale_dtype, cdiv(lines, format.lines), blocks),
    }
    for part, (t, dtype, across, along) in parts.items():
        shape = (*q.shape[:-2], across, along) if q.axis == -1 else (*q.shape[:-2], along, across)
        if t is None or t.dtype != dtype or tuple(t.shape) != shape or t.device != q.device:
            found = None if t is None else f"{t.dtype} {tuple(t.shape)} on {t.device}"
            raise ValueError(f"{name}.{part} must be {dtype} {shape} on {q.device} for {format}; got {found}")
    factor = q.global_scale
    if factor is not None and (factor.dtype != torch.float32 or factor.shape not in ((1,), (G,))):
        raise ValueError(
            f"{name}.global_scale must be torch.float32 ({G},); got {factor.dtype} {tuple(factor.shape)}"
        )
    for part, t in ("global_scale", factor), ("ends", q.ends):
        if t is not None and t.device != q.device:
            raise ValueError(f"{name}.{part} is on {t.device}, but {name}.data is on {q.device}")


def _run(
    left: Quantized | Tensor,
    right: Quantized | Tensor,
    ends: Tensor,
    wgrad: bool,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    like = left if isinstance(left, Tensor) else left.data
    backend = resolve_backend(backend, like)
    if backend == "triton" and is_traced(like):
        return _scaled_product(*flatten(left), *flatten(right), ends, wgrad, dtype)
    if backend == "triton":
        return replay.run(_launch, left, right, ends, wgrad, dtype)
    twin = _wgrad_torch if wgrad else _rows_torch
    return (compiled(twin) if backend == "inductor" else twin)(left, right, ends, dtype)


def _launch(
    a: Quantized | Tensor, b: Quantized | Tensor, ends: Tensor, wgrad: bool, dtype: torch.dtype
) -> Tensor:
    plan = plan_groups(ends, a.shape[0])
    if wgrad:
        return scaled.scaled_wgrad(a, b, plan, out_dtype=dtype)
    return zero_tail(scaled.scaled_rows(a, b, plan, out_dtype=dtype), plan)


def _rows_torch(x: Quantized | Tensor, w: Quantized | Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    plan = plan_groups_torch(ends, x.shape[0])
    return zero_tail_torch(scaled.scaled_rows_torch(x, w, plan, out_dtype=dtype), plan)


def _wgrad_torch(dy: Quantized | Tensor, x: Quantized | Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    return scaled.scaled_wgrad_torch(dy, x, plan_groups_torch(ends, x.shape[0]), out_dtype=dtype)


@torch.library.custom_op("moe_gg::scaled_product", mutates_args=())
def _scaled_product(
    left: list[Tensor], left_numbers: list[int], left_spec: str,
    right: list[Tensor], right_numbers: list[int], right_spec: str,
    ends: Tensor, wgrad: bool, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    a = unflatten(left, left_numbers, left_spec, ends)
    b = unflatten(right, right_numbers, right_spec, ends if wgrad else None)
    return replay.run(_launch, a, b, ends, wgrad, dtype)


@_scaled_product.register_fake
def _(*args: Any) -> Tensor:
    a, b, (ends, wgrad, dtype) = unflatten(*args[:3]).shape, unflatten(*args[3:6]).shape, args[6:]
    return ends.new_empty((ends.shape[0], a[1], b[1]) if wgrad else (a[0], b[-2]), dtype=dtype)
