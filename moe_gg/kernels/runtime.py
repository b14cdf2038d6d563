"""What every kernel file needs from Triton and the GPU. Without Triton the files still import."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor


class _Missing:
    """Stands for `triton` and `triton.language`: any attribute is itself, any decorator the identity."""

    def __getattr__(self, name: str) -> Any:
        return self

    def __call__(self, value: Any = None, **options: Any) -> Any:
        return self if value is None else value


if TYPE_CHECKING:
    triton: Any
    tl: Any
else:
    try:
        import triton
        import triton.language as tl
    except ImportError:
        triton = tl = _Missing()

HAS_TRITON = not isinstance(triton, _Missing)
INTERPRETING = HAS_TRITON and bool(triton.knobs.runtime.interpret)
INTERPRETED = tl.constexpr(INTERPRETING)
# Two shortcuts reach into Triton: `binder` and `hopper/pairs.py`. They are kept to the release they ran on.
KNOWN_INTERNALS = HAS_TRITON and triton.__version__.startswith("3.6.")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_T = TypeVar("_T")
# Launch options for a kernel that calls `require`: Triton otherwise drops assertions.
ASSERTING = {"debug": True, "sanitize_overflow": False}


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90; 0 in the interpreter
    sms: int
    shared_memory: int  # bytes that one block may use


def gpu(device: torch.device) -> Gpu:
    return _describe(device)


@functools.cache
def _describe(device: torch.device) -> Gpu:
    if device.type != "cuda" or INTERPRETING:
        return Gpu(0, 4, 99 * 1024)
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


class _Listener(threading.local):
    """Where `replay.py` hears of this thread's launches."""

    on_launch: Callable[[Any, tuple[int, ...], tuple[Any, ...]], None] | None = None


listener = _Listener()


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


def current_stream(device: torch.device) -> int:
    return 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)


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


def is_traced(x: torch.Tensor) -> bool:
    """Whether anything traces the ops that run on x. If not, a call can skip the dispatcher."""
    if torch.compiler.is_compiling() or type(x) not in _PLAIN:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and listener.on_launch is None  # a recording is no trace


def is_plain(t: torch.Tensor) -> bool:
    """Whether t's memory is sure to hold its values. It is the quick test that `plain` starts with."""
    if torch.compiler.is_compiling() or type(t) not in _PLAIN:
        return False
    return torch._C._has_storage(t) and t.data_ptr() != 0 and not t.is_neg()


def plain(name: str, t: _T) -> _T:
    """`t`, or a differentiable copy of it, whose memory holds its values. Anything but a tensor passes.

    Triton launches with whatever `data_ptr()` says, and for a tensor that wraps another that is null.
    """
    if not isinstance(t, torch.Tensor) or is_plain(t):
        return t
    if torch.compiler.is_compiling():  # then kernels are behind ops, for which the dispatcher unwraps
        return _local(name, t) if hasattr(t, "placements") else t  # type: ignore[return-value]
    return _materialised(name, t)  # type: ignore[return-value]


def _local(name: str, t: Any) -> torch.Tensor:
    """A DTensor's values. Only its owner knows whether the ranks' gradients are equal or parts of a sum."""
    if (t.requires_grad and torch.is_grad_enabled()) or not all(p.is_replicate() for p in t.placements):
        raise TypeError(f"{name} is a DTensor that is split or trained; pass its to_local() or full_tensor()")
    return t.to_local()


def _is_wrapper(t: torch.Tensor) -> bool:
    return type(t).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _materialised(name: str, t: torch.Tensor) -> torch.Tensor:
    if t.layout != torch.strided or t.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got {'a nested one' if t.is_nested else t.layout}")
    if isinstance(t, FakeTensor | FunctionalTensor):
        return t
    if hasattr(t, "placements"):
        return plain(name, _local(name, t))
    if _is_wrapper(t) or t.is_neg() or t._is_zerotensor():
        t = t.clone()  # which also waits for a collective
        if _is_wrapper(t) and not isinstance(t, FakeTensor | FunctionalTensor):
            raise TypeError(f"{name} is a {type(t).__name__}, which kernels cannot read; pass a plain tensor")
    elif torch._C._has_storage(t) and t.numel() and not t.untyped_storage().nbytes():
        raise ValueError(f"the memory of {name} has been freed, as FSDP frees a parameter between its uses")
    return t


def is_readable(t: torch.Tensor) -> bool:
    """Whether looking at the values is free. Where it is not, they are asserted on the device."""
    return not torch.compiler.is_compiling() and type(t) is torch.Tensor and t.is_cpu


def kind_of(given: object) -> str:
    """For a message: a tensor's dtype, or else the type. A NumPy array's dtype would read as a valid one."""
    return str(given.dtype) if isinstance(given, torch.Tensor) else type(given).__name__


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


@triton.jit
def require(condition, MESSAGE: tl.constexpr):
    """An assertion that the host hears of later. `tl.device_assert` would always pass when interpreted."""
    assert condition, MESSAGE


@triton.jit
def dot(a, b, acc):
    """acc + a @ b. fp32 operands are multiplied in fp32, never in TF32."""
    if INTERPRETED:  # its bf16 arithmetic is wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Round fp32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:  # it would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


def wide(x: torch.Tensor) -> torch.Tensor:
    """For the twins: x in the dtype that sums and activations are computed in."""
    return x if x.dtype == torch.float64 else x.float()
