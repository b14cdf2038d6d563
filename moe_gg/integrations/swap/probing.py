"""Try other people's code on small CPU tensors, in both modes and both passes, and leave no trace."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from moe_gg.runtime.torch_private import HOOKS, outside_dispatch_modes


def sample(*shape: int) -> Tensor:
    """Return fixed normal values on the CPU, and leave the global generator alone."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agree(got: Tensor, want: Tensor, tolerance: float = 1e-5) -> bool:
    """Say whether each slice along the first axis is the same but for fp32 rounding."""
    if got.shape != want.shape:
        return False
    return bool(((got - want).flatten(1).norm(dim=1) <= tolerance * want.flatten(1).norm(dim=1)).all())


def response(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """Return the output, and the gradient of each floating-point input."""
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    with torch.enable_grad():
        out = function(*(t.clone() for t in leaves))
    wanted = [t for t in leaves if t.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, wanted, sample(*out.shape), materialize_grads=True)]


def same_response(got: list[Tensor], want: list[Tensor]) -> bool:
    return all(agree(a[None], b[None], 1e-4) for a, b in zip(got, want, strict=True))


def stand_in(module: nn.Module, **attributes: object) -> nn.Module:
    """Make a shallow copy to experiment on, in which `attributes` also hide parameters."""
    copy: nn.Module = object.__new__(type_before_parametrizations(module))
    vars(copy).update(vars(module), **attributes)
    return copy


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Leave the caller's modes: a model may be swapped under fake tensors, autocast or inference mode."""
    with outside_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
            yield


@contextlib.contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Isolate the module, in that mode and without hooks. Its attributes are put back afterwards."""
    with isolated():
        before = [(vars(each), dict(vars(each))) for each in module.modules()]
        try:
            for own, _ in before:
                own.update({name: {} for name in HOOKS}, training=training)
            yield
        finally:
            for own, saved in before:
                own.clear()
                own.update(saved)
