"""Run another library's expert weights: fused if the gate is known, else around the gate itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.activation import Activation
from moe_gg.integrations.swap.activation import Finding, Gate
from moe_gg.integrations.swap.sites import patch
from moe_gg.integrations.swap.snapshots import Snapshot
from moe_gg.layers.checks import Weight
from moe_gg.layers.experts.functions import moe_experts
from moe_gg.layers.grouped_gemm import grouped_gemm
from moe_gg.layers.peft import lent
from moe_gg.lora import LoRA
from moe_gg.recipe import Recipe


@dataclass(frozen=True)
class Options:
    """What a swapped module carries, as `moe_gg_options`. `activation` is None where it runs unfused."""

    recipe: Recipe
    backend: str
    activation: Activation | None = None
    loops: Any = None  # while `parity` runs it, the module whose functions stand in for the kernels


def give_options(module: nn.Module, options: Options) -> None:
    """Printing the module shows them. Until it has a snapshot, its next call looks at its gate again."""
    shown = (
        type(module).extra_repr(module),
        f"moe_gg: recipe={options.recipe.name}, backend={options.backend}",
    )
    extra_repr = partial(str, ", ".join(filter(None, shown)))
    patch(module, moe_gg_options=options, moe_gg_snapshot=None, extra_repr=extra_repr)


def follow_gate(module: Any, examine: Callable[[Any], Finding]) -> None:
    """Bring the options up to date, if the gate has been changed since it was examined."""
    snapshot = vars(module).get("moe_gg_snapshot")
    if snapshot is None or not snapshot.holds(module):
        give_options(module, replace(module.moe_gg_options, activation=examine(module)[0]))
        patch(module, moe_gg_snapshot=Snapshot(module))


def obstacle(weight: Tensor) -> str | None:
    """Why the kernels cannot read this weight, and the remedy."""
    kind = type(weight)
    if kind not in (Tensor, nn.Parameter) and not kind.__module__.startswith("torch."):
        if kind.__module__.startswith("torchao."):
            return f"its weights are torchao's {kind.__name__}. Leave it out of that quantize_ call"
        own = [base for base in kind.__mro__ if not base.__module__.startswith("torch")]
        if any("__torch_function__" in vars(base) or "__torch_dispatch__" in vars(base) for base in own):
            return (
                f"its weights are of type {kind.__name__}, which redefines their products. Use plain tensors"
            )
    if not weight.is_floating_point() or weight.dtype.itemsize < 2:
        return f"its weights are already quantised ({weight.dtype}). Load the checkpoint dequantised"
    return None


def checked(weight: Tensor) -> Tensor:
    """`weight`, which may have been replaced since the swap."""
    if (reason := obstacle(weight)) is not None:
        raise TypeError(f"moe_gg cannot run a swapped experts module: {reason}.")
    return weight


def _report_call(module: Any) -> None:
    watch = getattr(module, "moe_gg_watch", None)
    if watch is not None:
        watch.reached()


def _dtype(x: Tensor, *weights: Weight) -> torch.dtype:
    """That of the widest weight, as transformers' `grouped_mm` takes it. Packed weights follow x."""
    dtypes = [weight.dtype for weight in weights if isinstance(weight, Tensor)] or [x.dtype]
    return dtypes[0] if dtypes[0].itemsize > dtypes[-1].itemsize else dtypes[-1]


def _cast(t: Any, dtype: torch.dtype) -> Any:
    """Unless autocast decides."""
    if not isinstance(t, Tensor) or t.dtype == dtype:
        return t
    return t if not t.is_meta and torch.is_autocast_enabled(t.device.type) else t.to(dtype)


def product(
    module: Any, rows: Tensor, weight: Weight, lora: LoRA | None, bias: Tensor | None = None, **groups: Any
) -> Tensor:
    """One grouped product with the module's options."""
    _report_call(module)
    options, dtype = module.moe_gg_options, _dtype(rows, weight)
    rows, bias = _cast(rows, dtype), _cast(bias, dtype)
    return (options.loops.grouped_gemm if options.loops else grouped_gemm)(
        rows, weight, **groups, bias=bias, lora=lora, recipe=options.recipe, backend=options.backend
    )


def run_experts(
    module: Any,
    x_TD: Tensor,
    ids_TK: Tensor,
    weights_TK: Tensor,
    ups: Sequence[Weight],
    w_down: Weight,
    gate: Gate | None,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    after: Callable[[Tensor, Tensor], Tensor] | None = None,
    updates: Sequence[LoRA | None] | None = None,
) -> Tensor:
    """`moe_experts` in x's dtype. Unfused, `gate` gets the `ups` products side by side, and `after` gets
    the experts' output rows and their ids. `updates`, of `ups` and `w_down`, are by default those lent."""
    options = module.moe_gg_options
    *lora_ups, lora_down = updates or lent(module, len(ups) + 1)
    if options.activation is not None and after is None:
        _report_call(module)
        if gate is not None and torch.compiler.is_dynamo_compiling():
            gate(x_TD.new_zeros(1, ups[0].shape[1]))  # dead code, whose guards notice a change of the gate
        dtype = _dtype(x_TD, ups[0], w_down)
        return (options.loops.moe_experts if options.loops else moe_experts)(
            _cast(x_TD, dtype), ids_TK, weights_TK, _cast(ups[0], dtype), _cast(w_down, dtype),
            b_up=_cast(b_up, dtype), b_down=_cast(b_down, dtype),
            lora_up=lora_ups[0], lora_down=lora_down,
            activation=options.activation, recipe=options.recipe, backend=options.backend,
            weight_casts=getattr(module, "weight_casts", None),
        ).to(x_TD.dtype)  # fmt: skip

    assert gate is not None
    num_experts, top_k = w_down.shape[0], ids_TK.shape[1]
    real_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    sorted_R, order_R = ids_TK.where(real_TK, num_experts).flatten().sort(stable=True)
    ends_E = torch.searchsorted(sorted_R, torch.arange(num_experts, device=x_TD.device), right=True)
    x_RD = x_TD[order_R // top_k]
    parts = [product(module, x_RD, *up, b_up, ends=ends_E) for up in zip(ups, lora_ups, strict=True)]
    h = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    y_RD = product(module, gate(h), w_down, lora_down, b_down, ends=ends_E)
    if after is not None:
        y_RD = after(y_RD, sorted_R.clamp(max=num_experts - 1))
    y_TKD = torch.empty_like(y_RD).index_copy(0, order_R, y_RD).unflatten(0, ids_TK.shape)
    return (y_TKD * weights_TK.where(real_TK, 0)[..., None]).sum(1).to(x_TD.dtype)
