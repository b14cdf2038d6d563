"""The functions of `looped.py`, with random noise of a recipe's power on each operand of each product.

Their error is what the recipe's precision does to these very tensors. No cast and no kernel has a part in it.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.integrations.parity.bounds import noise_power
from moe_gg.layers.checks import Weight, autocast_dtype
from moe_gg.lora import LoRA
from moe_gg.recipe import Cast, Product, Recipe


def _sizes(lines: Tensor, cast: Cast | None) -> Tensor:
    """What each value's noise is proportional to.

    Eight bits have an exponent wide enough to follow the value. Four round it in steps that its block sets,
    and a Hadamard transform spreads every error over its own block.
    """
    if cast is None or (cast.format.packing == 1 and not cast.hadamard):
        return lines
    block, length = max(cast.format.span * (cast.format.packing > 1), cast.hadamard or 0), lines.shape[1]
    powers = F.pad(lines.float(), (0, -length % block)).unflatten(1, (-1, block)).square().mean(2)
    return powers.sqrt().repeat_interleave(block, 1)[:, :length].to(lines.dtype)


def _with_noise(lines: Tensor, cast: Cast | None) -> Tensor:
    noise = torch.empty_like(lines)
    (noise if noise.is_contiguous() else noise.T).normal_()  # several times faster in memory's order
    return lines.addcmul(noise, _sizes(lines, cast), value=noise_power(cast, lines.dtype) ** 0.5)


def _product(left: Tensor, right: Tensor, product: Product | None) -> Tensor:
    """`left @ right.T`."""
    casts = (product.left, product.right) if product else (None, None)
    return _with_noise(left, casts[0]) @ _with_noise(right, casts[1]).T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, recipe: Recipe) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.recipe = recipe
        return _product(x, w, recipe.forward)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, w), recipe = ctx.saved_tensors, ctx.recipe
        dw = _product(dy.T, x.T, recipe.wgrad) if ctx.needs_input_grad[1] else None
        return _product(dy, w.T, recipe.dgrad), dw, None


def grouped_gemm(
    x: Tensor,
    w: Weight,
    *,
    recipe: Recipe,
    sizes: Any = None,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    lora: LoRA | None = None,
    p: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """As in the kernels, the router's weights p [R, 1] scale x, which wgrad's blocks then mix."""
    dtype = autocast_dtype(x) or x.dtype
    weights = (w.dequantize(dtype) if isinstance(w, Quantized) else w.to(dtype)).unbind()
    stops = (sizes.cumsum(0) if ends is None else ends).tolist()
    x, parts = (x if p is None else x * p).to(dtype), []
    for group, (start, stop) in enumerate(pairwise([0, *stops])):
        y = _Linear.apply(x[start:stop], weights[group], recipe)
        if lora is not None:
            y = y + lora.scale * x[start:stop] @ lora.a[group].to(dtype).T @ lora.b[group].to(dtype).T
        parts.append(y if bias is None else y + bias[group] * (1 if p is None else p[start:stop]))
    return F.pad(torch.cat(parts).to(dtype), (0, 0, 0, len(x) - stops[-1]))


def grouped_experts(
    x: Tensor, w_up: Weight, w_down: Weight, *, activation: Activation, p: Tensor | None = None, **given: Any
) -> Tensor:
    h = grouped_gemm(x, w_up, bias=given["b_up"], lora=given["lora_up"], **given)
    return grouped_gemm(activation(h), w_down, bias=given["b_down"], lora=given["lora_down"], p=p, **given)


def moe_experts(x: Tensor, ids: Tensor, p: Tensor, w_up: Weight, w_down: Weight, **given: Any) -> Tensor:
    chosen = ids == torch.arange(w_up.shape[0], device=ids.device)[:, None, None]
    _, tokens, slots = torch.where(chosen)
    y = grouped_experts(x[tokens], w_up, w_down, sizes=chosen.sum((1, 2)), p=p[tokens, slots, None], **given)
    return y.new_zeros(len(x), y.shape[1]).index_add(0, tokens, y)
