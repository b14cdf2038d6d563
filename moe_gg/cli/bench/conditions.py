"""The layer under the conditions of a real training step, each beside the plain step of the benchmark."""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import cycle, product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import moe_gg
from moe_gg.cli.bench import layers, timing
from moe_gg.cli.bench.layers import Contender, Data
from moe_gg.cli.bench.timing import Row
from moe_gg.kernels import held_sms
from moe_gg.recipe import Recipe
from moe_gg.runtime.target import resolve_backend, triton_obstacle

MICRO_BATCHES, TOKENS, HELD_SMS = 4, 2048, 16
_TURNS = 3


class Case(NamedTuple):
    inputs: Data
    make: Callable[[Data], Contender]
    offsets: Iterator[int]  # added to token counts; shared by all recipes, as the router's kernels are


class Trial(NamedTuple):
    call: timing.Workload
    plain: timing.Workload
    errors: Callable[[], dict[str, float]]  # makes a call, and compares its results with the loop's
    steps: int = 1  # layer steps in each call of `call` or `plain`
    around: Callable[[float], AbstractContextManager[object]] = contextlib.nullcontext  # wraps a timed turn


def _repeated(case: Case, steps: int) -> timing.Workload:
    step = partial(layers.step, case.make(case.inputs), case.inputs)

    def call() -> None:
        for _ in range(steps):
            step()

    return call


@contextlib.contextmanager
def accumulation(case: Case) -> Iterator[Trial]:
    """Trains fp32 weights under autocast, and sums the micro-batches in their `.grad`."""
    x, *weights = case.inputs.leaves
    masters = [nn.Parameter(w.detach().float()) for w in weights]
    inputs = case.inputs._replace(w_router=masters[0], w_up=masters[1], w_down=masters[2])
    layer = case.make(inputs)
    module = layer.module
    assert module is not None
    autocast = partial(torch.autocast, x.device.type, torch.bfloat16)

    def call() -> tuple[Any, ...]:
        with moe_gg.reuse_weight_casts(module, accumulate=True):
            for _ in range(MICRO_BATCHES):
                with autocast():
                    out = layer.forward()
                out.backward(inputs.dout)
                dx, x.grad = x.grad, None
        results = out.detach(), dx, *(w.grad for w in masters)
        module.zero_grad()
        return results

    def errors() -> dict[str, float]:
        out, dx, *sums = call()
        with autocast():
            ids = layer.router_ids()
        results = out, dx, *(each / MICRO_BATCHES for each in sums)
        return layers.errors(results, layer._replace(router_ids=lambda: ids), case.inputs)

    yield Trial(call, _repeated(case, MICRO_BATCHES), errors, MICRO_BATCHES)


@contextlib.contextmanager
def new_counts(case: Case) -> Iterator[Trial]:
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

    def errors() -> dict[str, float]:
        each = batch(tokens + next(case.offsets))
        return layers.errors(layers.step(*each), *each)

    yield Trial(lambda: pair(next(case.offsets)), lambda: pair(0), errors, 2)


@contextlib.contextmanager
def shared_gpu(case: Case) -> Iterator[Trial]:
    """Another kernel holds some SMs all the while."""
    layer, around = case.make(case.inputs), partial(held_sms.holding, HELD_SMS, case.inputs.x.device)
    step = partial(layers.step, layer, case.inputs)

    def errors() -> dict[str, float]:
        step()  # to load a kernel, CUDA may wait for those that are running
        with around(0):
            results = step()
        return layers.errors(results, layer, case.inputs)

    yield Trial(step, step, errors, around=around)


@contextlib.contextmanager
def expert_parallel(case: Case) -> Iterator[Trial]:
    """A single rank sends every token to itself through NCCL, or on a CPU through gloo."""
    from torch.distributed.device_mesh import init_device_mesh

    x, layer = case.inputs.x, case.make(case.inputs)
    assert layer.module is not None
    dist.init_process_group("nccl" if x.is_cuda else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        moe_gg.expert_parallel(layer.module, init_device_mesh(x.device.type, (1,)))
        w_up, w_down = layer.module.get_submodule("experts").parameters()
        step = partial(layers.step, layer, case.inputs._replace(w_up=w_up, w_down=w_down))

        def errors() -> dict[str, float]:
            results: list[Tensor] = [t.to_local() if hasattr(t, "to_local") else t for t in step()]
            return layers.errors(tuple(results), layer, case.inputs)

        yield Trial(step, _repeated(case, 1), errors)
    finally:
        dist.destroy_process_group()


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


def _measure(trial: Trial, device: torch.device, allowed: float, seconds: float) -> Row:
    """Times the trial and the plain step in turns, so that both meet the same clock and the same host."""
    errors, first_call_s = timing.first_call(trial.errors, device)
    row = {"first_call_s": first_call_s, **timing.judge(errors, allowed)}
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
    for name, source, backend in product(names, args.recipe, args.backend):
        recipe, make = Recipe.load(source), partial(layers.ours, recipe=source, backend=backend)
        allowed = timing.ALLOWED_ERROR[timing.narrowest_bits(recipe)]
        with CONDITIONS[name](Case(inputs, make, offsets)) as trial:
            row = _measure(trial, device, allowed, args.seconds)
        contender = f"{name}, {recipe.name} {resolve_backend(backend, inputs.x)}"
        yield {"contender": contender, "under": name, **row}
