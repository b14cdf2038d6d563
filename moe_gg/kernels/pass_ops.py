"""The two passes on the Triton steps: replayed in eager mode, and each one registered op under tracing.

`forward` and `backward` take and give what their namesakes in `passes.py` do, less the steps.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels import passes, replay
from moe_gg.kernels.boundary import flatten, unflatten
from moe_gg.kernels.passes import Inputs, Settings, Wanted
from moe_gg.kernels.plan import max_tiles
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
) -> list[Tensor]:
    if is_traced(inputs.x):
        return _forward_op(*_flatten_call(settings, inputs, seeds), index, num_rows, keep)
    return replay.run(_forward, settings, *inputs, seeds, index, num_rows, keep)


def backward(
    settings: Settings, inputs: Inputs, seeds: Tensor | None, saved: list[Tensor], d_out: Tensor, wanted: Wanted
) -> list[Tensor | None]:
    if not is_traced(d_out):
        return replay.run(_backward, settings, *inputs, seeds, *saved, d_out, wanted)
    dtypes = [_DTYPES.index(dtype) for dtype in wanted[:6]]
    gradients = iter(_backward_op(*_flatten_call(settings, inputs, seeds), saved, d_out, dtypes, [*wanted[6:]]))
    return [next(gradients) if dtype else None for dtype in dtypes]


def _forward(settings: Settings, *args: Any) -> list[Tensor]:
    return passes.forward(TRITON, settings, Inputs(*args[:6]), *args[6:])


def _backward(settings: Settings, *args: Any) -> list[Tensor | None]:
    return passes.backward(TRITON, settings, Inputs(*args[:6]), args[6], [*args[7:-2]], *args[-2:])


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
    return replay.run(_forward, settings, *inputs, seeds, *args[-3:])


@_forward_op.register_fake
def _(*args: Any) -> list[Tensor]:
    (settings, (x, _, w_up, w_down, _, _), _), (index, num_rows, keep) = _unflatten_call(args), args[-3:]
    out = x.new_empty(x.shape[0], (w_up if w_down is None else w_down).shape[1], dtype=settings.out_dtype)
    h = [] if w_down is None else [x.new_empty(num_rows, w_up.shape[1], dtype=settings.dtype)]
    shapes: list[Any] = [(w_up.shape[0], 4), (max_tiles(num_rows, w_up.shape[0]), 4)]
    if index.ndim == 2:
        shapes += [num_rows, num_rows, index.numel()]
    return [out, *h, *(index.new_empty(shape, dtype=torch.int32) for shape in shapes)] if keep else [out]


@_op("backward", "Tensor[] saved, Tensor d_out, int[] dtypes, bool[] transposed")
def _backward_op(*args: Any) -> list[Tensor]:
    settings, inputs, seeds = _unflatten_call(args)
    gradients = replay.run(_backward, settings, *inputs, seeds, *args[-4], args[-3], _wanted(*args[-2:]))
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
