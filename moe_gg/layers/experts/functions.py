"""The experts as functions, for a router of one's own."""

import math
from os import PathLike
from typing import Any

from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.layers import checks
from moe_gg.layers.checks import Weight, expect, expect_weight
from moe_gg.layers.experts.autograd import FORWARD, Call, apply, is_differentiated
from moe_gg.layers.experts.lora_checks import expect_lora, plain_lora
from moe_gg.layers.experts.passes import Inputs, Settings
from moe_gg.layers.experts.projection import Projection
from moe_gg.layers.experts.weight_cache import WeightCasts
from moe_gg.lora import LoRA
from moe_gg.recipe import Recipe
from moe_gg.runtime.op import Op
from moe_gg.runtime.target import resolve_backend
from moe_gg.runtime.tensors import is_traced, plain

RecipeLike = str | PathLike[str] | Recipe


def _projection(name: str, w: Weight, bias: Tensor | None, lora: LoRA | None) -> Projection:
    return Projection(name, plain("w_" + name, w), plain("b_" + name, bias), plain_lora("lora_" + name, lora))


def _settings(inputs: Any, activation: Activation, recipe: Recipe, backend: str) -> Settings:
    x, _, (_, w_up, b_up, lora_up), (_, w_down, b_down, lora_down) = inputs[:4]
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
    return Settings(recipe, activation, resolve_backend(backend, x), dtype, dtype)


def _routed(inputs: Any, ids: Tensor, options: Any, num_rows: int | None, held: WeightCasts | None) -> Call:
    """With one axis of tokens."""
    settings, x, p = _settings(inputs, *options), inputs.x, inputs.p
    ids = checks.indices("expert_ids", ids, x.device)
    checks.check_float("expert_weights", p)
    checks.check_device("expert_weights", p, x.device)
    T, K = math.prod(x.shape[:-1]), ids.shape[-1] if ids.ndim else 0
    if K == 0 or ids.shape[:-1] not in (x.shape[:-1], (T,)):
        raise ValueError(
            f"expert_ids must be [..., K] with K >= 1 for x of shape {list(x.shape)}; got {list(ids.shape)}"
        )
    expect("expert_weights", p, "..., K", *ids.shape)
    if x.ndim != 2:
        inputs = Inputs(x.reshape(T, x.shape[-1]), p.reshape(T, K), inputs.up, inputs.down)
        ids = ids.reshape(T, K)
    return Call(settings, inputs, ids, T * K if num_rows is None else num_rows, held)


def _decode(inputs: Inputs, ids: Tensor, options: Any, num_rows: int | None) -> Tensor:
    call = _routed(inputs, ids, options, num_rows, None)
    return FORWARD("triton", *call[:4], False)[0]


_DECODE = Op(_decode)  # decoding waits for the host, so even its checks are on the tape


def moe_experts(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, w_up: Weight, w_down: Weight, *,
    b_up: Tensor | None = None, b_down: Tensor | None = None, lora_up: LoRA | None = None,
    lora_down: LoRA | None = None, activation: str | Activation = "swiglu",
    recipe: RecipeLike = "bf16", backend: str = "auto", weight_casts: WeightCasts | None = None,
    _max_rows: int | None = None,
) -> Tensor:  # fmt: skip
    """Each token of x [..., D] through its experts [..., K], summed with the router's weights [..., K].

    `w_up` is [E, 2F, D], gate first, or [E, F, D] if ungated, and `w_down` is [E, D, F]. A slot whose id is
    outside [0, E) is skipped: it has no output and no gradient. A quantised weight is frozen.
    """
    up, down = _projection("up", w_up, b_up, lora_up), _projection("down", w_down, b_down, lora_down)
    inputs = Inputs(plain("x", x), plain("expert_weights", expert_weights), up, down)
    ids = plain("expert_ids", expert_ids)
    options = Activation.load(activation), Recipe.load(recipe), backend
    decoding = not (is_differentiated() or is_traced(inputs.x) or weight_casts or options[1].stochastic)
    if decoding and resolve_backend(backend, x) == "triton":
        out = _DECODE("triton", inputs, ids, options, _max_rows)
    else:  # `_max_rows` is for a caller that has counted the live slots
        out = apply(_routed(inputs, ids, options, _max_rows, weight_casts))
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def grouped_experts(
    x: Tensor, w_up: Weight, w_down: Weight, *, sizes: Tensor | None = None, ends: Tensor | None = None,
    b_up: Tensor | None = None, b_down: Tensor | None = None, lora_up: LoRA | None = None,
    lora_down: LoRA | None = None, activation: str | Activation = "swiglu",
    recipe: RecipeLike = "bf16", backend: str = "auto", weight_casts: WeightCasts | None = None,
) -> Tensor:  # fmt: skip
    """`moe_experts` for the rows of x [M, D] that are already sorted by expert. Later rows give 0."""
    up, down = _projection("up", w_up, b_up, lora_up), _projection("down", w_down, b_down, lora_down)
    inputs = Inputs(plain("x", x), None, up, down)
    settings = _settings(inputs, Activation.load(activation), Recipe.load(recipe), backend)
    expect("x", x, "M, D", None, None)
    running = checks.group_ends(sizes, ends, x.shape[0], x.device)
    expect("sizes" if ends is None else "ends", running, "E", w_up.shape[0])
    return apply(Call(settings, inputs, running, x.shape[0], weight_casts))
