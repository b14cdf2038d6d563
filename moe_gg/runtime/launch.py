"""Launching a kernel, and the arithmetic of its grid."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch


class _Listener(threading.local):
    """Where a tape or the benchmark hears of this thread's launches."""

    on_launch: Callable[[Any, tuple[int, ...], tuple[Any, ...]], None] | None = None
    step = ""  # of the pass that is launching, such as "down dgrad"
    product = ""  # while a product's own kernel is being launched, the name that `select` gave it


listener = _Listener()


def label(step: str | None = None, product: str = "") -> None:
    """Say what the next launches are for."""
    if not torch.compiler.is_compiling():
        listener.step, listener.product = step or listener.step, product


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` on the current stream of `device`. An empty grid is no work."""
    if 0 in grid:
        return
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, device, *args, **options)
    compiled = kernel.run(*args, grid=grid, warmup=False, enable_fp_fusion=True, **options)
    if listener.on_launch is not None:
        listener.on_launch(compiled, grid, (*args, *map(options.get, kernel.arg_names[len(args) :])))


def compile_kernel(kernel: Any, device: torch.device, *args: Any, **options: Any) -> Any:
    """What `launch` would run for these arguments. A dtype can stand for an aligned tensor."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return kernel.warmup(*args, grid=(1,), enable_fp_fusion=True, **options)


_compile_once = functools.lru_cache(1024)(compile_kernel)  # even to look up a compiled kernel is slow


def launch_if(
    needed: bool, kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """For a kernel that only some token counts need. It is compiled anyway, to spare a later step that."""
    if needed:
        launch(kernel, grid, device, *args, **options)
    else:
        kinds = (arg.dtype if isinstance(arg, torch.Tensor) else arg for arg in args)
        _compile_once(kernel, device, *kinds, **options)


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()
