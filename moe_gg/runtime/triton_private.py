"""Everything that depends on Triton's release, or reaches into it."""

import functools
import inspect
import re
import subprocess
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from moe_gg.runtime import HAS_TRITON, triton

VERSION = triton.__version__ if HAS_TRITON else None
_RELEASE = VERSION and ".".join(VERSION.split(".")[:2])
GLUON_RELEASES = ("3.6", "3.7", "3.8", "3.9")  # Gluon's interface moves. CI compiles our kernels under each.
KNOWN_INTERNALS = _RELEASE == "3.6"  # direct launches and multicast are kept to the release that they ran on


@functools.cache
def has_gluon() -> bool:
    if _RELEASE not in GLUON_RELEASES:
        warnings.warn(
            f"moe_gg's fastest Hopper kernels need Triton {GLUON_RELEASES[0]} to {GLUON_RELEASES[-1]}, "
            f"and this is {VERSION}: using the portable kernels, which are slower.",
            stacklevel=2,
        )
    return _RELEASE in GLUON_RELEASES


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
    return capability == 121 and _RELEASE in ("3.6", "3.7")


def gluon_names() -> SimpleNamespace:
    """Gluon's functions that are private, or were renamed between the releases."""
    from triton._C.libtriton import ir
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language._core import builtin
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    @builtin
    def tma_add(descriptor: Any, at: Any, source: Any, _semantic: Any = None) -> None:
        at = _semantic._convert_to_ir_values(at, require_i64=False)
        add = ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(add, descriptor.handle, at, source.handle)

    shared = gl.shared_memory_descriptor
    return SimpleNamespace(
        view=getattr(shared, "reinterpret", None) or shared._reinterpret,
        keep_alive=shared._keep_alive,
        sync_threads=getattr(gl, "barrier", None) or gl.thread_barrier,
        copy_in=getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared,
        tma_load=getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,
        tma_store=getattr(tma, "async_store", None) or tma.async_copy_shared_to_global,
        tma_add=getattr(tma, "async_atomic_add", tma_add),
    )


def changed_descriptor(descriptor: Any, **fields: Any) -> Any:
    """A copy of a TMA descriptor with other fields, made without Triton's slow checks."""
    copy = object.__new__(type(descriptor))
    vars(copy).update(vars(descriptor), **fields)
    return copy


@functools.cache
def pair_up(compiled: Any) -> int:
    """Have the kernel launched in clusters of two blocks, and find where its first barriers lie."""
    found = [int(at) for at in re.findall(r"mbarrier\.init.*@global_smem, i32 (\d+)", compiled.asm["llir"])]
    if not found or found[:10] != list(range(found[0], found[0] + 80, 8)):
        raise RuntimeError(f"Triton has moved the barriers of {compiled.name}; set MOE_GG_GLUON=0")
    compiled.packed_metadata = compiled.metadata.num_warps, 2, compiled.metadata.shared
    return found[0]


def binder(compiled: Any, grid: tuple[int, ...]) -> Callable[[int, tuple[Any, ...]], Callable[[], None]]:
    """From a stream and arguments to a launch that is ready to repeat.

    Where it can, that launch skips Triton's Python, which takes several times as long as the driver's call.
    """
    grid = (*grid, 1, 1)[:3]
    if not KNOWN_INTERNALS:
        return lambda stream, args: functools.partial(compiled[grid], *args, stream=stream)
    from triton.backends.nvidia.driver import make_tensordesc_arg

    launcher = compiled.run.launch
    if inspect.isfunction(launcher):  # a wrapper that encodes the TMA descriptors anew for each launch
        launcher = inspect.getclosurevars(launcher).nonlocals["launcher"]
    # Not cooperative and not dependent, with no scratch memory and no hooks.
    fixed = compiled.function, False, False, None, None, compiled.packed_metadata, None, None, None
    places = [i for i, kind in enumerate(compiled.src.signature.values()) if kind[:10] == "tensordesc"]
    descriptors = list(zip(places, compiled.metadata.tensordesc_meta, strict=True))[::-1]

    def bind(stream: int, args: tuple[Any, ...]) -> Callable[[], None]:
        flat = list(args)
        for i, layout in descriptors:
            flat[i : i + 1] = make_tensordesc_arg(flat[i], layout)
        return functools.partial(launcher, *grid, stream, *fixed, *flat)

    return bind
