"""`gemm` and `wgrad` in plain torch: `torch._grouped_mm` in bf16, and a registered loop for other dtypes."""

import math
from dataclasses import replace
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import flop_registry, register_flop_formula

from moe_gg.formats import Quantized, pieces, stored_values
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.gemm.operands import Operand, channel_factors, group_factors
from moe_gg.kernels.language import wide
from moe_gg.kernels.plan import Plan, pad_to_tiles, plan_tiled_torch, row_groups
from moe_gg.runtime.op import Op
from moe_gg.runtime.target import Target, grouped_mm_waits
from moe_gg.runtime.torch_private import force_strides, grouped_mm, grouped_mm_op

_MOST_GROUPS = 1023  # the CUDA kernel's limit


@torch.library.custom_op("moe_gg::looped_mm", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _looped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`grouped_mm(a, b, ends)` for any dtype. It reads `ends` on the host."""
    out, stops = _looped_mm_result(a, b, ends).zero_(), ends.tolist()
    for g, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        if b.ndim == 3:
            torch.mm(a[start:stop], b[g], out=out[start:stop])
        else:
            torch.mm(a[:, start:stop], b[start:stop], out=out[g])
    return out


@_looped_mm.register_fake
def _looped_mm_result(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    shape = (a.shape[0], b.shape[2]) if b.ndim == 3 else (ends.shape[0], a.shape[0], b.shape[1])
    return a.new_empty(shape)


def _flops(a: torch.Size, b: torch.Size, *_: object, **__: object) -> int:
    """Counts a plain GEMM's FLOPs whichever axis is ragged, or a batched one's if both have three axes."""
    return 2 * a[-2] * a[-1] * b[-1] * (a[0] if len(a) == len(b) == 3 else 1)


for _op in torch.ops.moe_gg.looped_mm, grouped_mm_op:
    if _op and _op not in flop_registry:  # torch counts nothing for its own, as yet
        register_flop_formula(_op)(_flops)


def _widening_mm(a: Tensor, w: Tensor | Quantized, ends: Tensor) -> Tensor:
    """Does `_grouped_rows` for a weight narrower than `a`, widening it a piece at a time to save memory."""
    out = a.new_empty(a.shape[0], w.shape[-2])
    for cut in pieces(w.shape, -2, 2):  # even, since the axis may be packed
        piece = w[..., cut, :] if isinstance(w, Tensor) else stored_values(w, cut)
        out[:, cut] = _looped_mm(a, piece.to(a.dtype).expand(ends.shape[0], -1, -1).mT, ends)
    return out


# An op when compiled, because pieces of symbolic size take minutes to trace.
_WIDENING = Op(
    _widening_mm,
    fake=lambda a, w, ends: a.new_empty(a.shape[0], w.shape[-2]),
    flops=lambda a, w, ends: 2 * a.numel() * w.shape[-2],
    waits=True,
)


def _is_native(a: Tensor, b: Tensor, ends: Tensor) -> bool:
    if grouped_mm_waits(a.device):  # so does the loop, but Inductor knows to leave that out of a graph
        return False
    return a.dtype == torch.bfloat16 and a.numel() > 0 and b.numel() > 0 and ends.shape[0] <= _MOST_GROUPS


def dense(t: Tensor) -> Tensor:
    """Does `t.contiguous()`. Inductor would drop that, and give `grouped_mm` a layout that it refuses."""
    if not torch.compiler.is_compiling():
        return t.contiguous()
    # Not `as_strided`, with which torch 2.11's Inductor forgets a slice's offset.
    return force_strides(t.contiguous(), [math.prod(t.shape[i + 1 :]) for i in range(t.ndim)])


def _aligned(t: Tensor, *padding: int) -> Tensor:
    """Pads `t` from its last axis back, and makes it dense and 16-byte aligned, as `grouped_mm` needs."""
    if any(padding):
        return dense(F.pad(t, [n for amount in padding for n in (0, amount)]))
    if not torch.compiler.is_compiling() and t.storage_offset() % 8:
        return t.clone(memory_format=torch.contiguous_format)
    return t if t.ndim == 3 and t.mT.is_contiguous() else dense(t)


def _ends(plan: Plan) -> Tensor:
    """Clones the ends: from torch 2.14 `grouped_mm` wants stride 1 even of one, which `contiguous` skips."""
    return plan.ends.clone(memory_format=torch.contiguous_format)


def _grouped_rows(a: Tensor, w: Tensor | Quantized, ends: Tensor) -> Tensor:
    """Computes `a[rows of g] @ w[g].T` without w's global scale. Rows past the last group are undefined."""
    if isinstance(w, Quantized) or w.dtype != a.dtype or w.ndim == 2:
        return (_WIDENING.registered if torch.compiler.is_compiling() else _widening_mm)(a, w, ends)
    if not _is_native(a, w, ends):
        return _looped_mm(a, w.mT, ends)
    N, K = w.shape[1:]
    return grouped_mm(_aligned(a, -K % 8), _aligned(w, -K % 8, -N % 8).mT, ends)[:, :N]


def _grouped_wgrad(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """Computes `dy[rows of g].T @ x[rows of g]`. An empty group's result is undefined."""
    if not _is_native(dy, x, ends):
        return _looped_mm(dy.T, x, ends)
    N, K = dy.shape[1], x.shape[1]
    return grouped_mm(_aligned(dy, -N % 8).T, _aligned(x, -K % 8), ends)[:, :N, :K]


def _exact_dtype(out_dtype: torch.dtype, *operands: Operand) -> torch.dtype:
    """Returns bf16 if it holds both operands' elements and scales. Only int4 times its scale then rounds."""
    dtypes = [out_dtype, *(t.values.scale.dtype if t.is_stored else t.data.dtype for t in operands)]  # type: ignore[union-attr]
    if torch.float64 in dtypes:
        return torch.float64
    return torch.float32 if torch.float32 in dtypes or torch.float16 in dtypes else torch.bfloat16


def _by_row(values: Tensor, plan: Plan, num_rows: int) -> Tensor:
    """Gives each row the values of its group, from [G, n] or from one [1, n] for all groups."""
    return values.expand(plan.groups.shape[0], -1)[row_groups(plan, num_rows)[0]]


def _decoded(
    a: Operand, w: Operand, plan: Plan, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | Quantized, Tensor | None]:
    """Returns the operands of `_grouped_rows`, and the factor left for its result: [G, N] or [G, 1]."""
    x, weight = a.data, w.values if w.is_stored else w.data
    by_group, by_channel = group_factors(a, w), channel_factors(w)
    factor = None if by_group is None else reduce(torch.mul, by_group)[:, None]
    if not (a.is_stored or w.is_stored):
        return x, weight, factor
    dtype = _exact_dtype(out_dtype, a, w)
    x = stored_values(a.values) if isinstance(a.values, Quantized) else x
    if by_channel is not None and isinstance(weight, Quantized) and weight.axis != -1:
        # The weight's output channels are contracted, so their factors go to x.
        dtype = torch.promote_types(dtype, torch.float32)
        x = x.to(dtype) * _by_row(by_channel, plan, x.shape[0])
    elif by_channel is not None:
        factor = by_channel if factor is None else factor * by_channel
    if dtype == torch.bfloat16:
        if isinstance(weight, Quantized):  # its stored values: still transformed, and without `global_scale`
            shape = (*weight.shape[:-1], weight.length) if weight.hadamard else weight.shape
            weight = replace(weight, global_scale=None, hadamard=None, shape=shape).dequantize(dtype)
        weight = weight.expand(plan.groups.shape[0], -1, -1)
    return x.to(dtype), weight, factor


def gemm(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    x, weight, factor = _decoded(a, w, plan, epilogue.dtype)
    bias, ends = epilogue.bias, _ends(plan)
    x = x if x.dtype == epilogue.dtype else wide(x)  # or the sums would be rounded
    if bias is not None and factor is None and x.element_size() == 2 and isinstance(weight, Tensor):
        # As one more column the bias is added before rounding, which keeps a ReLU's sign right.
        x, weight = F.pad(x, (0, 1), value=1), torch.cat([weight, bias[..., None].to(weight.dtype)], 2)
        bias = None
    y = _grouped_rows(x, weight, ends)
    if factor is not None:
        y = y * _by_row(factor, plan, y.shape[0])
    if epilogue.update is not None:
        y = wide(y) + _grouped_rows(*epilogue.update, ends)
    if bias is not None:
        y = y + _by_row(bias, plan, y.shape[0])
    return Outputs(y.to(epilogue.dtype).contiguous())


def wgrad(dy: Operand, x: Operand, plan: Plan, dtype: torch.dtype) -> Tensor:
    left, right = dy.data, x.data
    if dy.is_stored or x.is_stored:
        both = dy.values, x.values
        casts = (stored_values(t) if isinstance(t, Quantized) else pad_to_tiles(t, plan) for t in both)
        left, right = (t.to(_exact_dtype(dtype, dy, x)) for t in casts)
        plan = plan_tiled_torch(plan, left.shape[0])
    if left.is_cpu and dtype.itemsize > left.itemsize:  # a GPU's grouped GEMM rounds its sums to bf16
        left, right = left.to(dtype), right.to(dtype)
    dw = _grouped_wgrad(left, right, _ends(plan))
    if (factors := group_factors(dy, x)) is not None:
        dw = dw * reduce(torch.mul, factors)[:, None, None]
    return torch.where((plan.ends > plan.groups[:, 0])[:, None, None], dw, 0).to(dtype)
