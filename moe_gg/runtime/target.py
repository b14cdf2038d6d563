"""The backends: the Triton kernels on some GPU, their torch fallbacks, or those compiled by Inductor."""

import functools
import os
from typing import Any, NamedTuple, TypeVar

import torch

from moe_gg.runtime import HAS_TRITON, INTERPRETING, triton_private

KERNEL_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*KERNEL_FLOATS, torch.float64)  # that some backend computes in
BACKENDS = ("auto", "triton", "torch", "inductor")
_Step = TypeVar("_Step")


class Target(NamedTuple):
    """Describes the machine for the choice of kernels and tiles. The defaults are the interpreter's."""

    capability: int = 0  # 90 for sm_90
    sms: int = 4
    shared_memory: int = 99 * 1024  # bytes that one block may use
    gluon: bool = False  # whether Hopper's own kernels run
    kernels: bool = True  # False where the fallbacks run

    @property
    def warp_mma(self) -> bool:
        """Whether the tensor cores take both operands from registers, as on Ampere, Ada and sm_120."""
        return 0 < self.capability < 90 or self.capability >= 120

    @property
    def descriptors(self) -> bool:
        """Whether portable kernels may load by TMA: from Hopper on, and in the interpreter."""
        return not 0 < self.capability < 90 and triton_private.KNOWN_INTERNALS

    def pick(self, kernel: _Step, fallback: _Step) -> _Step:
        return kernel if self.kernels else fallback


FALLBACKS = Target(kernels=False)


def target_of(device: torch.device, backend: str = "triton") -> Target:
    """Returns a resolved backend's target. MOE_GG_GLUON=0 asks for the portable kernels on Hopper too."""
    return _kernels_on(device, os.environ.get("MOE_GG_GLUON") != "0") if backend == "triton" else FALLBACKS


@functools.cache
def _kernels_on(device: torch.device, gluon: bool) -> Target:
    if device.type != "cuda" or INTERPRETING or torch.version.hip:
        return Target()
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    if capability >= 80 and not triton_private.KNOWN_INTERNALS:
        triton_private.warn_of_unknown_release()
    gluon = gluon and capability == 90 and triton_private.KNOWN_INTERNALS
    return Target(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gluon)


def checked_backend(backend: str) -> str:
    if (name := backend.lower() if isinstance(backend, str) else backend) not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    return name


def resolve_backend(backend: str, like: torch.Tensor) -> str:
    """The backend that computes on tensors of this device and dtype."""
    name = checked_backend(backend)
    if name in ("torch", "inductor"):
        return name
    obstacle = triton_obstacle(like.device, like.dtype)
    if name == "auto":
        return "triton" if like.is_cuda and obstacle is None else "torch"
    if obstacle is not None:
        raise RuntimeError(f'backend="triton" cannot run: {obstacle}. Use backend="torch" or "auto".')
    return name


@torch.compiler.assume_constant_result
def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the kernels cannot run on that device in that dtype, or None if they can."""
    if torch.version.hip and not INTERPRETING:
        return "the kernels need an NVIDIA GPU, and this torch is built for ROCm"
    if not HAS_TRITON:
        return "Triton is not installed"
    if dtype == torch.float64:
        return "the kernels do not compute in float64"
    if INTERPRETING:
        return None
    if not (capability := _kernels_on(device, False).capability):
        return f"tensors on {device} need an NVIDIA GPU, or TRITON_INTERPRET=1 before moe_gg is imported"
    if capability < 80:
        return f"the kernels need an Ampere GPU or a later one, and this is sm_{capability}"
    if not triton_private.compiles_for(capability):
        return f"Triton {triton_private.VERSION} cannot compile for sm_{capability}"
    return None


@torch.compiler.assume_constant_result
def grouped_mm_waits(device: torch.device) -> bool:
    """Whether torch's grouped GEMM may read the sizes on the host, which no CUDA graph can hold."""
    if device.type != "cuda":
        return False
    return bool(torch.version.hip) or torch.cuda.get_device_properties(device).major not in (9, 10)
