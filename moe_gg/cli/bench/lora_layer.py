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
from moe_gg.cli.shapes import Shape
from moe_gg.layers.checks import Weight
from moe_gg.recipe import Recipe

_SCALE = 2.0
_RESULTS = ("out", "dx", "dp", "da_up", "db_up", "da_down", "db_down")


class Case(NamedTuple):
    """The router is left out: its ids and weights are given, and the weights take a gradient."""

    shape: Shape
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


def make_case(shape: Shape, device: torch.device, routing: str, rank: int) -> Case:
    data = layers.make_inputs(shape, device, routing)
    scores, ids = torch.randn(shape.tokens, shape.experts, device=device).topk(shape.top_k)
    ids = ids if data.forced_ids is None else data.forced_ids
    p, weights = scores.softmax(-1).to(data.x.dtype), (data.w_up.detach(), data.w_down.detach())
    factors = [factor for weight in weights for factor in _factors(weight, rank)]
    return Case(shape, data.x, ids, p.requires_grad_(), data.dout, weights, factors)


def _loop_results(case: Case) -> tuple[Tensor, ...]:
    """Runs the reference in fp32, on the values that the weights hold."""
    weights = [w.float() if isinstance(w, Tensor) else w.dequantize() for w in case.weights]
    exact = case._replace(x=case.x.float(), p=case.p.float(), dout=case.dout.float(), weights=weights)
    return exact.step(reference.moe_experts)


def _measure(case: Case, experts: Callable[..., Tensor], allowed: float, seconds: float) -> Row:
    step, device = partial(case.step, experts), case.x.device
    result, first_call_s = timing.first_call(step, device)
    errors = map(timing.relative_error, result, _loop_results(case))
    row = {"first_call_s": first_call_s, **timing.judge(dict(zip(_RESULTS, errors, strict=False)), allowed)}
    del result
    if "failed" in row:
        return row
    if case.x.is_cuda:
        row |= {
            "saved_mib": timing.saved_mib(partial(case.forward, experts)),
            "peak_mib": timing.peak_mib(step),
        }
    return row | {"ms": timing.median_ms(step, device, seconds)}


def _stored(weight: Weight, format: str) -> Weight:
    """Casts a weight as a loaded model holds it: NVFP4 has a global scale for each output channel."""
    if format == "bf16" or not isinstance(weight, Tensor):
        return weight
    q = moe_gg.quantize(weight, format)
    if q.global_scale is None:
        return q
    return replace(q, global_scale=q.global_scale[:, None].repeat(1, q.shape[1]))


def rows(case: Case, args: argparse.Namespace, ceilings: timing.Ceilings | None) -> Iterator[Row]:
    """Times the frozen layer and then the same with LoRA, for each format of experts, recipe and backend."""
    bf16_ms: dict[tuple[str, str], float] = {}  # by what is trained and the backend
    for format in sorted(args.experts, key=lambda name: name != "bf16"):
        stored = [_stored(w, format) for w in case.weights]
        for source, backend in product(args.recipe, args.backend):
            recipe, frozen_ms = Recipe.load(source), None
            experts = partial(moe_gg.moe_experts, recipe=recipe, backend=backend)
            bits = timing.narrowest_bits(recipe)
            for kind, factors in ("frozen", ()), ("LoRA", case.factors):
                each = case._replace(weights=stored, factors=factors)
                row = {"contender": f"{kind}, {format}, {recipe.name} {backend}", "experts_format": format}
                row |= _measure(each, experts, timing.ALLOWED_ERROR[bits], args.seconds)
                if ms := row.get("ms"):
                    if format == recipe.name == "bf16":
                        bf16_ms[kind, backend] = ms
                    row["over_frozen"], frozen_ms = frozen_ms and ms / frozen_ms, ms
                    row["over_bf16"] = ms / bf16_ms[kind, backend] if (kind, backend) in bf16_ms else None
                    if args.kernels:
                        step = partial(each.step, experts)
                        row["kernels"] = floors.listed(step, case.shape, case.ids, ceilings, bits == 8)
                yield row
