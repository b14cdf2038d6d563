"""The plan and the two passes on the Triton steps, each as one registered op.

One op per pass, not per step, keeps the dispatcher's cost off small batches. `plan`, `forward` and
`backward` take what their namesakes in `passes.py` take, less the steps.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.kernels import hopper, passes, replay
from moe_gg.kernels.boundary import flatten, unflatten
from moe_gg.kernels.passes import Inputs, Settings, Wanted
from moe_gg.kernels.plan import Plan, max_tiles
from moe_gg.kernels.steps import TRITON
from moe_gg.recipe import Recipe

_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)
_PLAIN = (Tensor, torch.nn.Parameter)
_CALL = (
    "Tensor[] plan, Tensor x, Tensor? p, Tensor[] w_up, SymInt[] up_shape, str up_coding, "
    "Tensor[] w_down, SymInt[] down_shape, str down_coding, Tensor? b_up, Tensor? b_down, Tensor? seeds, "
    "str recipe, str activation, ScalarType dtype, ScalarType out_dtype"
)


def _op(name: str, schema: str) -> Callable[[Callable[..., list[Tensor]]], Any]:
    """Like `torch.library.custom_op`, without its checks on every call, which small batches would feel."""

    def register(function: Callable[..., list[Tensor]]) -> Any:
        torch.library.define(
            f"moe_gg::{name}", schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        )
        torch.library.impl(f"moe_gg::{name}", "default", function)
        return getattr(torch.ops.moe_gg, name).default

    return register


def is_traced(x: Tensor) -> bool:
    """Whether anything traces the ops that run on x. If not, a call skips the dispatcher."""
    return torch.compiler.is_compiling() or type(x) not in _PLAIN or torch._C._len_torch_dispatch_stack() > 0


def _run(
    function: Callable[..., Any],
    settings: Settings,
    plan: Plan,
    inputs: Inputs,
    *rest: Tensor | Wanted | bool | None,
) -> Any:
    """A pass on the Triton steps, replayed if one like it has run before."""
    device, activation = inputs.x.device, settings.activation and settings.activation._spec
    kind: list[Any] = [function, hopper.available(device), settings.recipe.spec, activation, *settings[2:]]
    tensors: list[Tensor | None] = [*plan]
    for value in *inputs, *rest:
        if value is None or isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, Quantized):
            tensors += value.data, value.scale, value.global_scale
            kind.append((len(tensors), value.format.spec, value.axis, value.hadamard, value.shape))
        else:
            kind.append(value)
    return replay.run(lambda: function(TRITON, settings, plan, inputs, *rest), tensors, tuple(kind), device)


def _run_plan(index: Tensor, *sizes: int) -> Plan:
    return Plan._make(replay.run(lambda: passes.plan(TRITON, index, *sizes), [index], sizes, index.device))


def _flatten_call(settings: Settings, plan: Plan, inputs: Inputs, seeds: Tensor | None) -> tuple[Any, ...]:
    activation = "" if settings.activation is None else settings.activation._spec
    return (
        [part for part in plan if part is not None], inputs.x, inputs.p, *flatten(inputs.w_up),
        *flatten(inputs.w_down), inputs.b_up, inputs.b_down, seeds, settings.recipe.spec, activation,
        settings.dtype, settings.out_dtype,
    )  # fmt: skip


def _unflatten_call(call: tuple[Any, ...]) -> tuple[Settings, Plan, Inputs, Tensor | None]:
    plan, x, p, b_up, b_down, seeds, recipe, activation, dtype, out_dtype = *call[:3], *call[9:16]
    w_up, w_down = unflatten(*call[3:6]), unflatten(*call[6:9]) if activation else None
    settings = Settings(Recipe.from_spec(recipe), _activation(activation), dtype, out_dtype)
    return settings, Plan(*plan), Inputs(x, p, w_up, w_down, b_up, b_down), seeds


@functools.cache
def _activation(spec: str) -> Activation | None:
    return Activation._from_spec(spec) if spec else None


def _present(tensors: Any) -> list[Tensor]:
    return [t for t in tensors if t is not None]


@_op("plan", "(Tensor index, int num_groups, SymInt num_rows) -> Tensor[]")
def _plan(index: Tensor, num_groups: int, num_rows: int) -> list[Tensor]:
    return _present(_run_plan(index, num_groups, num_rows))


@torch.library.register_fake("moe_gg::plan")
def _(index: Tensor, num_groups: int, num_rows: int) -> list[Tensor]:
    shapes: list[Any] = [(num_groups, 4), (max_tiles(num_rows, num_groups), 4)]
    if index.ndim == 2:
        shapes += [num_rows, num_rows, index.numel()]
    return [index.new_empty(shape, dtype=torch.int32) for shape in shapes]


def plan(index: Tensor, num_groups: int, num_rows: int) -> Plan:
    return Plan(*(_plan if is_traced(index) else _run_plan)(index, num_groups, num_rows))


@_op("forward", f"({_CALL}, bool keep) -> Tensor[]")
def _forward(*args: Any) -> list[Tensor]:
    return _present(_run(passes.forward, *_unflatten_call(args), args[-1]))


@torch.library.register_fake("moe_gg::forward")
def _(*args: Any) -> list[Tensor]:
    settings, plan, (x, _, w_up, w_down, _, _), _ = _unflatten_call(args)
    out = x.new_empty(x.shape[0], (w_up if w_down is None else w_down).shape[1], dtype=settings.out_dtype)
    if w_down is None or not args[-1]:
        return [out]
    return [
        out,
        x.new_empty(
            (x if plan.tokens is None else plan.tokens).shape[0], w_up.shape[1], dtype=settings.dtype
        ),
    ]


def forward(
    settings: Settings, plan: Plan, inputs: Inputs, seeds: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor | None]:
    if not is_traced(inputs.x):
        return _run(passes.forward, settings, plan, inputs, seeds, keep)
    results = _forward(*_flatten_call(settings, plan, inputs, seeds), keep)
    return results[0], results[1] if len(results) > 1 else None


_BACKWARD = f"({_CALL}, Tensor? h, Tensor d_out, int[] dtypes, bool[] transposed) -> Tensor[]"


def _wanted(dtypes: list[int], transposed: list[bool]) -> Wanted:
    return Wanted._make([*(_DTYPES[i] for i in dtypes), *transposed])


@_op("backward", _BACKWARD)
def _backward(*args: Any) -> list[Tensor]:
    return _present(_run(passes.backward, *_unflatten_call(args), *args[-4:-2], _wanted(*args[-2:])))


@torch.library.register_fake("moe_gg::backward")
def _(*args: Any) -> list[Tensor]:
    inputs, wanted = _unflatten_call(args)[2], _wanted(*args[-2:])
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


def backward(
    settings: Settings, plan: Plan, inputs: Inputs, seeds: Tensor | None,
    h: Tensor | None, d_out: Tensor, wanted: Wanted,
) -> list[Tensor | None]:  # fmt: skip
    if not is_traced(d_out):
        return _run(passes.backward, settings, plan, inputs, seeds, h, d_out, wanted)
    dtypes = [_DTYPES.index(dtype) for dtype in wanted[:6]]
    call = _flatten_call(settings, plan, inputs, seeds)
    gradients = iter(_backward(*call, h, d_out, dtypes, [wanted.up_transposed, wanted.down_transposed]))
    return [next(gradients) if dtype else None for dtype in dtypes]
