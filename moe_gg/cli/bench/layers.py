"""The benchmark of the layer: the baseline, the loop and `MoE`, on one set of inputs."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_gg
from moe_gg import reference
from moe_gg.cli.bench import floors, timing
from moe_gg.cli.shapes import Shape
from moe_gg.recipe import PRESETS, Recipe
from moe_gg.runtime.target import resolve_backend
from moe_gg.runtime.torch_private import grouped_mm


class Data(NamedTuple):
    shape: Shape
    x: Tensor
    w_router: nn.Parameter
    w_up: nn.Parameter
    w_down: nn.Parameter
    dout: Tensor
    forced_ids: Tensor | None  # takes the place of the router's ids, after the router has run

    @property
    def leaves(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.x, self.w_router, self.w_up, self.w_down


class Contender(NamedTuple):
    forward: Callable[[], Tensor]
    router_ids: Callable[[], Tensor]
    module: nn.Module | None = None


def skewed_ids(shape: Shape, device: torch.device) -> Tensor:
    """Expert 0 takes a quarter of the rows, the last quarter of the experts none, the others the rest."""
    busy = shape.experts - shape.experts // 4
    ids = torch.randint(min(1, busy - 1), busy, (shape.rows,), device=device)
    ids[torch.randperm(shape.rows, device=device)[: shape.rows // 4]] = 0
    return ids.view(shape.tokens, shape.top_k)


def make_inputs(shape: Shape, device: torch.device, routing: str = "even") -> Data:
    def normal(*size: int, std: float = 1.0) -> Tensor:
        return torch.empty(size, device=device, dtype=torch.bfloat16).normal_(0, std)

    tokens, dim, hidden, experts, _ = shape
    torch.manual_seed(0)
    return Data(
        shape,
        normal(tokens, dim).requires_grad_(),
        nn.Parameter(normal(experts, dim, std=0.02)),
        nn.Parameter(normal(experts, 2 * hidden, dim, std=0.02)),
        nn.Parameter(normal(experts, dim, hidden, std=0.02)),
        normal(tokens, dim),
        skewed_ids(shape, device) if routing == "skewed" else None,
    )


def _route(x: Tensor, w_router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    logits, ids = F.linear(x, w_router).topk(top_k, dim=-1)
    return ids, logits.float().softmax(-1).to(x.dtype)


def _sorted_layer(
    x: Tensor, w_router: Tensor, w_up: Tensor, w_down: Tensor, top_k: int, forced_ids: Tensor | None
) -> Tensor:
    """Sort by expert, two grouped GEMMs, gather back: what a careful PyTorch user writes."""
    ids, p = _route(x, w_router, top_k)
    ids, order = (ids if forced_ids is None else forced_ids).flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(len(w_up), device=x.device), right=True).int()
    back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    gate, up = grouped_mm(x[order // top_k], w_up.mT, offs=ends).chunk(2, -1)
    y = grouped_mm(F.silu(gate) * up, w_down.mT, offs=ends)
    return (y[back].view(len(x), top_k, -1) * p[..., None]).sum(1)


def _looped_layer(inputs: Data, ids: Tensor, p: Tensor) -> Tensor:
    ids = ids if inputs.forced_ids is None else inputs.forced_ids
    return reference.moe_experts(inputs.x, ids, p, inputs.w_up, inputs.w_down)


def loop(inputs: Data) -> Contender:
    route = partial(_route, inputs.x, inputs.w_router, inputs.shape.top_k)
    return Contender(lambda: _looped_layer(inputs, *route()), lambda: route()[0])


def baseline(inputs: Data) -> Contender:
    # With fullgraph, passing Dynamo's recompile limit is an error; without, it would run uncompiled.
    layer = torch.compile(_sorted_layer, dynamic=False, fullgraph=True)
    top_k = inputs.shape.top_k
    return Contender(lambda: layer(*inputs.leaves, top_k, inputs.forced_ids), loop(inputs).router_ids)


def ours(inputs: Data, recipe: Recipe | str = "bf16", backend: str = "auto") -> Contender:
    x = inputs.x
    routing = moe_gg.RoutingConfig(renormalize=True)  # as the peers do, with top_k=1 too
    layer = moe_gg.MoE(
        *inputs.shape[1:], routing=routing, recipe=recipe, backend=backend, device=x.device, dtype=x.dtype
    )
    layer.router.weight = inputs.w_router
    layer.experts.gate_up_proj, layer.experts.down_proj = inputs.w_up, inputs.w_down
    if inputs.forced_ids is not None:
        forced_ids = inputs.forced_ids.to(layer.router(x)[0].dtype)
        layer.router.register_forward_hook(lambda module, args, routed: (forced_ids, routed[1]))
    return Contender(lambda: layer(x), lambda: layer.router.forward(x)[0], layer)  # `forward` skips the hook


def step(contender: Contender, inputs: Data) -> tuple[Tensor, ...]:
    """Runs forward and backward, and returns the output and the gradients of `inputs.leaves`."""
    out = contender.forward()
    return out.detach(), *torch.autograd.grad(out, inputs.leaves, inputs.dout)


def accumulate(contender: Contender, inputs: Data, count: int, in_place: bool = False) -> list[Tensor]:
    """Runs `count` steps, and returns the last one's results, but with the weights' gradients summed."""
    module = contender.module
    with nullcontext() if module is None else moe_gg.reuse_weight_casts(module, accumulate=in_place):
        for _ in range(count):
            inputs.x.grad = None
            out = contender.forward()
            out.backward(inputs.dout)
    results = [out.detach()]
    for leaf in inputs.leaves:
        results.append(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
        leaf.grad = None
    return results


def errors(contender: Contender, inputs: Data, result: Sequence[Tensor]) -> timing.Errors:
    """Compares a step with the loop, which is given the contender's expert ids, as near ties may flip."""
    ids = contender.router_ids().long()
    p = F.linear(inputs.x, inputs.w_router).gather(1, ids).float().softmax(-1).to(inputs.x.dtype)
    want = step(Contender(lambda: _looped_layer(inputs, ids, p), lambda: ids), inputs)
    return timing.relative_errors(("out", "dx", "dw_router", "dw_up", "dw_down"), result, want)


def rows(inputs: Data, args: argparse.Namespace, ceilings: timing.Ceilings | None) -> Iterator[timing.Row]:
    """Checks each contender and, unless it fails, measures its memory and its time per micro-batch."""
    device, count = inputs.x.device, args.accumulate
    peers: dict[str, Callable[[Data], Contender]] = {"baseline": baseline, "loop": loop}
    entries = [(name, make, PRESETS["bf16"]) for name, make in peers.items() if name in args.against]
    for recipe, backend in product(args.recipe, args.backend):
        name = f"{recipe.name} {resolve_backend(backend, inputs.x)}"
        entries.append((name, partial(ours, recipe=recipe, backend=backend), recipe))
    for name, make, recipe in entries:
        contender = make(inputs)
        once = partial(step, contender, inputs)
        row = {"contender": name} | timing.check(once, partial(errors, contender, inputs), device, recipe)
        if "failed" not in row:
            timed = once if count == 1 else partial(accumulate, contender, inputs, count)
            row |= timing.gpu_memory(contender.forward, timed) if inputs.x.is_cuda else {}
            ms = timing.median_ms(timed, device, args.seconds, calls=max(4, 8 // count)) / count
            row |= {"ms": ms, "tflops": inputs.shape.flops / ms / 1e9}
            if args.kernels and name != "loop":
                ids = contender.router_ids() if inputs.forced_ids is None else inputs.forced_ids
                row["kernels"] = floors.listed(once, inputs.shape, ids, ceilings, recipe)
        yield row
