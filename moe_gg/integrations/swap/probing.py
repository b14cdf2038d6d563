"""Try other people's code on small CPU tensors, in both modes and both passes, and leave no trace."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from moe_gg.runtime.torch_private import HOOKS, outside_transforms

_one_at_a_time = threading.RLock()


def sample(*shape: int) -> Tensor:
    """Fixed normal values on the CPU, which leave the global generator alone."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agree(got: Tensor, want: Tensor, tolerance: float = 1e-5) -> bool:
    """Whether each slice along the first axis is the same but for fp32 rounding."""
    if got.shape != want.shape:
        return False
    return bool(((got - want).flatten(1).norm(dim=1) <= tolerance * want.flatten(1).norm(dim=1)).all())


def response(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The output, and the gradient of each floating-point input."""
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    with torch.enable_grad():
        out = function(*(t.clone() for t in leaves))
    wanted = [t for t in leaves if t.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, wanted, sample(*out.shape), materialize_grads=True)]


def same_response(got: list[Tensor], want: list[Tensor]) -> bool:
    return all(agree(a[None], b[None], 1e-4) for a, b in zip(got, want, strict=True))


def stand_in(module: nn.Module, **attributes: Any) -> Any:
    """A shallow copy to experiment on, in which `attributes` also hide parameters."""
    copy: Any = object.__new__(type_before_parametrizations(module))
    vars(copy).update(vars(module), **attributes)
    return copy


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Outside whatever the caller is in: a probe may come in the middle of a checkpointed forward."""
    with _one_at_a_time, outside_transforms(), torch.inference_mode(False), torch.no_grad():
        with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
            yield


@contextlib.contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Isolated, in that mode and without hooks. Attributes are put back afterwards."""
    with isolated():
        before = [(vars(each), dict(vars(each))) for each in module.modules()]
        try:
            for own, _ in before:
                own.update({name: {} for name in HOOKS}, training=training)
            yield
        finally:
            for own, saved in before:
                own.update(saved)
                for name in own.keys() - saved.keys():
                    del own[name]
