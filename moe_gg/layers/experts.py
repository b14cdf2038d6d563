"""The experts and the grouped product as functions: argument checks, and dtypes decided once."""

import math
from os import PathLike

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.backends import FLOATS, KERNEL_FLOATS, resolve_backend
from moe_gg.formats import Quantized
from moe_gg.kernels import replay
from moe_gg.kernels.boundary import plain_operand
from moe_gg.kernels.passes import Inputs, Settings
from moe_gg.kernels.plan import group_ends
from moe_gg.kernels.runtime import is_traced, kind_of, plain
from moe_gg.kernels.steps import Weight
from moe_gg.layers.function import is_differentiated, run_experts
from moe_gg.layers.scaled import check_storage
from moe_gg.layers.weight_casts import WeightCasts
from moe_gg.recipe import Recipe

RecipeLike = str | PathLike[str] | Recipe


def _compute_dtype(x: Tensor, others: dict[str, Weight | None]) -> torch.dtype:
    """As `F.linear` decides it: autocast's dtype, or else the one that all arguments share."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        raise TypeError(f"x must be a bf16, fp16, fp32 or fp64 tensor; got {kind_of(x)}")
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    for name, t in others.items():
        if t is None and name.startswith("b"):
            continue
        if not isinstance(t, (Tensor, Quantized) if name.startswith("w") else Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(t).__name__}")
        assert t is not None
        if t.device != x.device:
            raise ValueError(f"{name} is on {t.device}, but x is on {x.device}")
        if isinstance(t, Tensor) and t.dtype != x.dtype and not (autocast and t.dtype in KERNEL_FLOATS):
            raise TypeError(f"{name} is {t.dtype}, but x is {x.dtype}; convert one, or use torch.autocast")
    return torch.get_autocast_dtype(kind) if autocast else x.dtype


def _expect(name: str, t: Weight | None, legend: str, *shape: int | None) -> None:
    """None in `shape` stands for any size."""
    if t is None:
        return
    if t.ndim != len(shape) or any(n is not None and n != m for n, m in zip(shape, t.shape, strict=True)):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} must be [{legend}], here [{wanted}]; got {list(t.shape)}")


def _checked(name: str, w: Weight) -> Weight:
    if isinstance(w, Quantized):
        check_storage(name, w)
        if w.ends is not None or w.hadamard:
            raise ValueError(f"a quantised {name} must be cast without sizes, ends or a Hadamard transform")
    if 0 in w.shape:
        raise ValueError(f"{name} has an empty axis: its shape is {list(w.shape)}")
    return w


def _plain_weights(
    w_up: Weight, w_down: Weight, b_up: Tensor | None, b_down: Tensor | None
) -> tuple[Weight, Weight, Tensor | None, Tensor | None]:
    weights = plain_operand("w_up", w_up), plain_operand("w_down", w_down)
    return *weights, plain("b_up", b_up), plain("b_down", b_down)


def _expert_settings(inputs: Inputs, activation: Activation, recipe: Recipe) -> Settings:
    x, _, w_up, w_down, b_up, b_down = inputs
    dtype = _compute_dtype(x, {"w_up": w_up, "w_down": w_down, "b_up": b_up, "b_down": b_down})
    assert w_down is not None
    if x.ndim == 0:
        raise ValueError("x must be [..., D]; got a scalar")
    _expect("w_down", _checked("w_down", w_down), "E, D, F", None, None, None)
    (E, D, F), width = w_down.shape, "2F" if activation.gated else "F"
    _expect("w_up", _checked("w_up", w_up), f"E, {width}, D", E, F * (1 + activation.gated), x.shape[-1])
    _expect("b_up", b_up, f"E, {width}", E, w_up.shape[1])
    _expect("b_down", b_down, "E, D", E, D)
    return Settings(recipe, activation, dtype, dtype)


def moe_experts(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, w_up: Weight, w_down: Weight, *,
    b_up: Tensor | None = None, b_down: Tensor | None = None, activation: str | Activation = "swiglu",
    recipe: RecipeLike = "bf16", backend: str = "auto", weight_casts: WeightCasts | None = None,
    _max_rows: int | None = None,
) -> Tensor:  # fmt: skip
    """Each token of x [..., D] through its experts [..., K], summed with the router's weights [..., K].

    `w_up` is [E, 2F, D], gate first, or [E, F, D] if ungated, and `w_down` is [E, D, F]. A slot whose id is
    outside [0, E) is skipped: it has no output and no gradient. A quantised weight is frozen.
    """
    x, ids, p = plain("x", x), plain("expert_ids", expert_ids), plain("expert_weights", expert_weights)
    tensors = x, ids, p, *_plain_weights(w_up, w_down, b_up, b_down)
    options = Activation.load(activation), Recipe.load(recipe), backend, weight_casts, _max_rows
    decoding = not (is_differentiated() or is_traced(x)) and weight_casts is None
    if decoding and resolve_backend(backend, x) == "triton":
        return replay.run(_moe_experts, *tensors, *options)  # checks and all: decoding waits for the host
    return _moe_experts(*tensors, *options)


def _moe_experts(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, w_up: Weight, w_down: Weight, b_up: Tensor | None,
    b_down: Tensor | None, activation: Activation, recipe: Recipe, backend: str,
    weight_casts: WeightCasts | None, max_rows: int | None,
) -> Tensor:  # fmt: skip
    inputs = Inputs(x, expert_weights, w_up, w_down, b_up, b_down)
    settings = _expert_settings(inputs, activation, recipe)
    slots = {
        "expert_ids": (expert_ids, (torch.int32, torch.int64)),
        "expert_weights": (expert_weights, FLOATS),
    }
    for name, (t, dtypes) in slots.items():
        if not isinstance(t, Tensor) or t.dtype not in dtypes:
            raise TypeError(f"{name} must be a tensor of one of {dtypes}; got {kind_of(t)}")
        if t.device != x.device:
            raise ValueError(f"{name} is on {t.device}, but x is on {x.device}")
    T, K = math.prod(x.shape[:-1]), expert_ids.shape[-1] if expert_ids.ndim else 0
    if K == 0 or expert_ids.shape[:-1] not in (x.shape[:-1], (T,)):
        raise ValueError(
            f"expert_ids must be [..., K] with K >= 1 for x of shape {list(x.shape)}; "
            f"got {list(expert_ids.shape)}"
        )
    _expect("expert_weights", expert_weights, "..., K", *expert_ids.shape)
    if x.ndim != 2:
        inputs = Inputs(x.reshape(T, x.shape[-1]), expert_weights.reshape(T, K), w_up, w_down, b_up, b_down)
    num_rows = T * K if max_rows is None else max_rows  # a caller that has counted the live slots
    backend = resolve_backend(backend, x)
    out = run_experts(inputs, expert_ids.reshape(T, K), num_rows, settings, backend, weight_casts)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def grouped_experts(
    x: Tensor, w_up: Weight, w_down: Weight, *, sizes: Tensor | None = None, ends: Tensor | None = None,
    b_up: Tensor | None = None, b_down: Tensor | None = None, activation: str | Activation = "swiglu",
    recipe: RecipeLike = "bf16", backend: str = "auto", weight_casts: WeightCasts | None = None,
) -> Tensor:  # fmt: skip
    """`moe_experts` for the rows of x [M, D] that are already sorted by expert. Later rows give 0."""
    inputs = Inputs(plain("x", x), None, *_plain_weights(w_up, w_down, b_up, b_down))
    settings = _expert_settings(inputs, Activation.load(activation), Recipe.load(recipe))
    _expect("x", x, "M, D", None, None)
    running = group_ends(sizes, ends, x.shape[0], x.device)
    _expect("sizes" if ends is None else "ends", running, "E", w_up.shape[0])
    return run_experts(inputs, running, x.shape[0], settings, resolve_backend(backend, x), weight_casts)


def _stack_of_one(w: Weight) -> Weight:
    if isinstance(w, Tensor):
        return w[None]
    assert w.scale is not None
    return Quantized(
        w.data[None], w.scale[None], w.global_scale, w.format, (1, *w.shape), -1 if w.axis == -1 else -2
    )


def grouped_gemm(
    x: Tensor, w: Weight, *, sizes: Tensor | None = None, ends: Tensor | None = None,
    bias: Tensor | None = None, out_dtype: torch.dtype | None = None, recipe: RecipeLike = "bf16",
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Each group of the rows of x [M, K] times its w [G, N, K], or times one w [N, K] that all share.

    Pass the groups' `sizes` [G] or their running sum `ends`. Later rows give 0. `bias` is [G, N] or [N].
    """
    x, w, bias = plain("x", x), plain_operand("w", w), plain("bias", bias)
    dtype = _compute_dtype(x, {"w": w, "bias": bias})
    if out_dtype not in (None, dtype, torch.float32):
        raise TypeError(
            f"out_dtype must be None, torch.float32 or the dtype of the product ({dtype}); got {out_dtype}"
        )
    _expect("x", x, "M, K", None, None)
    running = group_ends(sizes, ends, x.shape[0], x.device)
    G, shared = running.shape[0], w.ndim == 2
    _expect("w", _checked("w", w), "N, K" if shared else "G, N, K", *[] if shared else [G], None, x.shape[1])
    if bias is not None:
        _expect("bias", bias, "N" if bias.ndim == 1 else "G, N", *[] if bias.ndim == 1 else [G], w.shape[-2])
    settings = Settings(Recipe.load(recipe), None, dtype, out_dtype or dtype)
    backend = resolve_backend(backend, x)
    if not shared:
        return _product(x, w, bias, running, settings, backend)
    if bias is None or bias.ndim == 1:
        return _product(x, _stack_of_one(w), bias, running, settings, backend)
    if isinstance(w, Tensor) and w.requires_grad:
        return _product(x, w.expand(G, -1, -1), bias, running, settings, backend)
    # Expanded, a frozen w would be widened once for each group. A bias is a weight whose input is always 1.
    exact = settings._replace(out_dtype=torch.promote_types(dtype, torch.float32))
    y = _product(x, _stack_of_one(w), None, running, exact, backend)
    uncast = exact._replace(recipe=Recipe.load("bf16"))
    y = y + _product(x.new_ones(x.shape[0], 1), bias[..., None], None, running, uncast, backend)
    return y.to(settings.out_dtype)


def _product(
    x: Tensor, w: Weight, bias: Tensor | None, ends: Tensor, settings: Settings, backend: str
) -> Tensor:
    inputs = Inputs(x, None, w, None, None if bias is None else bias.expand(w.shape[0], -1), None)
    return run_experts(inputs, ends, x.shape[0], settings, backend)
