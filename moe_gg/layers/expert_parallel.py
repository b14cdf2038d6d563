"""Expert parallelism: each rank keeps some of the experts, and tokens travel to them and back.

P ranks, L = E / P experts on each, S rows that this rank sends (one for each token and rank it needs).
"""

import gc
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gg.kernels.permute import combine, combine_torch
from moe_gg.layers.checks import autocast_dtype
from moe_gg.layers.experts.functions import moe_experts
from moe_gg.layers.moe import Experts
from moe_gg.layers.training.loans import lent
from moe_gg.layers.training.replicas import Replicas, replicas_by_layer
from moe_gg.runtime.target import resolve_backend
from moe_gg.runtime.torch_private import all_to_all

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def expert_parallel(model: nn.Module, mesh: "DeviceMesh") -> None:
    """Shards the routed experts of every `MoE` in `model` over a 1-D mesh, in place, from its first rank.

    Call it before `fully_shard` and before making the optimizer. Each rank then passes its own tokens, and
    all of them must run forward and backward together. Every gradient is the mean over the ranks' losses: the
    other parameters start as the first rank's, and those that FSDP does not take over are averaged here.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, as from init_device_mesh; got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(
            f"mesh must have one dimension, got shape {mesh.shape}; pass a slice like mesh['ep']"
        )
    found: dict[str, Any] = {name: m for name, m in model.named_modules() if isinstance(m, Experts)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no moe_gg.MoE layer; "
            "a swapped transformers model uses transformers' own expert parallelism"
        )
    for name, experts in found.items():
        weight = experts.down_proj
        if type(experts) is not Experts or isinstance(weight, DTensor):
            raise ValueError(f"{name} is already sharded or wrapped; call expert_parallel once, and first")
        if len(weight) % mesh.size():
            raise ValueError(f"{name} has {len(weight)} experts, which {mesh.size()} ranks do not divide")
    if _in_an_optimizer([weight for experts in found.values() for weight in experts.parameters()]):
        raise ValueError(
            "an optimizer already holds the experts' weights, and would never train their shards; "
            "call expert_parallel first, and make the optimizer after it"
        )
    for experts in found.values():
        for name, weight in list(experts.named_parameters()):
            shards = distribute_tensor(weight.detach(), mesh, [Shard(0)])
            setattr(experts, name, nn.Parameter(shards, weight.requires_grad))
        experts.__class__ = _ShardedExperts
        experts.mesh = mesh
    for experts, replicas in zip(found.values(), replicas_by_layer(model, list(found), mesh), strict=True):
        experts.replicas = replicas


def _in_an_optimizer(weights: list[nn.Parameter]) -> bool:
    """A parameter does not know its optimizers, but the garbage collector knows them all."""
    gc.collect()
    wanted = set(map(id, weights))
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return any(id(weight) in wanted for group in groups for weight in group["params"])


class _ShardedExperts(Experts):
    mesh: "DeviceMesh"
    replicas = Replicas([], None)  # for a pickle of the first version

    def weights(self) -> Any:
        return tuple(None if weight is None else self._local(weight) for weight in super().weights())

    def _local(self, weight: Any) -> Tensor:
        local, ranks = weight.to_local(), self.mesh.size()
        if local.requires_grad and torch.is_grad_enabled() and ranks > 1:
            local.register_hook(lambda gradient: gradient / ranks)
        return local

    @torch.compiler.disable  # The row counts are read on the host.
    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        if any(lent(self, 2)):
            raise ValueError(
                "experts that expert_parallel has sharded take no LoRA. Leave them out of target_parameters, "
                "or spread the model with fully_shard or DDP alone"
            )
        self.replicas.average_gradients()
        group, ranks = self.mesh.get_group(), self.mesh.size()
        w_up, w_down, b_up, b_down = self.weights()
        per_rank = len(w_down)
        first = self.mesh.get_local_rank() * per_rank
        x = x.to(autocast_dtype(x) or x.dtype)

        # An id outside [0, E) belongs to no rank.
        slots_PTK = expert_ids // per_rank == torch.arange(ranks, device=x.device)[:, None, None]
        sent_PT = slots_PTK.any(2)
        counts = torch.stack([sent_PT.sum(1), slots_PTK.sum((1, 2))], 1).repeat(2, 1, 1)
        dist.all_to_all_single(counts[1], counts[0], group=group)
        copies = min(ranks, expert_ids.shape[1])
        tokens = sent_PT.nonzero_static(size=len(x) * copies)[:, 1]
        rows_TP = (sent_PT.flatten().cumsum(0).view_as(sent_PT) * sent_PT - 1).t()
        rows_TK = rows_TP.contiguous() if ranks == copies else rows_TP.topk(copies).values
        add = combine if resolve_backend(self.backend, x) == "triton" else combine_torch

        # The only host synchronisation, as late as can be: the GPU idles from here until it has the rows.
        (sending, _), (receiving, slots) = counts.cpu().mT.tolist()
        tokens_S = tokens[: sum(sending)]
        trip = tokens_S, rows_TK, add
        rows = all_to_all(_Spread.apply(x, *trip), sending, receiving, group)
        ids = all_to_all(expert_ids[tokens_S], sending, receiving, group)
        weights = all_to_all(expert_weights.index_select(0, tokens_S), sending, receiving, group)
        # Slots for other ranks' experts fall outside [0, L): they are skipped, and get no buffer rows.
        options = {"b_up": b_up, "b_down": b_down, "_max_rows": sum(slots)} | self.options()
        out = moe_experts(rows, ids - first, weights, w_up, w_down, **options)
        return _Collect.apply(all_to_all(out, receiving, sending, group), *trip)


class _Spread(torch.autograd.Function):
    """Tokens to the rows that are sent. Indexing's own gradient would add with atomics, in no fixed order."""

    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, tokens_S: Tensor, rows_TK: Tensor, add: Any) -> Tensor:
        ctx.rows_TK, ctx.add = rows_TK, add
        return x_TD.index_select(0, tokens_S)

    @staticmethod
    def backward(ctx: Any, drows_SD: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.add(drows_SD, ctx.rows_TK), None, None, None


class _Collect(torch.autograd.Function):
    """The rows that came back, summed for each token."""

    @staticmethod
    def forward(ctx: Any, y_SD: Tensor, tokens_S: Tensor, rows_TK: Tensor, add: Any) -> Tensor:
        ctx.tokens_S = tokens_S
        return add(y_SD, rows_TK)

    @staticmethod
    def backward(ctx: Any, dout_TD: Tensor) -> tuple[Tensor, None, None, None]:
        return dout_TD.index_select(0, ctx.tokens_S), None, None, None
