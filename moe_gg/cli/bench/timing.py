"""How the benchmarks measure: sustained time, memory, a kernel trace and the device's ceilings."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from moe_gg.integrations.parity.bounds import deviation
from moe_gg.recipe import Recipe
from moe_gg.runtime.torch_private import scaled_mm

Workload = Callable[[], object]
Row = dict[str, Any]  # one result, as the benchmark's JSON holds it
Errors = dict[str, float]  # relative errors, by the tensor's name
_Result = TypeVar("_Result")

# Relative error allowed against the loop, by the narrowest element of a recipe. Rounding alone gives
# about 0.006, 0.07 to 0.1, and 0.25 to 0.35; zeros give 1, and wrong experts 1.4.
_ALLOWED_ERROR = {16: 0.02, 8: 0.16, 4: 0.55}


class Ceilings(NamedTuple):
    """Sustained rates of dense GEMMs, in TFLOP/s, and of a copy (read plus write), in TB/s."""

    bf16: float
    fp8: float
    copy: float


def first_call(fn: Callable[[], _Result], device: torch.device) -> tuple[_Result, float]:
    """Returns the call's result, and the seconds that it took, compilation included."""
    torch.get_device_module(device).synchronize(device)
    start = time.perf_counter()
    result = fn()
    torch.get_device_module(device).synchronize(device)
    return result, time.perf_counter() - start


def median_ms(fn: Workload, device: torch.device, seconds: float, calls: int = 8) -> float:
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
        times = []
        while time.perf_counter() < end or len(times) < calls:
            times.append(1e3 * first_call(fn, device)[1])
    return statistics.median(times[len(times) // 2 :])


def gpu_memory(forward: Callable[[], Tensor], step: Workload) -> Row:
    """Measures what a forward pass saves for backward, and a step's peak, each beyond what was in use."""
    before, out = torch.cuda.memory_allocated(), forward()
    saved = torch.cuda.memory_allocated() - before - out.nbytes
    del out
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return {"saved_mib": saved / 2**20, "peak_mib": (torch.cuda.max_memory_allocated() - before) / 2**20}


def trace_kernels(fn: Workload, device: torch.device) -> list[tuple[str, float]]:
    """Lists (name, ms) of one call's GPU kernels in launch order; on a CPU, of its outermost operators."""
    on_gpu = device.type == "cuda"
    torch.get_device_module(device).synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        fn()
        torch.get_device_module(device).synchronize(device)
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    events = [e for e in events if (e.device_type == DeviceType.CUDA if on_gpu else e.cpu_parent is None)]
    return [(event.name, event.time_range.elapsed_us() / 1e3) for event in events]


def copy(device: torch.device, nbytes: int) -> Workload:
    """Returns a copy to time, whose reads and writes together move `nbytes`."""
    source = torch.ones(nbytes // 8, device=device)
    return partial(torch.empty_like(source).copy_, source)


def measure_ceilings(device: torch.device, seconds: float) -> Ceilings:
    """Measures peak rates on random operands: the power drawn, and so the clock, depends on the data."""
    size, nbytes = 8192, 2**31
    a, b = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    bf16 = fp8 = 2 * size**3 / median_ms(lambda: a @ b.T, device, seconds) / 1e9
    if torch.cuda.get_device_capability(device) >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=device)
        ms = median_ms(lambda: scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype), device, seconds)
        fp8 = 2 * size**3 / ms / 1e9
    return Ceilings(bf16, fp8, nbytes / median_ms(copy(device, nbytes), device, seconds) / 1e9)


def relative_errors(names: Iterable[str], got: Iterable[Tensor], want: Iterable[Tensor]) -> Errors:
    pairs = zip(got, want, strict=True)
    return {name: deviation(*pair).error for pair, name in zip(pairs, names, strict=False)}


def narrowest_bits(recipe: Recipe) -> int:
    gemms = [p for p in (recipe.forward, recipe.dgrad, recipe.wgrad) if p]
    elements = [cast.format.element for p in gemms for cast in (p.left, p.right) if cast]
    return min((4 if element == "e2m1" else 8 for element in elements), default=16)


def judge(errors: Errors, allowed: float) -> Row:
    """Returns the worst error or, if that is too large, why the contender failed and is not to be timed."""
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    if errors[worst] <= allowed:
        return {"error": errors[worst]}
    return {"failed": f"{worst} is off by {errors[worst]:.3g}, and {allowed} is allowed"}


def check(
    call: Callable[[], _Result], compare: Callable[[_Result], Errors], device: torch.device, recipe: Recipe
) -> Row:
    """Times a contender's first call, and judges the result by the error that the recipe allows."""
    result, seconds = first_call(call, device)
    return {"first_call_s": seconds, **judge(compare(result), _ALLOWED_ERROR[narrowest_bits(recipe)])}


def with_ratios(rows: Iterable[Row]) -> Iterator[Row]:
    """Gives each timed row a ratio: the time of an earlier baseline with as many tokens, over its own."""
    baseline_ms = {}
    for row in rows:
        if "ms" in row:
            if row["contender"] == "baseline":
                baseline_ms[row.get("tokens")] = row["ms"]
            ms = baseline_ms.get(row.get("tokens"))
            row["ratio"] = ms and ms / row["ms"]
        yield row
