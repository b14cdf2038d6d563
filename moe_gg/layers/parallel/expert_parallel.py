"""Expert parallelism: each rank keeps some of the experts, and tokens travel to them and back.

There are P ranks, with L = E / P experts on each. A rank sends each of its T tokens once to every rank that
holds one of the token's experts, and receives S rows.

The host must read the row counts, and the GPU then idles until the experts' kernels are launched. So as much
as possible is launched before that wait, and only one collective lies between it and `moe_experts`.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moe_gg.kernels import dispatch, permute
from moe_gg.kernels.plan import Plan, make_plan
from moe_gg.layers import checks
from moe_gg.layers.experts.functions import moe_experts
from moe_gg.layers.moe import Experts
from moe_gg.layers.peft import Factors
from moe_gg.layers.router.module import Router
from moe_gg.runtime.target import Target, resolve_backend, target_of
from moe_gg.runtime.tensors import plain
from moe_gg.runtime.torch_private import gradient_hooks, is_under_fsdp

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
    _refuse_to_optimize([weight for experts in found.values() for weight in experts.parameters()])
    for experts in found.values():
        for name, weight in list(experts.named_parameters()):
            shards = distribute_tensor(weight.detach(), mesh, [Shard(0)])
            setattr(experts, name, nn.Parameter(shards, weight.requires_grad))
        experts.__class__ = _ShardedExperts
        experts.mesh = mesh
    for experts, replicas in zip(found.values(), _replicas_by_layer(model, list(found), mesh), strict=True):
        experts.replicas = replicas


def _refuse_to_optimize(replaced: list[nn.Parameter]) -> None:
    """Stops the step of any optimizer that holds a replaced weight. The hook goes with the last of them."""
    alive = set(map(id, replaced))

    def refuse(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(id(weight) in alive for group in optimizer.param_groups for weight in group["params"]):
            raise ValueError(
                "this optimizer holds the experts' weights from before they were sharded, and would never "
                "train the shards; call expert_parallel first, and make the optimizer after it"
            )

    def forget(key: int) -> None:
        alive.discard(key)
        if not alive:
            hook.remove()

    hook = register_optimizer_step_pre_hook(refuse)
    for weight in replaced:
        weakref.finalize(weight, forget, id(weight))


@dataclass(eq=False)
class Replicas:
    """The unsharded modules that one layer's experts keep equal on every rank, as DDP would."""

    modules: list[nn.Module]
    mesh: Any

    def _whole(self) -> list[Tensor]:
        own = (module for module in self.modules if not is_under_fsdp(module))
        return [p for module in own for p in module.parameters(recurse=False) if type(p) is nn.Parameter]

    def broadcast(self) -> None:
        """Copies the first rank's parameters and selection biases to the others."""
        biases = [module.exact_bias() for module in self.modules if isinstance(module, Router)]
        for tensor in (*self._whole(), *biases):
            if not tensor.is_meta:
                values = tensor.detach().to(self.mesh.device_type).contiguous()
                dist.broadcast(values, group=self.mesh.get_group(), group_src=0)
                tensor.detach().copy_(values)

    def average_gradients(self) -> None:
        """Hooks the parameters. Each forward does so, as they can be replaced, unfrozen or handed to FSDP."""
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


def _replicas_by_layer(model: nn.Module, experts_names: list[str], mesh: "DeviceMesh") -> list[Replicas]:
    """Gives each layer its router and shared expert to keep equal, and the first layer all other modules."""
    layers = [name.rpartition(".")[0] for name in experts_names]
    shares = [Replicas([], mesh) for _ in layers]
    for name, module in model.named_modules() if mesh.size() > 1 else ():
        inside = (share for share, layer in zip(shares, layers, strict=True) if name.startswith(f"{layer}."))
        next(inside, shares[0]).modules.append(module)
    for share in shares:
        share.broadcast()
    return shares


class _ShardedExperts(Experts):
    mesh: "DeviceMesh"
    replicas: Replicas

    def weights(self) -> Any:
        return tuple(None if weight is None else self._local(weight) for weight in super().weights())

    def _local(self, weight: Tensor) -> Tensor:
        assert isinstance(weight, dist.tensor.DTensor)
        local, ranks = weight.to_local(), self.mesh.size()
        if local.requires_grad and torch.is_grad_enabled() and ranks > 1:
            local.register_hook(lambda gradient: gradient / ranks)
        return local

    @torch.compiler.disable  # The row counts are read on the host.
    def forward(
        self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, lora: Factors | None = None
    ) -> Tensor:
        if lora:
            raise ValueError(
                "experts that expert_parallel has sharded take no LoRA. Leave them out of target_parameters, "
                "or spread the model with fully_shard or DDP alone"
            )
        self.replicas.average_gradients()
        w_up, w_down, b_up, b_down = self.weights()
        options = {"b_up": b_up, "b_down": b_down} | self.options(None)
        x_TD, p_TK, ids_TK = _checked(x, expert_weights, expert_ids)
        target = target_of(x_TD.device, resolve_backend(self.backend, x_TD))
        x_SD, p_SK, ids_SK, exchange = _Dispatch.apply(
            x_TD, p_TK, ids_TK, len(w_down), self.mesh.get_group(), target
        )
        # Slots for other ranks' experts have the id -1: they are skipped, and get no buffer rows.
        out_SD = moe_experts(x_SD, ids_SK, p_SK, w_up, w_down, _max_rows=exchange.own_slots, **options)
        return _Combine.apply(out_SD, exchange)


def _checked(x: Tensor, p: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_float("x", x)
    checks.check_float("expert_weights", p)
    checks.check_device("expert_weights", p, x.device)
    ids = checks.indices("expert_ids", ids, x.device)
    checks.expect("x", x, "T, D", None, None)
    checks.expect("expert_ids", ids, "T, K", x.shape[0], None)
    checks.expect("expert_weights", p, "T, K", *ids.shape)
    return plain("x", x).to(checks.autocast_dtype(x) or x.dtype), plain("expert_weights", p), ids


def _start_reading(t: Tensor) -> Callable[[], list[list[list[int]]]]:
    """Starts a copy to the host. The returned function waits for that copy, and not for later kernels."""
    if not t.is_cuda:
        return t.tolist
    pinned, copied = t.to("cpu", non_blocking=True), torch.cuda.current_stream(t.device).record_event()

    def read() -> list[list[list[int]]]:
        copied.synchronize()
        return pinned.tolist()

    return read


def _all_to_all(rows: Tensor, sending: list[int], receiving: list[int], group: dist.ProcessGroup) -> Tensor:
    arrived = rows.new_empty(sum(receiving), rows.shape[1])
    dist.all_to_all_single(arrived, rows, receiving, sending, group)
    return arrived


class _Exchange(NamedTuple):
    """Records where one call's tokens went. Dispatch and combine are each other's gradient."""

    plan: Plan  # of the rows that this rank sends, grouped by the rank that they go to
    rows_TK: Tensor  # the rows that each token was sent in, among -1s
    sending: list[int]
    receiving: list[int]
    own_slots: int  # how many slots of the arriving rows name this rank's experts
    group: dist.ProcessGroup
    target: Target

    def dispatch(self, t_TN: Tensor) -> Tensor:
        """Sends each token's row to its ranks, and returns the rows that arrive."""
        assert self.plan.tokens is not None
        gather = self.target.pick(permute.gather_rows, permute.gather_rows_torch)
        rows = gather(t_TN.contiguous(), self.plan.tokens[: sum(self.sending)], self.plan)
        return _all_to_all(rows, self.sending, self.receiving, self.group)

    def combine(self, t_SN: Tensor) -> Tensor:
        """Sends the rows back, and sums each token's in a fixed order."""
        rows = _all_to_all(t_SN.contiguous(), self.receiving, self.sending, self.group)
        return self.target.pick(permute.combine, permute.combine_torch)(rows, self.rows_TK)


class _Dispatch(torch.autograd.Function):
    """Sends tokens, with their routing weights and expert ids, to the ranks that hold their experts."""

    @staticmethod
    def forward(
        ctx: Any, x_TD: Tensor, p_TK: Tensor, ids_TK: Tensor, L: int, group: dist.ProcessGroup, target: Target
    ) -> tuple[Tensor, Tensor, Tensor, _Exchange]:
        (T, K), P = ids_TK.shape, group.size()
        ranks_TK, counts_P2 = target.pick(dispatch.address, dispatch.address_torch)(ids_TK, L, P)
        coming_P2 = _all_to_all(counts_P2, [1] * P, [1] * P, group)
        read_counts = _start_reading(torch.stack([counts_P2, coming_P2]))
        plan = make_plan(ranks_TK, P, T * min(P, K), target)
        packed = target.pick(dispatch.pack, dispatch.pack_torch)(x_TD, p_TK, ids_TK, plan, L)
        rows_TK = plan.rows.view(T, K)
        ctx.set_materialize_grads(False)

        ours, theirs = read_counts()
        sending, receiving = [n for n, _ in ours], [n for n, _ in theirs]
        arrived = _all_to_all(packed[: sum(sending)], sending, receiving, group)
        x_SD, p_SK, ids_SK = dispatch.fields(arrived, x_TD, p_TK)
        p_SK, ids_SK = p_SK.contiguous(), ids_SK.contiguous()
        ctx.exchange = _Exchange(plan, rows_TK, sending, receiving, sum(n for _, n in theirs), group, target)
        ctx.mark_non_differentiable(*(t for i, t in enumerate((x_SD, p_SK)) if not ctx.needs_input_grad[i]))
        return x_SD, p_SK, ids_SK, ctx.exchange

    @staticmethod
    def backward(ctx: Any, dx_SD: Tensor | None, dp_SK: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        dx_TD, dp_TK = (None if d is None else ctx.exchange.combine(d) for d in (dx_SD, dp_SK))
        return dx_TD, dp_TK, None, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out_SD: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.combine(out_SD)

    @staticmethod
    def backward(ctx: Any, dout_TD: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.dispatch(plain("the result's gradient", dout_TD)), None
