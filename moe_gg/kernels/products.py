"""The layer's products on unquantised operands, each with its epilogue, and their twins.

`w` is [G, N, K] with any strides. `gather` reads an operand's rows through `plan.tokens`. `scale`, fp32
[G], multiplies a group's product. Rows that belong to no group are neither read nor written.
"""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.kernels import epilogues, hopper, main_loops
from moe_gg.kernels.activations import activate_backward_torch, activate_torch, backward_buffers
from moe_gg.kernels.epilogues import Buffers, Epilogue
from moe_gg.kernels.plan import Plan, row_groups
from moe_gg.kernels.runtime import wide
from moe_gg.kernels.torch_products import contraction_product, rows_product


def _loops(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> ModuleType:
    """Gluon's main loops where they apply, and otherwise the plain ones."""
    gluon = hopper.module("main_loops", a.device)
    return gluon if gluon and gluon.accepts(a, b, out_dtype) else main_loops


def _rows(a: Tensor, plan: Plan, gather: bool) -> tuple[int, Tensor | None]:
    return (plan.tokens.shape[0], plan.tokens) if gather and plan.tokens is not None else (a.shape[0], None)


def _dense(t: Tensor | None) -> Tensor | None:
    return None if t is None else t.contiguous()


def multiply(
    a: Tensor, w: Tensor, plan: Plan, *, gather: bool = False, bias: Tensor | None = None,
    scale: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """`a @ w[g].T + bias[g]`, [M, N]."""
    M, tokens = _rows(a, plan, gather)
    y = a.new_empty(M, w.shape[1], dtype=out_dtype)
    epilogue = Epilogue(epilogues.store, Buffers(w.shape[1], y, bias=_dense(bias)))
    _loops(a, w, y.dtype).ragged_rows(a, tokens, w, scale, plan, epilogue)
    return y


def multiply_activate(
    x: Tensor, w: Tensor, plan: Plan, activation: Activation, *, keep: bool, gather: bool = False,
    bias: Tensor | None = None, scale: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, Tensor]:  # fmt: skip
    """The product h, if it is to be kept, and its activation."""
    M, tokens = _rows(x, plan, gather)
    h = x.new_empty(M, w.shape[1], dtype=out_dtype) if keep else None
    a = x.new_empty(M, w.shape[1] // (1 + activation.gated), dtype=out_dtype)
    epilogue = Epilogue(epilogues.activate, Buffers(a.shape[1], h, a, _dense(bias)), activation)
    _loops(x, w, a.dtype).ragged_rows(x, tokens, w, scale, plan, epilogue)
    return h, a


def multiply_activate_backward(
    dy: Tensor, w: Tensor, plan: Plan, activation: Activation, h: Tensor, p: Tensor | None, *,
    gather: bool = False, scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """With `da = dy @ w[g].T` and the router's weights p: dh, p * a, and partial sums of dp, by row."""
    loops = _loops(dy, w, h.dtype)
    io = backward_buffers(h, p, plan, w.shape[1], loops.backward_columns(dy, w.shape[1]))
    assert io.y is not None and io.a is not None
    loops.ragged_rows(
        dy, _rows(dy, plan, gather)[1], w, scale, plan, Epilogue(epilogues.activate_backward, io, activation)
    )
    return io.y, io.a, io.dp


def weight_gradient(
    dy: Tensor, x: Tensor, plan: Plan, *, gather: tuple[bool, bool] = (False, False),
    scale: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """`dy[rows of g].T @ x[rows of g]`, [G, N, K]; zero for an empty group.

    As under autocast, a wider `out_dtype` may hold values rounded to the operands' dtype.
    """
    dw = x.new_empty(plan.groups.shape[0], dy.shape[1], x.shape[1], dtype=out_dtype)
    _loops(dy, x, x.dtype).ragged_contraction(dy, x, scale, plan, dw, gather)
    return dw


def multiply_torch(
    a: Tensor, w: Tensor | Quantized, plan: Plan, *, gather: bool = False, bias: Tensor | None = None,
    scale: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    a, out_dtype = a[plan.tokens] if gather else a, out_dtype or a.dtype
    a = a if out_dtype == a.dtype else wide(a)  # `_grouped_mm` would round to its operands' dtype
    if bias is not None and scale is None and a.element_size() == 2 and isinstance(w, Tensor):
        # As one more column the bias is added before rounding, which keeps a ReLU's sign right.
        a, w, bias = F.pad(a, (0, 1), value=1), torch.cat([w, bias[..., None].to(w.dtype)], 2), None
    y = rows_product(a, w, plan.groups[:, 1].contiguous())
    if scale is not None:
        y = y * scale[row_groups(plan, y.shape[0])[0], None]
    if bias is not None:
        y = y + bias[row_groups(plan, y.shape[0])[0]]
    return y.to(out_dtype).contiguous()


def multiply_activate_torch(
    x: Tensor, w: Tensor, plan: Plan, activation: Activation, *, keep: bool, gather: bool = False,
    bias: Tensor | None = None, scale: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, Tensor]:  # fmt: skip
    h = multiply_torch(x, w, plan, gather=gather, bias=bias, scale=scale, out_dtype=out_dtype)
    return h if keep else None, activate_torch(h, plan, activation)


def multiply_activate_backward_torch(
    dy: Tensor, w: Tensor, plan: Plan, activation: Activation, h: Tensor, p: Tensor | None, *,
    gather: bool = False, scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    da = multiply_torch(dy, w, plan, gather=gather, scale=scale, out_dtype=h.dtype)
    return activate_backward_torch(da, plan, activation, h, p)


def weight_gradient_torch(
    dy: Tensor, x: Tensor, plan: Plan, *, gather: tuple[bool, bool] = (False, False),
    scale: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    dy, x = dy[plan.tokens] if gather[0] else dy, x[plan.tokens] if gather[1] else x
    dw = contraction_product(dy, x, plan.groups[:, 1].contiguous())
    if scale is not None:
        dw = dw * scale[:, None, None]
    return torch.where((plan.groups[:, 1] > plan.groups[:, 0])[:, None, None], dw, 0).to(out_dtype or x.dtype)
