"""Run another library's expert weights: fused if the gate is known, else around the gate itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.activation import Activation
from moe_gg.integrations.gates import Gate
from moe_gg.layers.experts import grouped_gemm, moe_experts
from moe_gg.recipe import Recipe


@dataclass(frozen=True)
class Options:
    """What a swapped module carries, as `moe_gg_options`. `activation` is None where it runs unfused."""

    recipe: Recipe
    backend: str
    activation: Activation | None = None


def obstacle(weight: Tensor) -> str | None:
    """Why the kernels cannot read this weight, and the remedy."""
    if type(weight) not in (Tensor, nn.Parameter) and type(weight).__module__.startswith("torchao."):
        return f"its weights are torchao's {type(weight).__name__}. Leave it out of that quantize_ call"
    if not weight.is_floating_point() or weight.dtype.itemsize < 2:
        return f"its weights are already quantised ({weight.dtype}). Load the checkpoint dequantised"
    return None


def checked(weight: Tensor) -> Tensor:
    """`weight`, which may have been replaced since the swap."""
    if (reason := obstacle(weight)) is not None:
        raise TypeError(f"moe_gg cannot run a swapped experts module: {reason}.")
    return weight


def product(module: Any, rows: Tensor, weight: Tensor, **groups: Any) -> Tensor:
    """One grouped product with the module's options."""
    options = module.moe_gg_options
    return grouped_gemm(rows, weight, **groups, recipe=options.recipe, backend=options.backend)


def run_experts(
    module: Any,
    x_TD: Tensor,
    ids_TK: Tensor,
    weights_TK: Tensor,
    ups: Sequence[Tensor],
    w_down: Tensor,
    gate: Gate | None,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    after: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`moe_experts` in x's dtype. Unfused, `gate` gets the `ups` products side by side, and `after` gets
    the experts' output rows and their ids."""
    options = module.moe_gg_options
    if options.activation is not None:
        return moe_experts(
            x_TD, ids_TK, weights_TK, ups[0], w_down, b_up=b_up, b_down=b_down,
            activation=options.activation, recipe=options.recipe, backend=options.backend,
            weight_casts=getattr(module, "weight_casts", None),
        ).to(x_TD.dtype)  # fmt: skip

    assert gate is not None
    num_experts, top_k = w_down.shape[0], ids_TK.shape[1]
    real_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    sorted_R, order_R = ids_TK.where(real_TK, num_experts).flatten().sort(stable=True)
    ends_E = torch.searchsorted(sorted_R, torch.arange(num_experts, device=x_TD.device), right=True)
    x_RD = x_TD[order_R // top_k]
    parts = [product(module, x_RD, w_up, ends=ends_E, bias=b_up) for w_up in ups]
    h = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    y_RD = product(module, gate(h), w_down, ends=ends_E, bias=b_down)
    if after is not None:
        y_RD = after(y_RD, sorted_R.clamp(max=num_experts - 1))
    y_TKD = torch.empty_like(y_RD).index_copy(0, order_R, y_RD).unflatten(0, ids_TK.shape)
    return (y_TKD * weights_TK.where(real_TK, 0)[..., None]).sum(1).to(x_TD.dtype)
