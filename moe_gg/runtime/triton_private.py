"""Everything that depends on Triton's release, or reaches into it.

A release that `RELEASES` lacks gets none of this: no Gluon, descriptors or pairs, and only Triton's
own launches. To add one, give it a row, run `tests/offline` under it, and then the kernels' tests on Hopper.
"""

import functools
import importlib
import inspect
import re
import subprocess
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from moe_gg.runtime import HAS_TRITON, INTERPRETING, Descriptor, TritonKernel, triton

Grid = tuple[int, ...]
Arguments = tuple[object, ...]  # of a kernel, in order


class Release(NamedTuple):
    one_launcher: bool  # a single C function launches every kernel, in place of one built for each
    encoder_arguments: int  # of `make_tensordesc_arg`, which reads only the first two
    widens_fp8_on_sm121: bool
    refuses_own_masks: bool  # in the interpreter: see `_mend_interpreter`
    # Gluon's names:
    view: str
    barrier: str
    load: str
    store: str


_OLD_COPIES = "async_copy_global_to_shared", "async_copy_shared_to_global"
RELEASES = {
    "3.6": Release(False, 2, True, False, "_reinterpret", "thread_barrier", *_OLD_COPIES),
    "3.7": Release(True, 2, True, False, "_reinterpret", "barrier", *_OLD_COPIES),
    "3.8": Release(True, 3, False, False, "_reinterpret", "barrier", "async_load", "async_store"),
    "3.9": Release(True, 3, False, True, "reinterpret", "barrier", "async_load", "async_store"),
}
VERSION: str | None = triton.__version__ if HAS_TRITON else None
_RELEASE = ".".join(str(VERSION).split(".")[:2])
KNOWN_INTERNALS = _RELEASE in RELEASES
# `TensorDescriptor`, and descriptors whose rows can end anywhere.
ragged_tma: Any = importlib.import_module("triton.tools.ragged_tma") if KNOWN_INTERNALS else None


def _mend_interpreter() -> None:
    """The interpreter broadcasts a comparison of scalars as integers, and then refuses it as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_keeping_booleans(builder: InterpreterBuilder, kind: object, scalar: TensorHandle) -> object:
        if scalar.data.dtype == bool:
            scalar = TensorHandle(scalar.data, triton.language.int1)
        return splat(builder, kind, scalar)

    InterpreterBuilder.create_splat = splat_keeping_booleans


if INTERPRETING and KNOWN_INTERNALS and RELEASES[_RELEASE].refuses_own_masks:
    _mend_interpreter()


@functools.cache
def warn_of_unknown_release() -> None:
    first, *_, last = RELEASES
    warnings.warn(
        f"moe_gg knows Triton {first} to {last}, and this is {VERSION}. Every launch goes through Triton's "
        "Python, which slows small batches, and Hopper gets the portable kernels, which are slower at any "
        "size. `moe-gg check` tests them on this machine.",
        stacklevel=2,
    )


@functools.cache
def compiles_for(capability: int) -> bool:
    """Whether Triton's assembler knows this GPU. That of 3.6 lacks sm_110, for one."""
    if capability in (80, 86, 89, 90, 100, 120):
        return True
    tools = triton.knobs.nvidia
    ptxas = (capability >= 100 and getattr(tools, "ptxas_blackwell", None)) or tools.ptxas
    return f"'sm_{capability}'" in subprocess.check_output([ptxas.path, "--help"], text=True)


def widens_fp8(capability: int) -> bool:
    """Whether Triton multiplies fp8 as fp16 on this GPU, although it has fp8 tensor cores."""
    return capability == 121 and KNOWN_INTERNALS and RELEASES[_RELEASE].widens_fp8_on_sm121


def gluon_names() -> SimpleNamespace:
    """Returns Gluon's functions that are private, or were renamed between the releases."""
    from triton._C.libtriton import ir
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language._core import builtin
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    @builtin
    def tma_add(
        descriptor: Descriptor, at: object, source: gl.shared_memory_descriptor, _semantic: Any = None
    ) -> None:
        at = _semantic._convert_to_ir_values(at, require_i64=False)
        add = ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(add, descriptor.handle, at, source.handle)

    release = RELEASES[_RELEASE]
    return SimpleNamespace(
        view=getattr(gl.shared_memory_descriptor, release.view),
        keep_alive=gl.shared_memory_descriptor._keep_alive,
        sync_threads=getattr(gl, release.barrier),
        copy_in=getattr(async_copy, release.load),
        tma_load=getattr(tma, release.load),
        tma_store=getattr(tma, release.store),
        tma_add=getattr(tma, "async_atomic_add", tma_add),
    )


def changed_descriptor(descriptor: Descriptor, **fields: object) -> Descriptor:
    """Copies a TMA descriptor with other fields, without Triton's slow checks."""
    copy = object.__new__(type(descriptor))
    vars(copy).update(vars(descriptor), **fields)
    return copy


@functools.cache
def pair_up(compiled: TritonKernel) -> int:
    """Makes the kernel launch in clusters of two blocks, and returns the offset of its first barriers."""
    found = [int(at) for at in re.findall(r"mbarrier\.init.*@global_smem, i32 (\d+)", compiled.asm["llir"])]
    if not found or found[:10] != list(range(found[0], found[0] + 80, 8)):
        raise RuntimeError(f"Triton has moved the barriers of {compiled.name}; set MOE_GG_GLUON=0")
    compiled.packed_metadata = compiled.metadata.num_warps, 2, compiled.metadata.shared
    return found[0]


@functools.cache
def binder(compiled: TritonKernel) -> Callable[[Grid, int, Arguments], Callable[[], None]]:
    """Returns a function that binds a grid, a stream and arguments into a launch that can be repeated.

    Where it can, that launch skips Triton's Python, which takes several times as long as the driver's call.
    A kernel that a profiler or a sanitiser has instrumented needs the memory that this Python gives it.
    """
    if not KNOWN_INTERNALS or compiled.metadata.instrumentation_mode:
        return lambda grid, stream, args: functools.partial(compiled[(*grid, 1, 1)[:3]], *args, stream=stream)
    from triton.backends.nvidia.driver import make_tensordesc_arg

    release, run = RELEASES[_RELEASE], compiled.run
    launcher = run.launch
    if inspect.isfunction(launcher):  # a wrapper that encodes the TMA descriptors anew for each launch
        launcher = inspect.getclosurevars(launcher).nonlocals["launcher"]
    kernel = compiled.function, run.launch_cooperative_grid, run.launch_pdl
    hooks, scratch, unread = (None,) * 3, (None,) * 2, (None,) * (release.encoder_arguments - 2)
    fixed: Arguments
    if release.one_launcher:
        fixed = *kernel, compiled.packed_metadata, *hooks, *scratch, run.arg_annotations, run.kernel_signature
    else:
        fixed = *kernel, *scratch, compiled.packed_metadata, *hooks
    places = [i for i, kind in enumerate(compiled.src.signature.values()) if kind[:10] == "tensordesc"]
    descriptors = list(zip(places, compiled.metadata.tensordesc_meta, strict=True))[::-1]

    def bind(grid: Grid, stream: int, args: Arguments) -> Callable[[], None]:
        grid, flat = (*grid, 1, 1)[:3], list(args)
        for i, layout in descriptors:
            flat[i : i + 1] = make_tensordesc_arg(flat[i], layout, *unread)
        return functools.partial(launcher, *grid, stream, *fixed, *([flat] if release.one_launcher else flat))

    return bind
