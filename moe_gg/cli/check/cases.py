"""What `moe-gg check` computes, and how far from the reference each result may lie."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg import reference
from moe_gg.integrations.parity.bounds import Deviation, deviation
from moe_gg.kernels.gemm.select import SM90_UNPACK_FROM_ROWS
from moe_gg.layers.experts.functions import moe_experts
from moe_gg.layers.moe import MoE
from moe_gg.layers.quantize import quantize
from moe_gg.lora import LoRA
from moe_gg.recipe import PRESETS

Tensors = dict[str, Tensor]

_EXPERTS, _TOP_K, _RANK = 4, 2, 8
# Rows for each expert, around the 128 of a tile. The sums are equal, so the third call uses the launch cache.
_ROWS = ((127, 0, 129, 128), (0, 384, 0, 0), (33, 257, 94, 0))
# About 1.3 times the fallbacks' worst error over 10 seeds.
_BOUNDS = {
    "bf16": 0.015,
    "fp8": 0.16,
    "fp8_rowwise": 0.15,
    "fp8_tensorwise": 0.19,
    "mxfp8": 0.15,
    "mxfp4": 0.62,
    "nvfp4": 0.55,
}


class Case(NamedTuple):
    """One layer to check. The cases share few widths, since each width compiles kernels of its own."""

    recipe: str = "bf16"
    dim: int = 384
    hidden_dim: int = 128
    lora: bool = False
    packed: str | None = None  # the format of frozen weights
    rows: tuple[tuple[int, ...], ...] = _ROWS
    routed: bool = False  # whether the layer's own router chooses the experts

    @property
    def bound(self) -> float:
        return _BOUNDS[self.recipe]


CASES = {
    "layer": Case(routed=True),
    **{name: Case(name) for name in PRESETS},
    "bf16-odd-widths": Case(dim=200, hidden_dim=72),
    "lora": Case(lora=True),
    "lora-on-nvfp4": Case(lora=True, packed="nvfp4"),
    "lora-on-mxfp4": Case(lora=True, packed="mxfp4"),
    "lora-on-fp8": Case(lora=True, packed="fp8_128x128"),
    "lora-on-nvfp4-long": Case(lora=True, packed="nvfp4", rows=((1, 4 * SM90_UNPACK_FROM_ROWS, 0, 31),)),
}


def worst_result(case: Case, device: torch.device, backend: str, seed: int = 0) -> tuple[Deviation, str]:
    """Returns the deviation and the name of the output or gradient that is worst against its bounds."""
    torch.manual_seed(seed)  # for stochastic rounding
    generator, found = torch.Generator().manual_seed(seed), []
    for rows in case.rows:
        inputs = _inputs(case, sum(rows) // _TOP_K, generator)
        d_out = torch.randn(inputs["x"].shape, generator=generator).bfloat16()
        if case.routed:
            ours, looped = _layers(case, device, backend)
        else:
            ids = torch.arange(_EXPERTS).repeat_interleave(torch.tensor(rows))
            ids = ids[torch.randperm(len(ids), generator=generator)].view(-1, _TOP_K)
            ours, looped = _experts(case, inputs, ids, device, backend)
        got = _results(ours, {name: t.to(device) for name, t in inputs.items()}, d_out)
        want = _results(looped, {name: t.double() for name, t in inputs.items()}, d_out)
        found += [(each, name) for name in want for each in _deviations(got[name], want[name], name)]
    return max(found, key=lambda each: each[0].share(case.bound))


def _inputs(case: Case, tokens: int, generator: torch.Generator) -> Tensors:
    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator) * shape[-1] ** -0.5

    E, D, F = _EXPERTS, case.dim, case.hidden_dim
    inputs = {"x": drawn(tokens, D) * D**0.5, "w_up": drawn(E, 2 * F, D), "w_down": drawn(E, D, F)}
    if case.routed:
        inputs["w_router"] = drawn(E, D)
    else:
        inputs["expert_weights"] = 0.5 + torch.rand(tokens, _TOP_K, generator=generator)
    inputs = {name: t.bfloat16() for name, t in inputs.items()}
    if case.lora:
        for name, N, K in ("lora_up", 2 * F, D), ("lora_down", D, F):
            inputs |= {f"{name}.a": drawn(E, _RANK, K), f"{name}.b": drawn(E, N, _RANK)}
    return inputs


_Function = Callable[[Tensors], Tensor]


def _layers(case: Case, device: torch.device, backend: str) -> tuple[_Function, _Function]:
    layer = MoE(case.dim, case.hidden_dim, _EXPERTS, _TOP_K, backend=backend, device=device)
    names = {"router.weight": "w_router", "experts.gate_up_proj": "w_up", "experts.down_proj": "w_down"}

    def ours(t: Tensors) -> Tensor:
        return torch.func.functional_call(layer, {key: t[name] for key, name in names.items()}, t["x"])

    return ours, lambda t: reference.moe(t["x"], t["w_router"], t["w_up"], t["w_down"], _TOP_K)


def _experts(
    case: Case, inputs: Tensors, ids: Tensor, device: torch.device, backend: str
) -> tuple[_Function, _Function]:
    """Returns our function and the reference. Packed weights have no gradient, so they leave `inputs`."""
    packed = {
        name: quantize(inputs.pop(name).to(device), case.packed, backend="torch")
        for name in ("w_up", "w_down")
        if case.packed
    }
    values = {name: q.dequantize().cpu().double() for name, q in packed.items()}

    def bound(function: Callable[..., Tensor], **fixed: object) -> _Function:
        def call(t: Tensors) -> Tensor:
            loras = {n: LoRA(t[f"{n}.a"], t[f"{n}.b"], 0.5) for n in ("lora_up", "lora_down") if case.lora}
            return function(**{name: t[name] for name in t if "." not in name}, **loras, **fixed)

        return call

    ours = bound(moe_experts, expert_ids=ids.to(device), recipe=case.recipe, backend=backend, **packed)
    return ours, bound(reference.moe_experts, expert_ids=ids, **values)


def _results(function: _Function, inputs: Tensors, d_out: Tensor) -> Tensors:
    leaves = {name: t.detach().requires_grad_() for name, t in inputs.items()}
    out = function(leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out.to(out))
    named = {f"the gradient of {name}": t for name, t in zip(leaves, gradients, strict=True)}
    return {name: t.detach().cpu().double() for name, t in {"the output": out, **named}.items()}


def _deviations(got: Tensor, want: Tensor, name: str) -> list[Deviation]:
    """Compares each expert or token apart, since the whole would hide a fault in one."""
    if name.endswith("expert_weights"):  # a token's two numbers can cancel
        return [deviation(got, want)]
    parts = [deviation(*pair) for pair in zip(got, want, strict=True)]
    if want.dim() == 3:
        return parts
    slope = deviation(got, want).slope  # four-bit noise alone can move a single token's slope by a quarter
    return [each._replace(slope=slope) for each in parts]
