"""Under expert parallelism, the parameters that every rank holds whole: kept equal, as DDP would."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gg.runtime.torch_private import gradient_hooks, is_under_fsdp

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(eq=False)
class Replicas:
    """The unsharded modules whose gradients one layer's experts average."""

    modules: list[nn.Module]
    mesh: Any

    def _whole(self) -> list[Tensor]:
        own = (module for module in self.modules if not is_under_fsdp(module))
        return [p for module in own for p in module.parameters(recurse=False) if type(p) is nn.Parameter]

    def broadcast(self) -> None:
        for parameter in self._whole():
            if not parameter.is_meta:
                values = parameter.detach().to(self.mesh.device_type).contiguous()
                dist.broadcast(values, group=self.mesh.get_group(), group_src=0)
                parameter.detach().copy_(values)

    def average_gradients(self) -> None:
        """Each forward pass calls this, since parameters can be replaced, unfrozen or handed to FSDP."""
        if torch.is_grad_enabled():
            for parameter in self._whole():
                hooks = gradient_hooks(parameter)
                if parameter.requires_grad and not any(isinstance(hook, _Mean) for hook in hooks):
                    parameter.register_hook(_Mean(self.mesh))


@dataclass
class _Mean:
    mesh: "DeviceMesh"

    def __call__(self, gradient: Tensor) -> Tensor:
        share = gradient / self.mesh.size()
        share = share if share.is_sparse else share.contiguous()
        dist.all_reduce(share, group=self.mesh.get_group())
        return share


def replicas_by_layer(model: nn.Module, experts_names: list[str], mesh: "DeviceMesh") -> list[Replicas]:
    """Each layer gets its own router and shared expert, and the first the rest of the model too."""
    layers = [name.rpartition(".")[0] for name in experts_names]
    shares = [Replicas([], mesh) for _ in layers]
    for name, module in model.named_modules() if mesh.size() > 1 else ():
        inside = (share for share, layer in zip(shares, layers, strict=True) if name.startswith(f"{layer}."))
        next(inside, shares[0]).modules.append(module)
    for share in shares:
        share.broadcast()
    return shares
