"""The layer under the conditions of a real training step, each beside the plain step of the benchmark."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import cycle, product
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import moe_gg
from moe_gg.cli.bench import layers, timing
from moe_gg.cli.bench.layers import Contender, Data
from moe_gg.cli.bench.timing import Errors, Row
from moe_gg.kernels import held_sms
from moe_gg.recipe import Recipe
from moe_gg.runtime.target import resolve_backend, triton_obstacle

MICRO_BATCHES, TOKENS, HELD_SMS = 4, 2048, 16
_TURNS = 3


class Case(NamedTuple):
    inputs: Data
    make: Callable[[Data], Contender]
    offsets: Iterator[int]  # added to token counts; shared by all recipes, as the router's kernels are
    cleanup: ExitStack  # closed once the trial has been timed


class Trial(NamedTuple):
    call: timing.Workload
    plain: timing.Workload
    errors: Callable[[], Errors]  # makes a call, and compares its results with the loop's
    steps: int = 1  # layer steps in each call of `call` or `plain`
    around: Callable[[float], AbstractContextManager[object]] = nullcontext  # wraps a timed turn


def _repeated(case: Case, steps: int) -> timing.Workload:
    step = partial(layers.step, case.make(case.inputs), case.inputs)

    def call() -> None:
        for _ in range(steps):
            step()

    return call


def accumulation(case: Case) -> Trial:
    """Trains fp32 weights under autocast, and sums the micro-batches in their `.grad`."""
    w_router, w_up, w_down = (nn.Parameter(w.detach().float()) for w in case.inputs.leaves[1:])
    inputs = case.inputs._replace(w_router=w_router, w_up=w_up, w_down=w_down)
    layer, autocast = case.make(inputs), torch.autocast(inputs.x.device.type, torch.bfloat16)
    layer = layer._replace(forward=autocast(layer.forward), router_ids=autocast(layer.router_ids))
    call = partial(layers.accumulate, layer, inputs, MICRO_BATCHES, in_place=True)

    def errors() -> Errors:
        out, dx, *sums = call()
        return layers.errors(layer, case.inputs, [out, dx, *(each / MICRO_BATCHES for each in sums)])

    return Trial(call, _repeated(case, MICRO_BATCHES), errors, MICRO_BATCHES)


def new_counts(case: Case) -> Trial:
    """Each call steps at the fixed token count plus an offset, then minus it. The offset grows each call."""
    tokens, layer = min(case.inputs.shape.tokens, TOKENS), case.make(case.inputs).module
    assert layer is not None
    x, dout = (torch.randn_like(t[:1].expand(2 * tokens, -1)) for t in (case.inputs.x, case.inputs.dout))

    def batch(count: int) -> tuple[Contender, Data]:
        inputs = case.inputs._replace(x=x[:count].requires_grad_(), dout=dout[:count])
        return Contender(lambda: layer(inputs.x), lambda: layer.get_submodule("router")(inputs.x)[0]), inputs

    def pair(offset: int) -> None:
        layers.step(*batch(tokens + offset))
        layers.step(*batch(tokens - offset))

    def errors() -> Errors:
        each = batch(tokens + next(case.offsets))
        return layers.errors(*each, layers.step(*each))

    return Trial(lambda: pair(next(case.offsets)), lambda: pair(0), errors, 2)


def shared_gpu(case: Case) -> Trial:
    """Another kernel holds some SMs all the while."""
    layer, around = case.make(case.inputs), partial(held_sms.holding, HELD_SMS, case.inputs.x.device)
    step = partial(layers.step, layer, case.inputs)

    def errors() -> Errors:
        step()  # to load a kernel, CUDA may wait for those that are running
        with around(0):
            results = step()
        return layers.errors(layer, case.inputs, results)

    return Trial(step, step, errors, around=around)


def expert_parallel(case: Case) -> Trial:
    """A single rank sends every token to itself through NCCL, or on a CPU through gloo."""
    from torch.distributed.device_mesh import init_device_mesh

    x, layer = case.inputs.x, case.make(case.inputs)
    assert layer.module is not None
    dist.init_process_group("nccl" if x.is_cuda else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    case.cleanup.callback(dist.destroy_process_group)
    moe_gg.expert_parallel(layer.module, init_device_mesh(x.device.type, (1,)))
    w_up, w_down = layer.module.get_submodule("experts").parameters()
    step = partial(layers.step, layer, case.inputs._replace(w_up=w_up, w_down=w_down))

    def errors() -> Errors:
        results = [t.to_local() if hasattr(t, "to_local") else t for t in step()]
        return layers.errors(layer, case.inputs, results)

    return Trial(step, _repeated(case, 1), errors)


CONDITIONS = {
    each.__name__.replace("_", "-"): each for each in (accumulation, new_counts, shared_gpu, expert_parallel)
}


def obstacle(name: str, device: torch.device) -> str | None:
    """Returns why the named condition cannot be set up on this machine, or None if it can."""
    if name == "shared-gpu":
        return triton_obstacle(device, torch.bfloat16) if device.type == "cuda" else "it needs a GPU"
    if name == "expert-parallel":
        usable = dist.is_available() and (device.type != "cuda" or dist.is_nccl_available())
        return None if usable else "this torch is built without NCCL or torch.distributed"
    return None


def _measure(trial: Trial, device: torch.device, recipe: Recipe, seconds: float) -> Row:
    """Times the trial and the plain step in turns, so that both meet the same clock and the same host."""
    row = timing.check(trial.errors, lambda errors: errors, device, recipe)
    if "failed" in row:
        return row
    for call in [trial.plain, trial.call] * 2:
        call()
    median_ms = partial(timing.median_ms, device=device, seconds=seconds / _TURNS, calls=4)
    plain, ours = [], []
    for _ in range(_TURNS):
        plain.append(median_ms(trial.plain))
        with trial.around(seconds / _TURNS):
            ours.append(median_ms(trial.call))
    ms, plain_ms = (statistics.median(times) / trial.steps for times in (ours, plain))
    return row | {"ms": ms, "plain_ms": plain_ms, "over_plain": ms / plain_ms}


def rows(inputs: Data, args: argparse.Namespace) -> Iterator[Row]:
    device = inputs.x.device
    offsets = cycle(range(1, max(2, min(inputs.shape.tokens, TOKENS))))
    names = args.under or [name for name in CONDITIONS if not obstacle(name, device)]
    for name, recipe, backend in product(names, args.recipe, args.backend):
        make = partial(layers.ours, recipe=recipe, backend=backend)
        with ExitStack() as cleanup:
            trial = CONDITIONS[name](Case(inputs, make, offsets, cleanup))
            row = _measure(trial, device, recipe, args.seconds)
        contender = f"{name}, {recipe.name} {resolve_backend(backend, inputs.x)}"
        yield {"contender": contender, "under": name, **row}
