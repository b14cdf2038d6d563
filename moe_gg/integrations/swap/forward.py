"""Run another library's expert weights: fused if the activation is known, and else around the activation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from moe_gg.integrations.swap.activation import Function
from moe_gg.integrations.swap.state import Swapped
from moe_gg.layers.checks import Weight
from moe_gg.layers.experts.projection import Projection


def obstacle(weight: Tensor) -> str | None:
    """Say why the kernels cannot read this weight, and give the remedy."""
    kind = type(weight)
    if kind not in (Tensor, nn.Parameter) and not kind.__module__.startswith("torch."):
        if kind.__module__.startswith("torchao."):
            return f"its weights are torchao's {kind.__name__}. Leave it out of that quantize_ call"
        own = [base for base in kind.__mro__ if not base.__module__.startswith("torch")]
        if any("__torch_function__" in vars(base) or "__torch_dispatch__" in vars(base) for base in own):
            return f"its weights are of type {kind.__name__}, which redefines their GEMMs. Use plain tensors"
    if not weight.is_floating_point() or weight.dtype.itemsize < 2:
        return f"its weights are already quantised ({weight.dtype}). Load the checkpoint dequantised"
    return None


def checked(weight: Tensor) -> Tensor:
    """Check a weight again, since it may have been replaced after the swap."""
    if (reason := obstacle(weight)) is not None:
        raise TypeError(f"moe_gg cannot run a swapped experts module: {reason}.")
    return weight


def _alike(x: Tensor, *others: Weight | None) -> list[Weight | None]:
    """Give x, weights and biases the widest weight's dtype, as transformers' `grouped_mm` does.

    Packed weights follow x, and under autocast nothing is cast here.
    """
    values: list[Weight | None] = [x, *others]
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        dtype, widest = x.dtype, 0
        for each in others:
            if isinstance(each, Tensor) and each.ndim == 3 and each.dtype.itemsize >= widest:
                dtype, widest = each.dtype, each.dtype.itemsize
        for index, value in enumerate(values):
            if isinstance(value, Tensor) and value.dtype != dtype:
                values[index] = value.to(dtype)
    return values


def run_gemm(state: Swapped, rows: Tensor, linear: Projection, **groups: Tensor) -> Tensor:
    """Run one grouped GEMM, whose groups are given by `sizes` or `ends`."""
    if state.guard is not None and state.guard.waiting:
        state.guard.reached()
    x, weight, bias = _alike(rows, linear.weight, linear.bias)
    return state.gemm(x, weight, **groups, bias=bias, lora=linear.lora)


def run_experts(
    module: nn.Module, state: Swapped, x_TD: Tensor, ids_TK: Tensor, weights_TK: Tensor,
    ups: Sequence[Projection], down: Projection, activation: Function,
    after: Callable[[Tensor, Tensor], Tensor] | None = None, choices: int | None = None,
) -> Tensor:  # fmt: skip
    """Compute `moe_experts` in x's dtype.

    Unfused, `activation` gets the results of `ups` side by side, and `after` gets the experts' output rows
    with their ids. `choices` is how many ids the router has, if that is more than there are experts.
    """
    tally, choices = state.tally if module.training else None, choices or down.weight.shape[0]
    if tally is not None and tally.has_dummies:
        ids_TK = ids_TK.where(weights_TK != 0, -1)
    if tally is not None and torch.compiler.is_compiling():  # a graph drops an op whose result is unused
        ids_TK, tally = tally.count(ids_TK, choices), None
    if (fused := state.fused) is not None and after is None and fused.read(module) == fused.values:
        if state.guard is not None and state.guard.waiting:
            state.guard.reached()
        x, w_up, w_down, b_up, b_down = _alike(x_TD, ups[0].weight, down.weight, ups[0].bias, down.bias)
        y_TD = state.experts(
            x, ids_TK, weights_TK, w_up, w_down, b_up=b_up, b_down=b_down,
            lora_up=ups[0].lora, lora_down=down.lora, activation=fused.activation,
        )  # fmt: skip
    else:
        y_TD = _unfused(state, x_TD, ids_TK, weights_TK, ups, down, activation, after)
    if tally is not None:  # last, while the device is busy with the experts
        tally.count(ids_TK, choices)
    return y_TD.to(x_TD.dtype)


def _unfused(
    state: Swapped, x_TD: Tensor, ids_TK: Tensor, weights_TK: Tensor, ups: Sequence[Projection],
    down: Projection, activation: Function, after: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:  # fmt: skip
    num_experts, top_k = down.weight.shape[0], ids_TK.shape[1]
    real_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    sorted_R, order_R = ids_TK.where(real_TK, num_experts).flatten().sort(stable=True)
    ends_E = torch.searchsorted(sorted_R, torch.arange(num_experts, device=x_TD.device), right=True)
    x_RD = x_TD[order_R // top_k]
    parts = [run_gemm(state, x_RD, up, ends=ends_E) for up in ups]
    a_RF = activation(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
    y_RD = run_gemm(state, a_RF, down, ends=ends_E)
    if after is not None:
        y_RD = after(y_RD, sorted_R.clamp(max=num_experts - 1))
    y_TKD = torch.empty_like(y_RD).index_copy(0, order_R, y_RD).unflatten(0, ids_TK.shape)
    return (y_TKD * weights_TK.where(real_TK, 0)[..., None]).sum(1)
