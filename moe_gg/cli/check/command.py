"""Compare each recipe, LoRA and packed weights with the reference on this machine, and fail on a miss."""

import argparse
import contextlib
import functools
import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from moe_gg import __version__
from moe_gg.cli.arguments import add_device_arguments, device_from
from moe_gg.cli.check.cases import CASES, worst_result
from moe_gg.integrations.parity.bounds import Deviation
from moe_gg.layers.explain import explain
from moe_gg.runtime import triton_private

_JOBS = 4  # Nearly all the time goes on compiling, and each process holds a CUDA context.
_Result = Callable[[], tuple[Deviation, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usage = parser.add_argument, f"some of {', '.join(CASES)}"
    add("--only", nargs="+", action="extend", type=str.lower, choices=CASES, metavar="CASE", help=usage)
    add_device_arguments(parser)
    add("--jobs", type=int, help=f"processes (default: up to {_JOBS} on a GPU, else 1)")


def run(args: argparse.Namespace) -> int:
    device, names, start = device_from(args), list(dict.fromkeys(args.only or CASES)), time.perf_counter()
    if args.jobs is not None and args.jobs < 1:
        raise ValueError(f"--jobs must be at least 1, got {args.jobs}")
    jobs = args.jobs or (min(_JOBS, os.cpu_count() or 1) if device.type == "cuda" else 1)
    paths = [explain(r, args.backend, device) for r in dict.fromkeys(CASES[name].recipe for name in names)]
    print(_versions(), *paths, sep="\n")
    print("\nThe worst token's or expert's relative error and slope, against the reference in fp64:")
    work = [functools.partial(worst_result, CASES[name], device, args.backend) for name in names]
    with _started(work, min(jobs, len(names))) as results:
        cases = zip(names, results, strict=True)
        missed = [name for name, result in cases if not _passes(name, result, args.traceback)]
    outcome = f"FAILED: {', '.join(missed)}" if missed else "passed"
    where = f"backend {paths[0].backend}, on {paths[0].device}, in {time.perf_counter() - start:.0f} s"
    print(f"{len(names) - len(missed)} of {len(names)} within bounds ({where}): {outcome}")
    return 1 if missed else 0


def _versions() -> str:
    build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'absent'}"
    torch_and_triton = f"torch {torch.__version__} ({build}), Triton {triton_private.VERSION or 'absent'}"
    return f"moe-gg {__version__}, Python {platform.python_version()}, {torch_and_triton}"


@contextlib.contextmanager
def _started(work: Sequence[_Result], jobs: int) -> Iterator[Sequence[_Result]]:
    """Starts the work, and yields a function for each piece that returns its result."""
    if jobs == 1:
        yield work
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    try:
        yield [pool.submit(piece).result for piece in work]
    finally:
        pool.shutdown(cancel_futures=True)


def _passes(name: str, result: _Result, traceback: bool) -> bool:
    print(f"  {name:<20}", end="", flush=True)
    try:
        found, tensor = result()
    except Exception as failure:  # A kernel that does not compile is a miss, and the others may still run.
        if traceback:
            raise
        print(f"MISS  {type(failure).__name__}:", *str(failure).strip().splitlines()[-1:], flush=True)
        return False
    bound = CASES[name].bound
    passes = found.share(bound) <= 1
    figures = f"{found.error:.4f} of {bound:<6} slope {found.slope:.3f}"
    print(f"{'ok' if passes else 'MISS':<6}{figures} in {tensor}", flush=True)
    return passes
