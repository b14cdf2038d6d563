"""A grouped GEMM alone: with gradients and a recipe, or of operands that are already quantised."""

import torch
from torch import Tensor

from moe_gg.formats import Quantized
from moe_gg.kernels.epilogue.request import Epilogue
from moe_gg.kernels.gemm.grouped import gemm, wgrad
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.permute import zero_tail, zero_tail_torch
from moe_gg.kernels.plan import plan_groups, plan_groups_torch
from moe_gg.layers import checks
from moe_gg.layers.checks import Weight, check_storage, expect, expect_weight, group_ends
from moe_gg.layers.experts.autograd import Call, apply
from moe_gg.layers.experts.functions import RecipeLike
from moe_gg.layers.experts.lora_checks import expect_lora, plain_lora
from moe_gg.layers.experts.projection import Projection
from moe_gg.layers.experts.run import Settings
from moe_gg.lora import LoRA
from moe_gg.recipe import Recipe
from moe_gg.runtime.op import Op
from moe_gg.runtime.target import KERNEL_FLOATS, resolve_backend, target_of
from moe_gg.runtime.tensors import is_readable, plain
from moe_gg.runtime.torch_private import assert_async


def _stack_of_one(w: Weight) -> Weight:
    if isinstance(w, Tensor):
        return w[None]
    assert w.scale is not None
    axis = -1 if w.axis == -1 else -2
    return Quantized(w.data[None], w.scale[None], w.global_scale, w.format, (1, *w.shape), axis)


def grouped_gemm(
    x: Tensor, w: Weight, *, sizes: Tensor | None = None, ends: Tensor | None = None,
    bias: Tensor | None = None, lora: LoRA | None = None, out_dtype: torch.dtype | None = None,
    recipe: RecipeLike = "bf16", backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Multiplies each group of the rows of x [M, K] by its w [G, N, K], or by one shared w [N, K].

    Pass the groups' `sizes` [G] or their running sum `ends`. Later rows give 0. `bias` is [G, N] or [N].
    `lora` has factors for each group, even where w is shared.
    """
    x, w, bias = plain("x", x), plain("w", w), plain("bias", bias)
    lora = plain_lora("lora", lora)
    dtype = checks.compute_dtype(x, {"w": w, "bias": bias})
    if out_dtype not in (None, dtype, torch.float32):
        raise TypeError(
            f"out_dtype must be None, torch.float32 or the dtype of the GEMM ({dtype}); got {out_dtype}"
        )
    expect("x", x, "M, K", None, None)
    running = group_ends(sizes, ends, x.shape[0], x.device)
    G, shared = running.shape[0], w.ndim == 2
    expect_weight("w", w, "N, K" if shared else "G, N, K", *[] if shared else [G], None, x.shape[1])
    if bias is not None:
        expect("bias", bias, "N" if bias.ndim == 1 else "G, N", *[] if bias.ndim == 1 else [G], w.shape[-2])
    expect_lora("lora", lora, (G, *w.shape[-2:]), x, dtype)
    settings = Settings(Recipe.load(recipe), None, resolve_backend(backend, x), dtype, out_dtype or dtype)
    if not shared:
        return _gemm(x, w, bias, running, settings, lora)
    if lora is None and (bias is None or bias.ndim == 1):
        return _gemm(x, _stack_of_one(w), bias, running, settings)
    if isinstance(w, Tensor) and w.requires_grad:
        return _gemm(x, w.expand(G, -1, -1), bias, running, settings, lora)
    # Expanded, a frozen w would be widened once for each group. A bias is a weight whose input is always 1.
    exact = settings._replace(out_dtype=torch.promote_types(dtype, torch.float32))
    y = _gemm(x, _stack_of_one(w), None, running, exact)
    uncast = exact._replace(recipe=Recipe.load("bf16"))
    if bias is not None:
        y = y + _gemm(x.new_ones(x.shape[0], 1), bias.expand(G, -1)[..., None], None, running, uncast)
    if lora is not None:
        u = _gemm(x, lora.a, None, running, uncast)
        y = y + _gemm(u * lora.scale, lora.b, None, running, uncast)
    return y.to(settings.out_dtype)


def _gemm(
    x: Tensor, w: Weight, bias: Tensor | None, ends: Tensor, settings: Settings, lora: LoRA | None = None
) -> Tensor:
    projection = Projection(w, None if bias is None else bias.expand(w.shape[0], -1), lora)
    return apply(Call(settings, x, None, projection, None, ends, x.shape[0]))


def scaled_grouped_gemm(
    x_q: Weight,
    w_q: Weight,
    *,
    sizes: Tensor | None = None,
    ends: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str = "auto",
) -> Tensor:
    """Multiplies each group of x_q [M, K] by its w_q [G, N, K], transposed, to [M, N]. Later rows give 0.

    One operand may be a plain tensor. w_q may be one [N, K] for all groups, or the `.mT` of a cast. The
    groups default to those that x_q was cast with. There is no gradient: `grouped_gemm` has one.
    """
    x_q, w_q = plain("x_q", x_q), plain("w_q", w_q)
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
    dy_q: Weight, x_q: Weight, *, out_dtype: torch.dtype = torch.bfloat16, backend: str = "auto"
) -> Tensor:
    """Multiplies each group's rows of dy_q [M, N], transposed, by its rows of x_q [M, K], to [G, N, K].

    Both are cast with `axis=0` and the same groups, or one is a plain tensor. An empty group gives 0.
    """
    dy_q, x_q = plain("dy_q", dy_q), plain("x_q", x_q)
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


def _check_operands(operands: dict[str, Weight], out_dtype: torch.dtype) -> None:
    for name, t in operands.items():
        if isinstance(t, Quantized):
            check_storage(name, t)
        elif not isinstance(t, Tensor) or t.dtype not in KERNEL_FLOATS:
            raise TypeError(
                f"{name} must come from quantize, or be a bf16, fp16 or fp32 tensor; got {checks.kind_of(t)}"
            )
        elif t.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which this GEMM does not give: detach it, or use "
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


def _transform(t: Weight) -> str:
    return f"size {t.hadamard}, seed {t.hadamard_seed}" if isinstance(t, Quantized) and t.hadamard else "none"


def _check_same_groups(a: Tensor, b: Tensor, problem: str) -> None:
    if a is b:
        return
    if a.shape != b.shape:
        raise ValueError(f"{problem}: {a.shape[0]} groups and {b.shape[0]}")
    if not is_readable(a):
        assert_async((a == b).all(), f"moe_gg: {problem}")
    elif (a != b).any():
        raise ValueError(f"{problem}: they end at {a.tolist()} and at {b.tolist()}")


def _scaled_gemm(
    a: Weight, b: Weight, ends: Tensor, is_wgrad: bool, dtype: torch.dtype, backend: str
) -> Tensor:
    target = target_of(ends.device, backend)
    plan = target.pick(plan_groups, plan_groups_torch)(ends, a.shape[0])
    if is_wgrad:
        return wgrad(Operand(a), Operand(b), plan, target, dtype)
    y = gemm(Operand(a), Operand(b), plan, Epilogue(dtype), target).y
    return target.pick(zero_tail, zero_tail_torch)(y, plan)


def _scaled_layout(a: Weight, b: Weight, ends: Tensor, is_wgrad: bool, dtype: torch.dtype, _: str) -> Tensor:
    shape = (ends.shape[0], a.shape[1], b.shape[1]) if is_wgrad else (a.shape[0], b.shape[-2])
    return ends.new_empty(shape, dtype=dtype)


def _scaled_flops(a: Weight, b: Weight, ends: Tensor, is_wgrad: bool, *_: object) -> int:
    return 2 * a.shape[0] * a.shape[1] * b.shape[-1 if is_wgrad else -2]


_SCALED = Op(_scaled_gemm, fake=_scaled_layout, flops=_scaled_flops)


def _run(a: Weight, b: Weight, ends: Tensor, is_wgrad: bool, dtype: torch.dtype, backend: str) -> Tensor:
    backend = resolve_backend(backend, Operand(a).data)
    return _SCALED(backend, a, b, ends, is_wgrad, dtype, backend)
