"""Which implementation runs: the Triton kernels, their torch twins, or the twins compiled by Inductor."""

from collections.abc import Callable
from typing import Any

import torch

from moe_gg.kernels import runtime

KERNEL_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*KERNEL_FLOATS, torch.float64)  # that some backend computes in
BACKENDS = ("auto", "triton", "torch", "inductor")
_compiled: dict[Callable[..., Any], Callable[..., Any]] = {}


def resolve_backend(backend: str, like: torch.Tensor) -> str:
    """The backend that computes on tensors of this device and dtype."""
    name = backend.lower() if isinstance(backend, str) else backend
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    if name in ("torch", "inductor"):
        return name
    obstacle = _triton_obstacle(like.device, like.dtype)
    if name == "auto":
        return "triton" if like.is_cuda and obstacle is None else "torch"
    if obstacle is not None:
        raise RuntimeError(f'backend="triton" cannot run: {obstacle}. Use backend="torch" or "auto".')
    return name


@torch.compiler.assume_constant_result
def _triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if not runtime.HAS_TRITON:
        return "Triton is not installed"
    if dtype == torch.float64:
        return "the kernels do not compute in float64"
    if runtime.INTERPRETING:
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"tensors on {device} need an NVIDIA GPU, or TRITON_INTERPRET=1 before moe_gg is imported"
    if runtime.gpu(device).capability < 80:
        return "the kernels need an Ampere GPU or a later one"
    return None


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under torch.compile, or itself where the caller is already being compiled."""
    if torch.compiler.is_compiling():
        return function
    if function not in _compiled:
        # Every layer shares this wrapper, and under fullgraph the usual limit of 8 variants is an error.
        roomy = torch._dynamo.config.patch(recompile_limit=256)
        _compiled[function] = roomy(torch.compile(function, fullgraph=True))
    return _compiled[function]
