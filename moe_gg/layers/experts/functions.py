"""The experts as functions, for a router of one's own."""

import math
from os import PathLike
from typing import Any, NamedTuple

from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.layers import checks
from moe_gg.layers.checks import Weight, expect, expect_weight
from moe_gg.layers.experts.autograd import Call, apply, is_differentiated, run_up
from moe_gg.layers.experts.lora_checks import expect_lora, plain_lora
from moe_gg.layers.experts.projection import Projection
from moe_gg.layers.experts.run import Settings
from moe_gg.layers.experts.weight_cache import WeightCasts
from moe_gg.lora import LoRA
from moe_gg.recipe import Recipe
from moe_gg.runtime.launch_cache import holds_no_tensor
from moe_gg.runtime.op import Op
from moe_gg.runtime.target import resolve_backend
from moe_gg.runtime.tensors import is_traced, plain

RecipeLike = str | PathLike[str] | Recipe


def _projection(name: str, w: Weight, bias: Tensor | None, lora: LoRA | None) -> Projection:
    return Projection(plain("w_" + name, w), plain("b_" + name, bias), plain_lora("lora_" + name, lora))


@holds_no_tensor
class _Options(NamedTuple):
    activation: Activation
    recipe: Recipe
    backend: str
    reuses_casts: bool


def _settings(x: Tensor, up: Projection, down: Projection, options: _Options) -> Settings:
    activation, recipe, backend, reuses_casts = options
    (w_up, b_up, lora_up), (w_down, b_down, lora_down) = up, down
    dtype = checks.compute_dtype(x, {"w_up": w_up, "w_down": w_down, "b_up": b_up, "b_down": b_down})
    if x.ndim == 0:
        raise ValueError("x must be [..., D]; got a scalar")
    expect_weight("w_down", w_down, "E, D, F", None, None, None)
    (E, D, F), width = w_down.shape, "2F" if activation.gated else "F"
    expect_weight("w_up", w_up, f"E, {width}, D", E, F * (1 + activation.gated), x.shape[-1])
    expect("b_up", b_up, f"E, {width}", E, w_up.shape[1])
    expect("b_down", b_down, "E, D", E, D)
    expect_lora("lora_up", lora_up, w_up.shape, x, dtype)
    expect_lora("lora_down", lora_down, w_down.shape, x, dtype)
    return Settings(recipe, activation, resolve_backend(backend, x), dtype, dtype, reuses_casts)


def _routed(
    x: Tensor, p: Tensor, up: Projection, down: Projection, ids: Tensor, options: _Options, R: int | None
) -> Call:
    """Check the arguments of `moe_experts`, and give the tokens one axis. R bounds the routed rows."""
    settings, ids = _settings(x, up, down, options), checks.indices("expert_ids", ids, x.device)
    checks.check_float("expert_weights", p)
    checks.check_device("expert_weights", p, x.device)
    T, K = math.prod(x.shape[:-1]), ids.shape[-1] if ids.ndim else 0
    if K == 0 or ids.shape[:-1] not in (x.shape[:-1], (T,)):
        raise ValueError(
            f"expert_ids must be [..., K] with K >= 1 for x of shape {list(x.shape)}; got {list(ids.shape)}"
        )
    expect("expert_weights", p, "..., K", *ids.shape)
    if x.ndim != 2:
        x, p, ids = x.reshape(T, x.shape[-1]), p.reshape(T, K), ids.reshape(T, K)
    return Call(settings, x, p, up, down, ids, T * K if R is None else R)


def _decode(*arguments: Any) -> Tensor:
    rest, _ = run_up(_routed(*arguments))
    return rest()


_DECODE = Op(_decode)  # the host sets the pace of decoding, so the launch cache skips even the checks


def moe_experts(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, w_up: Weight, w_down: Weight, *,
    b_up: Tensor | None = None, b_down: Tensor | None = None, lora_up: LoRA | None = None,
    lora_down: LoRA | None = None, activation: str | Activation = "swiglu",
    recipe: RecipeLike = "bf16", backend: str = "auto", weight_casts: WeightCasts | None = None,
    _max_rows: int | None = None,  # for a caller that has counted the live slots
) -> Tensor:  # fmt: skip
    """Each token of x [..., D] through its experts [..., K], summed with the router's weights [..., K].

    `w_up` is [E, 2F, D], gate first, or [E, F, D] if ungated, and `w_down` is [E, D, F]. A slot whose id is
    outside [0, E) is skipped: it has no output and no gradient. A quantised weight is frozen.
    """
    up, down = _projection("up", w_up, b_up, lora_up), _projection("down", w_down, b_down, lora_down)
    x, p, ids = plain("x", x), plain("expert_weights", expert_weights), plain("expert_ids", expert_ids)
    options = _Options(Activation.load(activation), Recipe.load(recipe), backend, weight_casts is not None)
    arguments = (x, p, up, down, ids, options, _max_rows)
    decoding = not (is_differentiated() or is_traced(x) or options.reuses_casts or options.recipe.stochastic)
    if decoding and resolve_backend(backend, x) == "triton":
        out = _DECODE("triton", *arguments)
    else:
        out = apply(_routed(*arguments))
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def grouped_experts(
    x: Tensor, w_up: Weight, w_down: Weight, *, sizes: Tensor | None = None, ends: Tensor | None = None,
    b_up: Tensor | None = None, b_down: Tensor | None = None, lora_up: LoRA | None = None,
    lora_down: LoRA | None = None, activation: str | Activation = "swiglu",
    recipe: RecipeLike = "bf16", backend: str = "auto", weight_casts: WeightCasts | None = None,
) -> Tensor:  # fmt: skip
    """`moe_experts` for the rows of x [M, D] that are already sorted by expert. Later rows give 0."""
    up, down = _projection("up", w_up, b_up, lora_up), _projection("down", w_down, b_down, lora_down)
    x = plain("x", x)
    options = _Options(Activation.load(activation), Recipe.load(recipe), backend, weight_casts is not None)
    settings = _settings(x, up, down, options)
    expect("x", x, "M, D", None, None)
    running = checks.group_ends(sizes, ends, x.shape[0], x.device)
    expect("sizes" if ends is None else "ends", running, "E", w_up.shape[0])
    return apply(Call(settings, x, None, up, down, running, x.shape[0]))
