"""The benchmark of LoRA on one layer's frozen experts, beside the same experts without it."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

import moe_gg
from moe_gg import reference
from moe_gg.cli.bench import floors, layers, timing
from moe_gg.cli.bench.timing import Row
from moe_gg.layers.checks import Weight
from moe_gg.recipe import Recipe

_SCALE = 2.0
_RESULTS = ("out", "dx", "dp", "da_up", "db_up", "da_down", "db_down")


class Case(NamedTuple):
    """The router is left out: its ids and weights are given, and the weights take a gradient."""

    x: Tensor
    ids: Tensor
    p: Tensor
    dout: Tensor
    weights: Sequence[Weight]
    factors: Sequence[Tensor]  # a and b of the up projection, then of the down one; none without LoRA

    def forward(self, experts: Callable[..., Tensor]) -> Tensor:
        pairs = zip(("lora_up", "lora_down"), self.factors[::2], self.factors[1::2], strict=False)
        updates = {name: moe_gg.LoRA(a, b, _SCALE) for name, a, b in pairs}
        return experts(self.x, self.ids, self.p, *self.weights, **updates)

    def step(self, experts: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        """Runs forward and backward, and returns the tensors that `_RESULTS` names."""
        out = self.forward(experts)
        return out.detach(), *torch.autograd.grad(out, (self.x, self.p, *self.factors), self.dout)


def _factors(weight: Tensor, rank: int) -> list[Tensor]:
    """Draws fp32 factors with peft's strides. The update is half the weight's size, so losing it shows."""
    E, N, K = weight.shape
    a = torch.randn(E, rank, K, device=weight.device) * weight[0].float().std()
    b = torch.randn(N, rank, E, device=weight.device) * (0.5 / _SCALE * rank**-0.5)
    return [a.requires_grad_(), b.permute(2, 0, 1).requires_grad_()]


def _case(data: layers.Data, rank: int) -> Case:
    tokens, _, _, experts, top_k = data.shape
    scores, ids = torch.randn(tokens, experts, device=data.x.device).topk(top_k)
    ids = ids if data.forced_ids is None else data.forced_ids
    p, weights = scores.softmax(-1).to(data.x.dtype), (data.w_up.detach(), data.w_down.detach())
    factors = [factor for weight in weights for factor in _factors(weight, rank)]
    return Case(data.x, ids, p.requires_grad_(), data.dout, weights, factors)


def _errors(case: Case, result: Sequence[Tensor]) -> timing.Errors:
    """Compares a step with the reference, which runs in fp32 on the values that the weights hold."""
    weights = [w.float() if isinstance(w, Tensor) else w.dequantize() for w in case.weights]
    exact = case._replace(x=case.x.float(), p=case.p.float(), dout=case.dout.float(), weights=weights)
    return timing.relative_errors(_RESULTS, result, exact.step(reference.moe_experts))


def _measure(case: Case, experts: Callable[..., Tensor], recipe: Recipe, seconds: float) -> Row:
    step, device = partial(case.step, experts), case.x.device
    row = timing.check(step, partial(_errors, case), device, recipe)
    if "failed" in row:
        return row
    row |= timing.gpu_memory(partial(case.forward, experts), step) if case.x.is_cuda else {}
    return row | {"ms": timing.median_ms(step, device, seconds)}


def _stored(weight: Weight, format: str) -> Weight:
    """Casts a weight as a loaded model holds it: NVFP4 has a global scale for each output channel."""
    if format == "bf16" or not isinstance(weight, Tensor):
        return weight
    q = moe_gg.quantize(weight, format)
    if q.global_scale is None:
        return q
    return replace(q, global_scale=q.global_scale[:, None].repeat(1, q.shape[1]))


def rows(inputs: layers.Data, args: argparse.Namespace, ceilings: timing.Ceilings | None) -> Iterator[Row]:
    """Times the frozen layer and then the same with LoRA, for each format of experts, recipe and backend."""
    case = _case(inputs, args.lora)
    bf16_ms: dict[tuple[str, str], float] = {}  # by what is trained and the backend
    for format in sorted(args.experts, key=lambda name: name != "bf16"):
        stored = [_stored(w, format) for w in case.weights]
        for recipe, backend in product(args.recipe, args.backend):
            experts, frozen_ms = partial(moe_gg.moe_experts, recipe=recipe, backend=backend), None
            for kind, factors in ("frozen", ()), ("LoRA", case.factors):
                each = case._replace(weights=stored, factors=factors)
                row = {"contender": f"{kind}, {format}, {recipe.name} {backend}", "experts_format": format}
                row |= _measure(each, experts, recipe, args.seconds)
                if ms := row.get("ms"):
                    if format == recipe.name == "bf16":
                        bf16_ms[kind, backend] = ms
                    row["over_frozen"], frozen_ms = frozen_ms and ms / frozen_ms, ms
                    row["over_bf16"] = ms / bf16_ms[kind, backend] if (kind, backend) in bf16_ms else None
                    if args.kernels:
                        step = partial(each.step, experts)
                        row["kernels"] = floors.listed(step, inputs.shape, case.ids, ceilings, recipe)
                yield row
