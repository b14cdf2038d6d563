"""Launching a kernel, and the arithmetic of its grid."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import compress
from typing import Any

import torch

from moe_gg.runtime import INTERPRETING, TritonKernel, triton_private
from moe_gg.runtime.torch_private import raw_stream
from moe_gg.runtime.triton_private import Arguments, Grid


class _Listener(threading.local):
    """Reports this thread's launches to the launch cache or the benchmark."""

    on_launch: Callable[[TritonKernel, Grid, Arguments], None] | None = None
    step = ""  # the step of the pass that is launching, such as "down dgrad"
    gemm = ""  # while a GEMM is being launched, the name that `select` gave its kernel
    compiles_only = False


listener = _Listener()


def label(step: str | None = None, gemm: str = "") -> None:
    """Names the step and the GEMM kernel of the next launches, for the benchmark's trace."""
    if not torch.compiler.is_compiling():
        listener.step, listener.gemm = step or listener.step, gemm


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Inside, `launch` compiles its kernel and runs nothing."""
    listener.compiles_only = True
    try:
        yield
    finally:
        listener.compiles_only = False


def _add_kinds(values: Iterable[Any], kinds: list[object]) -> None:
    """Appends to `kinds` the properties of each runtime argument that Triton specialises a kernel on."""
    for value in values:
        kind = type(value)
        if kind is int:
            kinds.append((value >> 31) * 8 + (4 if value == 1 else 3 if value & 15 else 2))
        elif isinstance(value, torch.Tensor):
            kinds += value.dtype, value.data_ptr() & 15
        elif isinstance(value, tuple):
            kinds.append(len(value))
            _add_kinds(value, kinds)
        elif hasattr(value, "block_shape"):  # a TMA descriptor, whose box decides its layout
            kinds += value.base.dtype, *value.block_shape
            kinds.append(hasattr(value, "layout") and value.layout.swizzle_byte_width)  # Gluon's alone
        else:
            kinds.append(float if kind is float else value)


@functools.cache
def _constants(kernel: TritonKernel) -> tuple[list[bool], list[bool]]:
    constant = [parameter.is_constexpr for parameter in kernel.params]
    return constant, [not each for each in constant]


def _variant(
    kernel: TritonKernel, device: torch.device, args: Arguments, options: dict[str, object]
) -> Hashable:
    """Returns a key that two calls share only if Triton would run the same compiled code for both."""
    constant, variable = _constants(kernel)
    kinds = [kernel, device, *options.items(), *compress(args, constant)]
    _add_kinds(compress(args, variable), kinds)
    return tuple(kinds)


_launched: dict[Hashable, TritonKernel] = {}
_compiled: dict[Hashable, TritonKernel] = {}


def launch(kernel: TritonKernel, grid: Grid, device: torch.device, *args: object, **options: object) -> None:
    """Runs `kernel` on the current stream of `device`. An empty grid launches nothing.

    Only a variant's first launch goes through Triton's Python, which takes several times as long as this.
    """
    if listener.compiles_only:
        compile_kernel(kernel, device, *args, **options)
    if listener.compiles_only or 0 in grid:
        return
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, device, *args, **options)
    direct = triton_private.KNOWN_INTERNALS and not INTERPRETING
    variant = _variant(kernel, device, args, options) if direct else None
    every = *args, *map(options.get, kernel.arg_names[len(args) :])
    if (compiled := variant and _launched.get(variant)) is not None:
        triton_private.binder(compiled)(grid, raw_stream(device), every)()
    else:
        compiled = kernel.run(*args, grid=grid, warmup=False, enable_fp_fusion=True, **options)
        if variant:
            _launched[variant] = compiled
    if listener.on_launch is not None:
        listener.on_launch(compiled, grid, every)


def compile_kernel(
    kernel: TritonKernel, device: torch.device, *args: object, **options: object
) -> TritonKernel:
    """Compiles the variant that `launch` would run. A dtype can stand for an aligned tensor."""
    if INTERPRETING:
        return None
    if (variant := _variant(kernel, device, args, options)) not in _compiled:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            _compiled[variant] = kernel.warmup(*args, grid=(1,), enable_fp_fusion=True, **options)
    return _compiled[variant]


def launch_if(
    needed: bool, kernel: TritonKernel, grid: Grid, device: torch.device, *args: object, **options: object
) -> None:
    """Launches the kernel if needed, and otherwise compiles it, so that no later token count has to."""
    if needed:
        launch(kernel, grid, device, *args, **options)
    else:
        kinds = (arg.dtype if isinstance(arg, torch.Tensor) else arg for arg in args)
        compile_kernel(kernel, device, *kinds, **options)


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()
