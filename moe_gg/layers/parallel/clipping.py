"""Gradient clipping for a model whose parameters lie on several device meshes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients so that their L2 norm over all ranks is at most `max_norm`; returns that norm.

    PyTorch's own function raises when expert weights are sharded over one mesh and the rest over another,
    or not at all. Every rank must call this, and a plain gradient must already be the same on all of them.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, got {max_norm}")
    by_mesh: dict[object, list[Any]] = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    norms = []
    for mesh, group in by_mesh.items():
        norm: Any = torch.nn.utils.get_total_norm([parameter.grad for parameter in group])
        norms.append(norm if mesh is None else norm.full_tensor())
    total = torch.nn.utils.get_total_norm(norms)
    for group in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total
