"""Names the steps in a layer's kernel trace, each with the least time that its FLOPs or bytes allow."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.cli.bench.timing import Ceilings, Row, Workload, narrowest_bits, trace_kernels
from moe_gg.cli.cost_model import moe_gemms
from moe_gg.cli.shapes import Shape
from moe_gg.recipe import Recipe
from moe_gg.runtime.launch import listener

_BASELINE_STEPS = ("up", "down", "down wgrad", "down dgrad", "up wgrad", "up dgrad")


class Kernel(NamedTuple):
    name: str
    ms: float
    step: str = ""
    floor_ms: float | None = None


class Launch(NamedTuple):
    name: str
    step: str  # as the pass labelled it
    gemm: str = ""  # the kernel that `select` chose, if this launch is the step's GEMM
    nbytes: int = 0  # of its tensors


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, tuple):
        return [t for part in value for t in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def launches(step: Workload) -> list[Launch]:
    """Runs the step once more, and returns the kernels that moe_gg launches in it."""
    found = []

    def note(compiled: object, grid: object, arguments: object) -> None:
        nbytes = sum({t.data_ptr(): t.nbytes for t in _tensors(arguments)}.values())
        found.append(Launch(getattr(compiled, "name", ""), listener.step, listener.gemm, nbytes))

    listener.on_launch = note
    try:
        with torch.autograd.set_multithreading_enabled(False):  # the listener hears this thread alone
            step()
    finally:
        listener.on_launch = None
    # A GEMM's launcher may run smaller kernels too, such as the gather of the router's weights.
    largest = {each.step: each for each in sorted(found, key=lambda each: each.nbytes) if each.gemm}
    return [each if each is largest.get(each.step) else each._replace(gemm="") for each in found]


def name_steps(
    trace: list[tuple[str, float]], ours: list[Launch], shape: Shape, active: int, rates: Ceilings, fp8: bool
) -> list[Kernel]:
    """Labels a trace by step. `active` experts have rows. If `ours` is empty, it labels torch's six GEMMs."""
    grouped = [name for name, _ in trace if "GroupProblemShape" in name]
    if not ours and len(grouped) == len(_BASELINE_STEPS):
        ours = [Launch(name, step, "torch") for name, step in zip(grouped, _BASELINE_STEPS, strict=True)]
    gemms, kernels, waiting = moe_gemms(shape, active), [], ours[::-1]
    for name, ms in trace:
        if not waiting or waiting[-1].name != name:
            kernels.append(Kernel(name, ms))
        elif (launch := waiting.pop()).gemm and launch.step in gemms:
            flops, read, written = gemms[launch.step]
            rate, nbytes = (rates.fp8, read) if fp8 else (rates.bf16, 2 * read)
            least = max(flops / rate, (nbytes + 2 * written) / rates.copy)
            kernels.append(Kernel(name, ms, f"{launch.step}: {launch.gemm}", least / 1e9))
        else:
            kernels.append(Kernel(name, ms, launch.step, launch.nbytes / rates.copy / 1e9))
    return kernels


def listed(step: Workload, shape: Shape, ids: Tensor, ceilings: Ceilings | None, recipe: Recipe) -> list[Row]:
    """Lists a step's kernels in launch order and, given the ceilings, the least time that each could take."""
    trace, fp8 = trace_kernels(step, ids.device), narrowest_bits(recipe) == 8
    if ceilings is None:
        return [Kernel(*launch)._asdict() for launch in trace]
    return [k._asdict() for k in name_steps(trace, launches(step), shape, len(ids.unique()), ceilings, fp8)]
