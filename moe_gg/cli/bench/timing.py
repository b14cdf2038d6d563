"""How the benchmarks measure: sustained time, memory, a kernel trace and the device's ceilings."""

import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from moe_gg.recipe import Recipe
from moe_gg.runtime.torch_private import scaled_mm

Workload = Callable[[], object]
Row = dict[str, Any]  # one result, as the benchmark's JSON holds it
_Result = TypeVar("_Result")

# Relative error allowed against the loop, by the narrowest element of a recipe. Rounding alone gives
# about 0.006, 0.07 to 0.1, and 0.25 to 0.35; zeros give 1, and wrong experts 1.4.
ALLOWED_ERROR = {16: 0.02, 8: 0.16, 4: 0.55}


class Ceilings(NamedTuple):
    """Sustained rates of dense GEMMs, in TFLOP/s, and of a copy (read plus write), in TB/s."""

    bf16: float
    fp8: float
    copy: float


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def first_call(fn: Callable[[], _Result], device: torch.device) -> tuple[_Result, float]:
    """Returns the call's result, and the seconds that it took, compilation included."""
    synchronize(device)
    start = time.perf_counter()
    result = fn()
    synchronize(device)
    return result, time.perf_counter() - start


def median_ms(fn: Workload, device: torch.device, seconds: float = 0.8, calls: int = 8) -> float:
    """Times back-to-back calls and takes the later half's median: short bursts miss the power limit."""
    end = time.perf_counter() + seconds
    if device.type == "cuda":
        events: list[torch.cuda.Event] = []
        while time.perf_counter() < end or len(events) < calls:
            fn()
            events.append(torch.cuda.Event(enable_timing=True))
            events[-1].record()
            if len(events) > 2:  # the host stays two calls ahead, so `seconds` is device time
                events[-3].synchronize()
        events[-1].synchronize()  # not the device, on which another stream may still be running
        times = [a.elapsed_time(b) for a, b in pairwise(events)]
    else:
        marks: list[float] = []
        while time.perf_counter() < end or len(marks) < calls:
            fn()
            marks.append(time.perf_counter())
        times = [1e3 * (b - a) for a, b in pairwise(marks)]
    return statistics.median(times[len(times) // 2 :])


def saved_mib(forward: Callable[[], Tensor]) -> float:
    """Measures the GPU memory that a forward pass holds for backward, beyond its inputs and its output."""
    before = torch.cuda.memory_allocated()
    out = forward()
    return (torch.cuda.memory_allocated() - before - out.nbytes) / 2**20


def peak_mib(fn: Workload) -> float:
    """Measures the most GPU memory in use during a call, beyond what was in use before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    fn()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def trace(fn: Workload, device: torch.device) -> list[tuple[str, float]]:
    """Lists (name, ms) of one call's GPU kernels in launch order; on a CPU, of its outermost operators."""
    on_gpu = device.type == "cuda"
    synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        fn()
        synchronize(device)
    events = [
        event
        for event in profiler.events()
        if (event.device_type == DeviceType.CUDA if on_gpu else event.cpu_parent is None)
    ]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us() / 1e3) for event in events]


def copy_rate(device: torch.device, seconds: float, nbytes: int = 2**30) -> float:
    source = torch.ones(nbytes // 4, device=device)
    target = torch.empty_like(source)
    return 2 * nbytes / median_ms(lambda: target.copy_(source), device, seconds) / 1e9


def measure_ceilings(device: torch.device, seconds: float = 0.8, size: int = 8192) -> Ceilings:
    """Measures peak rates on random operands: the power drawn, and so the clock, depends on the data."""
    a, b = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    bf16 = fp8 = 2 * size**3 / median_ms(lambda: a @ b.T, device, seconds) / 1e9
    if torch.cuda.get_device_capability(device) >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=device)
        ms = median_ms(lambda: scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype), device, seconds)
        fp8 = 2 * size**3 / ms / 1e9
    return Ceilings(bf16, fp8, copy_rate(device, seconds))


def relative_error(got: Tensor, want: Tensor) -> float:
    error, size = (torch.linalg.vector_norm(t, dtype=torch.float32) for t in (got - want, want))
    return (error / size.clamp(min=1e-30)).item()


def narrowest_bits(recipe: Recipe) -> int:
    gemms = [p for p in (recipe.forward, recipe.dgrad, recipe.wgrad) if p]
    elements = [cast.format.element for p in gemms for cast in (p.left, p.right) if cast]
    return min((4 if element == "e2m1" else 8 for element in elements), default=16)


def judge(errors: dict[str, float], allowed: float) -> Row:
    """Returns the worst error or, if that is too large, why the contender failed and is not to be timed."""
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    if errors[worst] <= allowed:
        return {"error": errors[worst]}
    return {"failed": f"{worst} is off by {errors[worst]:.3g}, and {allowed} is allowed"}
