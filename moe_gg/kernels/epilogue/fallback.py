"""The activation and its derivative in plain torch."""

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.language import wide
from moe_gg.kernels.plan import Plan


def finish_torch(y: Tensor, plan: Plan, epilogue: Epilogue) -> Outputs:
    activation, h, p = epilogue.activation, epilogue.h, epilogue.p
    assert activation is not None
    if h is None:
        return Outputs(y if epilogue.keep else None, activation(wide(y)).to(y.dtype))
    da, a = wide(y), activation(wide(h))
    dh = _gradient(da, wide(h), activation)
    if p is None:
        return Outputs(dh.to(h.dtype), a.to(h.dtype))
    p_R1 = p.flatten()[plan.slots, None]
    return Outputs((p_R1 * dh).to(h.dtype), (p_R1 * a).to(h.dtype), (da * a).sum(1, keepdim=True))


def _slope(g: Tensor, activation: Activation) -> Tensor:
    if activation.function == "silu":
        s = torch.sigmoid(activation.alpha * g)
        return s + activation.alpha * g * s * (1 - s)
    if activation.function in ("gelu", "gelu_tanh"):
        approximate = "none" if activation.function == "gelu" else "tanh"
        return torch.ops.aten.gelu_backward(torch.ones_like(g), g, approximate=approximate)
    return (g > 0).to(g.dtype) if activation.function == "relu" else 2 * g.relu()


def _gradient(da: Tensor, h: Tensor, activation: Activation) -> Tensor:
    """Computes dh by an explicit formula, so that it can be traced inside a backward pass."""
    limit = float("inf") if activation.limit is None else activation.limit
    gate, up = activation._split(h) if activation.gated else (h, h)
    d_gate = torch.where(gate > limit, 0, da * _slope(gate, activation))
    if not activation.gated:
        return d_gate
    d_gate = d_gate * (up.clamp(-limit, limit) + activation.offset)
    d_up = torch.where(up.abs() > limit, 0, da * activation._gate(gate))
    return torch.stack([d_gate, d_up], -1 if activation.interleaved else -2).flatten(-2)
