"""The two passes on the Triton steps: replayed in eager mode, and each one registered op under tracing.

`forward` and `backward` take and give what their namesakes in `passes.py` do, less the steps, and with
the plan as its one buffer.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels import passes, replay
from moe_gg.kernels.boundary import flatten, unflatten
from moe_gg.kernels.passes import Inputs, Settings, Wanted
from moe_gg.kernels.plan import buffer_of, from_buffer, new_buffer
from moe_gg.kernels.runtime import is_traced
from moe_gg.kernels.steps import TRITON
from moe_gg.recipe import Recipe

_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)
_CALL = (
    "Tensor x, Tensor? p, Tensor[] w_up, SymInt[] up_shape, str up_coding, "
    "Tensor[] w_down, SymInt[] down_shape, str down_coding, Tensor? b_up, Tensor? b_down, Tensor? seeds, "
    "str recipe, str activation, ScalarType dtype, ScalarType out_dtype"
)


def forward(
    settings: Settings, inputs: Inputs, seeds: Tensor | None, index: Tensor, num_rows: int, keep: bool
) -> list[Any]:
    if not is_traced(inputs.x):
        return replay.run(_forward, settings, *inputs, seeds, index, num_rows, keep)
    out, *kept = _forward_op(*_flatten_call(settings, inputs, seeds), index, num_rows, keep)
    return [out, *[None] * (2 - len(kept)), *kept]


def backward(
    settings: Settings, inputs: Inputs, seeds: Tensor | None,
    d_out: Tensor, wanted: Wanted, h: Tensor | None, plan: Tensor,
) -> list[Tensor | None]:  # fmt: skip
    if not is_traced(d_out):
        return replay.run(_backward, settings, *inputs, seeds, d_out, wanted, h, plan)
    call, dtypes = _flatten_call(settings, inputs, seeds), [_DTYPES.index(dtype) for dtype in wanted[:6]]
    gradients = iter(_backward_op(*call, d_out, h, plan, dtypes, [*wanted[6:]]))
    return [next(gradients) if dtype else None for dtype in dtypes]


def _forward(settings: Settings, *args: Any) -> list[Tensor | None]:
    out, h, plan = passes.forward(TRITON, settings, Inputs(*args[:6]), *args[6:])
    return [out, h, buffer_of(plan) if args[-1] else None]


def _backward(settings: Settings, *args: Any) -> list[Tensor | None]:
    inputs, (seeds, d_out, wanted, h, buffer) = Inputs(*args[:6]), args[6:]
    sizes = (inputs.x if h is None else h).shape[0], None if inputs.p is None else inputs.p.numel()
    plan = from_buffer(buffer, inputs.w_up.shape[0], *sizes)
    return passes.backward(TRITON, settings, inputs, seeds, d_out, wanted, h, plan)


def _flatten_call(settings: Settings, inputs: Inputs, seeds: Tensor | None) -> tuple[Any, ...]:
    activation = "" if settings.activation is None else settings.activation._spec
    return (
        inputs.x, inputs.p, *flatten(inputs.w_up), *flatten(inputs.w_down), inputs.b_up, inputs.b_down, seeds,
        settings.recipe.spec, activation, settings.dtype, settings.out_dtype,
    )  # fmt: skip


def _unflatten_call(call: tuple[Any, ...]) -> tuple[Settings, Inputs, Tensor | None]:
    x, p, b_up, b_down, seeds, recipe, activation, dtype, out_dtype = *call[:2], *call[8:15]
    w_up, w_down = unflatten(*call[2:5]), unflatten(*call[5:8]) if activation else None
    settings = Settings(Recipe.from_spec(recipe), _activation(activation), dtype, out_dtype)
    return settings, Inputs(x, p, w_up, w_down, b_up, b_down), seeds


@functools.cache
def _activation(spec: str) -> Activation | None:
    return Activation._from_spec(spec) if spec else None


def _wanted(dtypes: list[int], transposed: list[bool]) -> Wanted:
    return Wanted._make([*(_DTYPES[i] for i in dtypes), *transposed])


def _op(name: str, arguments: str) -> Any:
    schema, tags = f"({_CALL}, {arguments}) -> Tensor[]", [torch.Tag.needs_exact_strides]
    return torch.library.custom_op(f"moe_gg::{name}", mutates_args=(), schema=schema, tags=tags)


@_op("forward", "Tensor index, SymInt num_rows, bool keep")
def _forward_op(*args: Any) -> list[Tensor]:
    settings, inputs, seeds = _unflatten_call(args)
    return [t for t in replay.run(_forward, settings, *inputs, seeds, *args[-3:]) if t is not None]


@_forward_op.register_fake
def _(*args: Any) -> list[Tensor]:
    (settings, (x, p, w_up, w_down, _, _), _), (index, num_rows, keep) = _unflatten_call(args), args[-3:]
    out = x.new_empty(x.shape[0], (w_up if w_down is None else w_down).shape[1], dtype=settings.out_dtype)
    h = [] if w_down is None else [x.new_empty(num_rows, w_up.shape[1], dtype=settings.dtype)]
    plan = new_buffer(index, w_up.shape[0], num_rows, None if p is None else p.numel())
    return [out, *h, plan] if keep else [out]


@_op("backward", "Tensor d_out, Tensor? h, Tensor plan, int[] dtypes, bool[] transposed")
def _backward_op(*args: Any) -> list[Tensor]:
    settings, inputs, seeds = _unflatten_call(args)
    gradients = replay.run(_backward, settings, *inputs, seeds, args[-5], _wanted(*args[-2:]), *args[-4:-2])
    return [gradient for gradient in gradients if gradient is not None]


@_backward_op.register_fake
def _(*args: Any) -> list[Tensor]:
    inputs, wanted = _unflatten_call(args)[1], _wanted(*args[-2:])
    gradients = []
    for name, t, dtype in zip(Inputs._fields, inputs, wanted[:6], strict=True):
        if dtype and t is not None:
            is_weight = name in ("w_up", "w_down")
            if is_weight and not (wanted.up_transposed if name == "w_up" else wanted.down_transposed):
                gradients.append(inputs.x.new_empty(t.mT.shape, dtype=dtype))
            else:
                gradient = inputs.x.new_empty(t.shape, dtype=dtype)
                gradients.append(gradient.mT if is_weight else gradient)
    return gradients
