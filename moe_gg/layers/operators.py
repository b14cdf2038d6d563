"""The static, dynamic and jagged operators: their checks, registered ops and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_gg.backends import FLOATS, compiled, resolve_backend
from moe_gg.kernels import dynamic, jagged, static
from moe_gg.kernels.runtime import is_plain, is_readable, is_traced, kind_of, plain


def _all_plain(tensors: Sequence[Tensor], name: Callable[[int], str]) -> list[Tensor]:
    """A list can be long, so a name is made only where it may be needed."""
    return [t if is_plain(t) else plain(name(index), t) for index, t in enumerate(tensors)]


def _operands(tensors: Sequence[Tensor], rank: int, name: Callable[[int], str]) -> Sequence[Tensor]:
    """Float tensors of one rank, device and dtype, after autocast has had its say as in `F.linear`."""
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
            raise TypeError(f"{name(index)} must be a bf16, fp16, fp32 or fp64 tensor; got {kind_of(tensor)}")
    tensors, device = _all_plain(tensors, name), tensors[0].device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        wanted = torch.get_autocast_dtype(device.type)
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


def _indices(name: str, indices: Tensor, device: torch.device) -> Tensor:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor; got {kind_of(indices)}")
    if indices.ndim != 1:
        raise ValueError(f"{name} must have one dimension; got shape {tuple(indices.shape)}")
    if indices.device != device:
        raise ValueError(f"{name} is on {indices.device}, but the data is on {device}")
    return plain(name, indices)


def _choose(
    backend: str, like: Tensor, kernel: Callable[..., Any], twin: Callable[..., Any]
) -> Callable[..., Any]:
    backend = resolve_backend(backend, like)
    return kernel if backend == "triton" else twin if backend == "torch" else compiled(twin)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


@torch.library.custom_op("moe_gg::static_products", mutates_args=())
def _static_op(xs: list[Tensor], ws: list[Tensor]) -> list[Tensor]:
    return static.static_products(xs, ws)


_static_op.register_fake(
    lambda xs, ws: [x.new_empty(x.shape[0], w.shape[0]) for x, w in zip(xs, ws, strict=True)]
)


def _static_gradients(tensors: Sequence[Tensor], dys: Sequence[Tensor], needs: Sequence[bool]) -> list[Any]:
    """`tensors`, `needs` and the result list all of the xs, then all of the ws."""
    count, dys = len(dys), _all_plain(dys, "the gradient of result {}".format)
    tensors = _all_plain(tensors, "saved operand {}".format)
    dgrads = [(dys[i], tensors[count + i].T) for i in range(count) if needs[i]]
    wgrads = [(dys[i].T, tensors[i].T) for i in range(count) if needs[count + i]]
    grads: list[Tensor] = []
    for pairs in filter(None, (dgrads, wgrads)):  # a launch is fastest when its operands are laid out alike
        grads += _static_kernel([left for left, _ in pairs], [right for _, right in pairs])
    return [grads.pop(0) if need else None for need in needs]


def _static_backward(ctx: Any, dys: list[Tensor]) -> tuple[list[Any], list[Any]]:
    needs_xs, needs_ws = ctx.needs_input_grad
    grads = _static_gradients(ctx.saved_tensors, dys, [*needs_xs, *needs_ws])
    return grads[: len(dys)], grads[len(dys) :]


_static_op.register_autograd(
    _static_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0], *inputs[1])
)


class _Static(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        count = len(tensors) // 2
        return tuple(static.static_products(tensors[:count], tensors[count:]))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(_static_gradients(ctx.saved_tensors, dys, ctx.needs_input_grad))


def _static_kernel(xs: Sequence[Tensor], ws: Sequence[Tensor]) -> Sequence[Tensor]:
    """Only a trace takes the op: dispatching a long list of tensors takes longer than multiplying them."""
    if is_traced(xs[0]):
        return _static_op(list(xs), list(ws))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*xs, *ws)):
        return _Static.apply(*xs, *ws)
    return static.static_products(xs, ws)


def grouped_gemm_static(xs: Sequence[Tensor], ws: Sequence[Tensor], *, backend: str = "auto") -> list[Tensor]:
    """`[x @ w.T for x, w in zip(xs, ws)]` in one launch. Each x [M, K] and w [N, K] has its own shape."""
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
    return list(_choose(backend, xs[0], _static_kernel, static.static_products_torch)(xs, ws))


_dynamic_op = torch.library.custom_op("moe_gg::padded_product", dynamic.padded_product, mutates_args=())
_dynamic_op.register_fake(lambda x, w, valid_rows: x.new_empty(*x.shape[:2], w.shape[1]))
_dynamic_wgrad_op = torch.library.custom_op(
    "moe_gg::padded_weight_gradient", dynamic.padded_weight_gradient, mutates_args=()
)
_dynamic_wgrad_op.register_fake(lambda dy, x, valid_rows: x.new_empty(x.shape[0], dy.shape[2], x.shape[2]))


def _dynamic_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, w, valid_rows = ctx.saved_tensors
    dx = _dynamic_op(dy, w.mT, valid_rows) if ctx.needs_input_grad[0] else None
    return dx, _dynamic_wgrad_op(dy, x, valid_rows) if ctx.needs_input_grad[1] else None, None


_dynamic_op.register_autograd(_dynamic_backward, setup_context=_save_inputs)


def grouped_gemm_dynamic(x: Tensor, w: Tensor, valid_rows: Tensor, *, backend: str = "auto") -> Tensor:
    """The first `valid_rows[g]` rows of each x[g] [M, K] times w[g] [N, K], as [G, M, N].

    Later rows may hold anything, and give zeros.
    """
    x, w = _operands((x, w), 3, ("x", "w").__getitem__)
    valid_rows = _indices("valid_rows", valid_rows, x.device)
    if x.shape[0] != w.shape[0] or x.shape[2] != w.shape[2]:
        raise ValueError(f"x [G, M, K] and w [G, N, K] differ in G or K: {tuple(x.shape)}, {tuple(w.shape)}")
    if valid_rows.shape[0] != x.shape[0]:
        raise ValueError(f"valid_rows has {valid_rows.shape[0]} counts, but x has {x.shape[0]} groups")
    if is_readable(valid_rows) and ((valid_rows < 0) | (valid_rows > x.shape[1])).any():
        raise ValueError(f"valid_rows must be counts from 0 to {x.shape[1]}; got {valid_rows.tolist()}")
    return _choose(backend, x, _dynamic_op, dynamic.padded_product_torch)(x, w, valid_rows)


_jagged_op = torch.library.custom_op("moe_gg::jagged_product", jagged.jagged_product, mutates_args=())
_jagged_op.register_fake(lambda v, a, offsets: v.new_empty(v.shape[0], jagged.head_shape(v, a, offsets)[1]))


@torch.library.custom_op("moe_gg::jagged_backward", mutates_args=())
def _jagged_backward_op(
    dout: Tensor, v: Tensor, a: Tensor, offsets: Tensor, needs: list[bool]
) -> list[Tensor]:
    return [grad for grad in jagged.jagged_backward(dout, v, a, offsets, *needs) if grad is not None]


@_jagged_backward_op.register_fake
def _(dout: Tensor, v: Tensor, a: Tensor, offsets: Tensor, needs: list[bool]) -> list[Tensor]:
    return [like.new_empty(like.shape) for like, need in zip((v, a), needs, strict=True) if need]


def _jagged_backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    grads = _jagged_backward_op(dout, *ctx.saved_tensors, list(ctx.needs_input_grad[:2]))
    return tuple(grads.pop(0) if need else None for need in ctx.needs_input_grad)


_jagged_op.register_autograd(_jagged_backward, setup_context=_save_inputs)


def batched_dense_vec_jagged_2d_mul(
    v: Tensor, a: Tensor, offsets: Tensor, *, backend: str = "auto"
) -> Tensor:
    """For each segment and head, a row of v [B * H, max_L] times that part of a [total_L, H * D]: [B * H, D].

    Segment b is rows `offsets[b]` to `offsets[b + 1]` of `a`, cut off after max_L.
    """
    v, a = _operands((v, a), 2, ("v", "a").__getitem__)
    offsets = _indices("offsets", offsets, v.device)
    segments, heads = offsets.shape[0] - 1, jagged.head_shape(v, a, offsets)[0]
    if segments * heads != v.shape[0]:
        raise ValueError(
            f"v must have B * H rows and offsets B + 1 entries; got {v.shape[0]} and {segments + 1}"
        )
    if a.shape[1] % heads:
        raise ValueError(f"a has {a.shape[1]} columns, which the {heads} heads of v do not divide")
    if is_readable(offsets) and (offsets[0] != 0 or (offsets.diff() < 0).any() or offsets[-1] > len(a)):
        raise ValueError(f"offsets must rise from 0 to at most the {len(a)} rows of a; got {offsets}")
    return _choose(backend, v, _jagged_op, jagged.jagged_product_torch)(v, a, offsets)
