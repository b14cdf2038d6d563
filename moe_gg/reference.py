"""What each operator means, as Python loops with autograd.

This file is slow, and imports nothing else of the package. It computes in its inputs' dtype.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

__all__ = [
    "batched_dense_vec_jagged_2d_mul",
    "grouped_experts",
    "grouped_gemm",
    "grouped_gemm_dynamic",
    "grouped_gemm_static",
    "moe",
    "moe_experts",
]

_Function = Callable[[Tensor], Tensor]
_LoRA = tuple[Tensor, Tensor, float]  # a, b and scale


def _gated(function: _Function) -> _Function:
    def apply(h: Tensor) -> Tensor:
        gate, up = h.chunk(2, -1)
        return function(gate) * up

    return apply


_ACTIVATIONS: dict[str, _Function] = {
    "swiglu": _gated(F.silu),
    "geglu": _gated(F.gelu),
    "reglu": _gated(F.relu),
    "relu2": lambda h: F.relu(h).square(),
    "gelu": F.gelu,
    "silu": F.silu,
}


def _function(activation: str | _Function) -> _Function:
    if callable(activation):
        return activation
    if activation.lower() not in _ACTIVATIONS:
        raise ValueError(
            f"activation must be a function or one of {', '.join(_ACTIVATIONS)}; got {activation!r}"
        )
    return _ACTIVATIONS[activation.lower()]


def _each(stack: Tensor | None, count: int, rank: int) -> Sequence[Tensor | None]:
    """Returns a tensor for each group, from a stack of them or from one that all groups share."""
    return [stack] * count if stack is None or stack.ndim == rank else stack.unbind()


def _linears(w: Tensor, bias: Tensor | None, lora: _LoRA | None, count: int) -> list[_Function]:
    """Returns each group's projection as a function."""

    def linear(w: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, x: Tensor) -> Tensor:
        y = F.linear(x, w, bias)
        return y if lora is None else y + lora[2] * F.linear(F.linear(x, a.to(x.dtype)), b.to(x.dtype))

    factors = [_each(factor, count, 2) for factor in (lora[:2] if lora else (None, None))]
    groups = zip(_each(w, count, 2), _each(bias, count, 1), *factors, strict=True)
    return [functools.partial(linear, *group) for group in groups]


def grouped_gemm(
    x: Tensor,
    w: Tensor,
    *,
    sizes: Tensor | None = None,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    lora: _LoRA | None = None,
) -> Tensor:
    """Multiplies each group of x [M, K] by its w [G, N, K], or by one shared w [N, K]. Later rows give 0."""
    if sizes is not None and ends is None:
        ends = sizes.cumsum(0)
    elif ends is None or sizes is not None:
        raise ValueError("pass exactly one of sizes and ends")
    stops = ends.tolist()
    groups = zip([0, *stops], stops, _linears(w, bias, lora, len(stops)), strict=False)
    y = torch.cat([linear(x[start:stop]) for start, stop, linear in groups])
    return F.pad(y, (0, 0, 0, len(x) - len(y)))


def grouped_experts(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    sizes: Tensor | None = None,
    ends: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    lora_up: _LoRA | None = None,
    lora_down: _LoRA | None = None,
    activation: str | _Function = "swiglu",
) -> Tensor:
    """Sends each group of rows through its own expert."""
    h = grouped_gemm(x, w_up, sizes=sizes, ends=ends, bias=b_up, lora=lora_up)
    return grouped_gemm(_function(activation)(h), w_down, sizes=sizes, ends=ends, bias=b_down, lora=lora_down)


def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    lora_up: _LoRA | None = None,
    lora_down: _LoRA | None = None,
    activation: str | _Function = "swiglu",
) -> Tensor:
    """Sums each token's experts with the given weights. A slot whose id names no expert is skipped."""
    function, count, top_k = _function(activation), len(w_up), expert_ids.shape[-1]
    x_TD = x.reshape(-1, x.shape[-1])
    ids_TK, p_TK = expert_ids.reshape(-1, top_k), expert_weights.reshape(-1, top_k)
    ups, downs = _linears(w_up, b_up, lora_up, count), _linears(w_down, b_down, lora_down, count)
    out = x_TD.new_zeros(len(x_TD), w_down.shape[1])
    for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
        token, slot = torch.where(ids_TK == expert)
        y = down(function(up(x_TD[token])))
        out.index_add_(0, token, (y * p_TK[token, slot, None]).to(out.dtype))
    return out.to(y.dtype).view(*x.shape[:-1], out.shape[-1])


def moe(
    x: Tensor,
    w_router: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    top_k: int,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    lora_up: _LoRA | None = None,
    lora_down: _LoRA | None = None,
    activation: str | _Function = "swiglu",
    expert_ids: Tensor | None = None,
) -> Tensor:
    """Runs the layer with its default routing: a softmax over the logits of the top k, or of `expert_ids`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x.to(wide), w_router.to(wide))
    if expert_ids is None:
        expert_ids = logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    ids = expert_ids.long().reshape(*x.shape[:-1], top_k)
    skipped = (ids < 0) | (ids >= len(w_router))
    weights = logits.gather(-1, ids.masked_fill(skipped, 0)).masked_fill(skipped, -torch.inf).softmax(-1)
    return moe_experts(
        x, expert_ids, weights, w_up, w_down,
        b_up=b_up, b_down=b_down, lora_up=lora_up, lora_down=lora_down, activation=activation,
    )  # fmt: skip


def grouped_gemm_static(xs: Sequence[Tensor], ws: Sequence[Tensor]) -> list[Tensor]:
    """Multiplies each x [M, K] by its w [N, K]."""
    return [F.linear(x, w) for x, w in zip(xs, ws, strict=True)]


def grouped_gemm_dynamic(x: Tensor, w: Tensor, valid_rows: Tensor) -> Tensor:
    """Multiplies the first valid_rows[g] rows of x[g] [M, K] by w[g] [N, K]. Later rows give 0."""
    groups = zip(x, w, valid_rows.tolist(), strict=True)
    ys = [F.linear(rows[:count], weight) for rows, weight, count in groups]
    return torch.stack([F.pad(y, (0, 0, 0, x.shape[1] - len(y))) for y in ys])


def batched_dense_vec_jagged_2d_mul(v: Tensor, a: Tensor, offsets: Tensor) -> Tensor:
    """Multiplies each row of v [B * H, max_L] by its head's part of its segment of a [total_L, H * D]."""
    bounds = offsets.tolist()
    heads = len(v) // (len(bounds) - 1)
    outs = []
    for weights, start, stop in zip(v.split(heads), bounds, bounds[1:], strict=False):
        rows = rearrange(a[start : min(stop, start + v.shape[1])], "L (H D) -> L H D", H=heads)
        outs.append(einsum(weights[:, : len(rows)], rows, "H L, L H D -> H D"))
    return torch.cat(outs)
