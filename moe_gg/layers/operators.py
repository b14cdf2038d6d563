"""The static, dynamic and jagged operators: their checks, registered ops and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_gg.kernels.operators import dynamic, jagged, static
from moe_gg.layers import checks
from moe_gg.runtime.op import Op
from moe_gg.runtime.target import resolve_backend
from moe_gg.runtime.tensors import is_plain, is_readable, is_traced, plain


def _all_plain(tensors: Sequence[Tensor], name: Callable[[int], str]) -> list[Tensor]:
    """Applies `plain` to each tensor. A list can be long, so a name is made only where it may be needed."""
    return [t if is_plain(t) else plain(name(index), t) for index, t in enumerate(tensors)]


def _operands(tensors: Sequence[Tensor], rank: int, name: Callable[[int], str]) -> Sequence[Tensor]:
    """Applies autocast as `F.linear` does, and checks for float tensors of one rank, device and dtype."""
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.itemsize == 1:
            checks.check_float(name(index), tensor)
    tensors, device = _all_plain(tensors, name), tensors[0].device
    if wanted := checks.autocast_dtype(tensors[0]):
        tensors = [tensor if tensor.dtype == torch.float64 else tensor.to(wanted) for tensor in tensors]
    dtype = tensors[0].dtype
    for index, tensor in enumerate(tensors):
        if tensor.ndim != rank:
            raise ValueError(f"{name(index)} must have {rank} dimensions; got shape {tuple(tensor.shape)}")
        if tensor.dtype != dtype:
            raise TypeError(f"{name(index)} is {tensor.dtype}, but {name(0)} is {dtype}")
        if tensor.device != device:
            raise ValueError(f"{name(index)} is on {tensor.device}, but {name(0)} is on {device}")
    return tensors


def _vector(name: str, given: Tensor, device: torch.device) -> Tensor:
    if (given := checks.indices(name, given, device)).ndim != 1:
        raise ValueError(f"{name} must have one dimension; got shape {tuple(given.shape)}")
    return given


def _static_gradients(
    tensors: Sequence[Tensor], dys: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    """Returns the operands' gradients. Like `tensors` and `needs`, the list has the xs and then the ws."""
    count, dys = len(dys), _all_plain(dys, "the gradient of result {}".format)
    tensors = _all_plain(tensors, "saved operand {}".format)
    dgrads = [(dys[i], tensors[count + i].T) for i in range(count) if needs[i]]
    wgrads = [(dys[i].T, tensors[i].T) for i in range(count) if needs[count + i]]
    grads: list[Tensor] = []
    for pairs in filter(None, (dgrads, wgrads)):  # a launch is fastest when its operands are laid out alike
        grads += _static_kernel([left for left, _ in pairs], [right for _, right in pairs])
    return [grads.pop(0) if need else None for need in needs]


_STATIC = Op(
    static.static_gemms,
    static.static_gemms_torch,
    fake=lambda xs, ws: [x.new_empty(x.shape[0], w.shape[0]) for x, w in zip(xs, ws, strict=True)],
    flops=lambda xs, ws: sum(2 * x.shape[0] * w.numel() for x, w in zip(xs, ws, strict=True)),
    gradients=lambda args, dys, needs: _static_gradients([*args[0], *args[1]], dys, needs),
)


class _Static(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        count = len(tensors) // 2
        return tuple(static.static_gemms(tensors[:count], tensors[count:]))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(_static_gradients(ctx.saved_tensors, dys, ctx.needs_input_grad))


def _static_kernel(xs: Sequence[Tensor], ws: Sequence[Tensor]) -> Sequence[Tensor]:
    """Uses the registered op only in a trace: dispatching a long list takes longer than multiplying it."""
    if is_traced(xs[0]):
        return _STATIC.registered(xs, ws)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*xs, *ws)):
        return _Static.apply(*xs, *ws)
    return static.static_gemms(xs, ws)


def grouped_gemm_static(xs: Sequence[Tensor], ws: Sequence[Tensor], *, backend: str = "auto") -> list[Tensor]:
    """Multiplies each x [M, K] by its w [N, K], transposed, in one launch. Each pair has its own shapes."""
    for name, tensors in ("xs", xs), ("ws", ws):
        if not isinstance(tensors, list | tuple):
            raise TypeError(f"{name} must be a list or tuple of matrices; got {type(tensors)}")
    count = len(xs)
    if len(ws) != count:
        raise ValueError(f"xs and ws must be equally long; got {count} and {len(ws)} matrices")
    if not count:
        return []
    tensors = _operands([*xs, *ws], 2, lambda i: f"xs[{i}]" if i < count else f"ws[{i - count}]")
    xs, ws = tensors[:count], tensors[count:]
    for i, (x, w) in enumerate(zip(xs, ws, strict=True)):
        if x.shape[1] != w.shape[1]:
            raise ValueError(
                f"xs[{i}] [M, K] and ws[{i}] [N, K] differ in K: {tuple(x.shape)}, {tuple(w.shape)}"
            )
    backend = resolve_backend(backend, xs[0])
    return list(_static_kernel(xs, ws) if backend == "triton" else _STATIC(backend, xs, ws))


def _dynamic_gradients(
    args: tuple[Tensor, Tensor, Tensor], dy: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    x, w, valid_rows = args
    dx = _DYNAMIC.registered(dy, w.mT, valid_rows) if needs[0] else None
    return [dx, _DYNAMIC_WGRAD.registered(dy, x, valid_rows) if needs[1] else None, None]


_DYNAMIC: Op = Op(
    dynamic.padded_gemm,
    dynamic.padded_gemm_torch,
    fake=lambda x, w, _: x.new_empty(*x.shape[:2], w.shape[1]),
    flops=lambda x, w, _: 2 * x.numel() * w.shape[1],
    gradients=_dynamic_gradients,
)
_DYNAMIC_WGRAD = Op(
    dynamic.padded_wgrad,
    fake=lambda dy, x, _: x.new_empty(x.shape[0], dy.shape[2], x.shape[2]),
    flops=lambda dy, x, _: 2 * dy.numel() * x.shape[2],
)


def grouped_gemm_dynamic(x: Tensor, w: Tensor, valid_rows: Tensor, *, backend: str = "auto") -> Tensor:
    """Multiplies the first `valid_rows[g]` rows of each x[g] [M, K] by w[g] [N, K], to [G, M, N].

    Later rows may hold anything, and give zeros.
    """
    x, w = _operands((x, w), 3, ("x", "w").__getitem__)
    valid_rows = _vector("valid_rows", valid_rows, x.device)
    if x.shape[0] != w.shape[0] or x.shape[2] != w.shape[2]:
        raise ValueError(f"x [G, M, K] and w [G, N, K] differ in G or K: {tuple(x.shape)}, {tuple(w.shape)}")
    if valid_rows.shape[0] != x.shape[0]:
        raise ValueError(f"valid_rows has {valid_rows.shape[0]} counts, but x has {x.shape[0]} groups")
    if is_readable(valid_rows) and ((valid_rows < 0) | (valid_rows > x.shape[1])).any():
        raise ValueError(f"valid_rows must be counts from 0 to {x.shape[1]}; got {valid_rows.tolist()}")
    return _DYNAMIC(resolve_backend(backend, x), x, w, valid_rows)


def _jagged_layout(dout: Tensor, v: Tensor, a: Tensor, offsets: Tensor, *needs: bool) -> list[Tensor | None]:
    return [t.new_empty(t.shape) if needed else None for t, needed in zip((v, a), needs, strict=True)]


_JAGGED_BACKWARD = Op(jagged.jagged_backward, fake=_jagged_layout)
_JAGGED = Op(
    jagged.jagged_forward,
    jagged.jagged_forward_torch,
    fake=lambda v, a, offsets: v.new_empty(v.shape[0], jagged.head_shape(v, a, offsets)[1]),
    gradients=lambda args, dout, needs: [*_JAGGED_BACKWARD.registered(dout, *args, *needs[:2]), None],
)


def batched_dense_vec_jagged_2d_mul(
    v: Tensor, a: Tensor, offsets: Tensor, *, backend: str = "auto"
) -> Tensor:
    """Multiplies each row of v [B * H, max_L] by its segment and head of a [total_L, H * D], to [B * H, D].

    Segment b is rows `offsets[b]` to `offsets[b + 1]` of `a`, cut off after max_L.
    """
    v, a = _operands((v, a), 2, ("v", "a").__getitem__)
    offsets = _vector("offsets", offsets, v.device)
    segments, heads = offsets.shape[0] - 1, jagged.head_shape(v, a, offsets)[0]
    if segments * heads != v.shape[0]:
        raise ValueError(
            f"v must have B * H rows and offsets B + 1 entries; got {v.shape[0]} and {segments + 1}"
        )
    if a.shape[1] % heads:
        raise ValueError(f"a has {a.shape[1]} columns, which the {heads} heads of v do not divide")
    if is_readable(offsets) and (offsets[0] != 0 or (offsets.diff() < 0).any() or offsets[-1] > len(a)):
        raise ValueError(f"offsets must rise from 0 to at most the {len(a)} rows of a; got {offsets}")
    return _JAGGED(resolve_backend(backend, v), v, a, offsets)
