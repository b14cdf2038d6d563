"""The router: which experts each token goes to, and with what weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_gg.backends import BACKENDS, resolve_backend
from moe_gg.kernels import replay
from moe_gg.kernels import top_k as steps
from moe_gg.kernels.router_losses import LOSSES, add_losses, add_losses_op, add_losses_torch
from moe_gg.kernels.runtime import is_traced
from moe_gg.layers.tally import Tally


@dataclass(frozen=True)
class RoutingConfig:
    """How tokens choose experts. The default is Mixtral's and Qwen3's: softmax, top-k, renormalise.

    score: "softmax", "sigmoid" or "sqrt_softplus".
    renormalize, scale: a token's weights are divided by their sum, then multiplied by `scale`.
    groups, top_groups, group_top: the experts form `groups` equal runs, each rated by the sum of its
        `group_top` best scores, and a token chooses only within its `top_groups` best runs.
    capacity_factor: an expert keeps its first ceil(factor * T * K / E) slots; the others get id -1.
    balance_loss, sequence_loss, z_loss: coefficients of the auxiliary losses.
    bias_rate: the step by which `update_balance` moves the selection bias.
    """

    score: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    capacity_factor: float | None = None
    balance_loss: float = 0.0
    sequence_loss: float = 0.0
    z_loss: float = 0.0
    bias_rate: float = 0.0
    group_top: int = 2

    def __post_init__(self) -> None:
        if self.score not in steps.SCORES:
            raise ValueError(f"score must be one of {', '.join(steps.SCORES)}, got {self.score!r}")
        if not isinstance(self.renormalize, bool):
            raise ValueError(f"renormalize must be True or False, got {self.renormalize!r}")
        for name in "groups", "top_groups", "group_top":
            object.__setattr__(self, name, checked_size(name, getattr(self, name)))
        if self.top_groups > self.groups:
            raise ValueError(f"top_groups={self.top_groups} is more than groups={self.groups}")
        positive = ["scale"] if self.capacity_factor is None else ["scale", "capacity_factor"]
        for name in (*positive, *LOSSES, "bias_rate"):
            value, least = getattr(self, name), "above 0" if name in positive else "of 0 or more"
            finite = isinstance(value, Real) and 0 <= float(value) < math.inf
            if not finite or (value == 0 and name in positive):
                raise ValueError(f"{name} must be a finite number {least}, got {value!r}")
            object.__setattr__(self, name, float(value))


def checked_size(name: str, size: object) -> int:
    """`size` as Python's own int: kernels and compilers do not take NumPy's."""
    if not isinstance(size, Integral) or int(size) < 1:
        raise ValueError(f"{name} must be a positive integer, got {size!r}")
    return int(size)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` as `dtype`, whatever autocast says. On CUDA, 16-bit operands give fp32 without being copied."""
    device = a.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return _product(a, b, dtype)
    if a.dtype == b.dtype == dtype:
        return torch.mm(a, b)
    if a.dtype == b.dtype and a.dtype.itemsize == 2 and dtype == torch.float32 and device == "cuda":
        return torch.mm(a, b, out_dtype=dtype)
    return torch.mm(a.to(dtype), b.to(dtype))


def _overflow(ids_TK: Tensor, num_experts: int, factor: float) -> Tensor:
    """Which slots come after their expert is full, in token order."""
    real_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    sorted_R, order_R = ids_TK.flatten().sort(stable=True)
    place_R = torch.arange(order_R.shape[0], device=order_R.device) - torch.searchsorted(sorted_R, sorted_R)
    place_TK = torch.empty_like(place_R).scatter(0, order_R, place_R).view_as(ids_TK)
    return real_TK & (place_TK >= real_TK.sum().double() * factor / num_experts)


def _step(fused: bool, launcher: Any, op: Any, twin: Any, *args: Any) -> Any:
    """Only a trace takes the op: the dispatcher's time would show on a small batch."""
    if not fused:
        return twin(*args)
    return op(*args) if is_traced(args[0]) else replay.run(launcher, *args)


class _Route(torch.autograd.Function):
    """Tokens to ids and weights. Counts and losses are left to backward, which checkpointing runs once."""

    @staticmethod
    def forward(
        ctx: Any, x_TD: Tensor, w_ED: Tensor, router: "Router", mask_T: Tensor | None, ids_TK: Tensor | None,
        sequences: tuple[int, int],
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        config = router.config
        ctx.rule = rule = (config.score, config.renormalize, config.scale)
        ctx.fused = fused = resolve_backend(router.backend, x_TD) == "triton"
        ctx.tally = router.tally if router.training else None
        ctx.coefficients = config.balance_loss, config.sequence_loss, config.z_loss
        ctx.sequences = sequences
        logits_TE = _product(x_TD, w_ED.t(), torch.promote_types(x_TD.dtype, torch.float32))
        if ids_TK is None:
            group_top = min(config.group_top, router.num_experts // config.groups)
            ids_TK, weights_TK = _step(
                fused, steps.top_k, steps.top_k_op, steps.top_k_torch,
                logits_TE, router.selection_bias, router.top_k, *rule,
                config.groups, config.top_groups, group_top,
            )  # fmt: skip
        else:
            ids_TK = ids_TK.to(torch.int64, copy=True)
            weights_TK = steps.slot_weights(logits_TE, ids_TK, *rule)
        if mask_T is not None:
            ids_TK, weights_TK = ids_TK.where(mask_T[:, None], -1), weights_TK.where(mask_T[:, None], 0)
        factor = config.capacity_factor
        over_TK = None if factor is None else _overflow(ids_TK, router.num_experts, factor)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # or the ids get a gradient of zeros
        ctx.save_for_backward(x_TD, w_ED, logits_TE, ids_TK, weights_TK, mask_T, over_TK)
        if over_TK is None:
            return ids_TK, weights_TK
        return ids_TK.masked_fill(over_TK, -1), weights_TK.masked_fill(over_TK, 0)

    @staticmethod
    def backward(ctx: Any, _: Any, dweights_TK: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("moe_gg has no second derivatives: create_graph=True needs moe_gg.reference")
        x_TD, w_ED, logits_TE, ids_TK, weights_TK, mask_T, over_TK = ctx.saved_tensors
        tally, with_losses = ctx.tally, ctx.tally is not None and max(ctx.coefficients) > 0
        if dweights_TK is None:
            dweights_TK = torch.zeros_like(weights_TK)
        if over_TK is not None:
            dweights_TK = dweights_TK.masked_fill(over_TK, 0)
            if tally is not None:
                steps.count_in_backward(tally.dropped, over_TK.sum(), dweights_TK)
        dlogits_TE = _step(
            ctx.fused, steps.top_k_backward, steps.top_k_backward_op, steps.top_k_backward_torch,
            dweights_TK, weights_TK, ids_TK, logits_TE, None if tally is None else tally.pending, *ctx.rule,
            logits_TE.dtype if with_losses else x_TD.dtype,
        )  # fmt: skip
        if with_losses:
            inputs = [
                t if t is None else t.unflatten(0, ctx.sequences)
                for t in (dlogits_TE, logits_TE, ids_TK, mask_T)
            ]
            dlogits_TE = _step(
                ctx.fused, add_losses, add_losses_op, add_losses_torch,
                *inputs, tally.aux_scale, tally.losses, ctx.coefficients, ctx.rule[0], x_TD.dtype,
            ).flatten(0, 1)  # fmt: skip
        dx_TD = _product(dlogits_TE, w_ED, x_TD.dtype) if ctx.needs_input_grad[0] else None
        dw_ED = _product(dlogits_TE.t(), x_TD, w_ED.dtype) if ctx.needs_input_grad[1] else None
        return dx_TD, dw_ED, None, None, None, None


class Router(nn.Module):
    """Maps tokens [..., dim] to int64 expert ids [T, K] and their fp32 weights [T, K]."""

    selection_bias: Tensor

    def __init__(
        self,
        dim: int,
        num_experts: int,
        top_k: int,
        config: RoutingConfig,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dim, num_experts = checked_size("dim", dim), checked_size("num_experts", num_experts)
        top_k = checked_size("top_k", top_k)
        if not isinstance(config, RoutingConfig):
            raise TypeError(f"routing must be a RoutingConfig, got {type(config).__name__}")
        if str(backend).lower() not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
        if num_experts % config.groups:
            raise ValueError(f"groups={config.groups} does not divide num_experts={num_experts}")
        eligible = num_experts // config.groups * config.top_groups
        if top_k > eligible:
            raise ValueError(f"top_k={top_k} is more than the {eligible} experts a token can choose from")
        self.dim, self.num_experts, self.top_k = dim, num_experts, top_k
        self.config, self.backend = config, backend
        self.weight = nn.Parameter(torch.empty(num_experts, dim, device=device, dtype=dtype))
        self.register_buffer("selection_bias", torch.empty(num_experts, device=device, dtype=torch.float32))
        self.tally = Tally(num_experts)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -(self.dim**-0.5), self.dim**-0.5)
        self.selection_bias.zero_()
        self.tally.move(self.selection_bias.device)
        self.tally.clear()

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, expert_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`mask` is True for real tokens; padding gets id -1 and weight 0. `expert_ids` replays a routing."""
        weight = self.weight
        self._check(x, weight, mask, expert_ids)
        if self.tally.pending.device != x.device:  # FSDP and load_state_dict move tensors without `_apply`
            self.tally.move(x.device)
        x_TD = x if x.dim() == 2 else x.reshape(-1, self.dim)
        if mask is not None:
            mask = mask.reshape(-1).bool()
            x_TD = x_TD.where(mask[:, None], 0)
        if expert_ids is not None:
            expert_ids = expert_ids.reshape(-1, self.top_k)
        by_sequence = self.config.sequence_loss > 0 and x.dim() > 2
        sequences = (math.prod(x.shape[:-2]), x.shape[-2]) if by_sequence else (1, x_TD.shape[0])
        return _Route.apply(x_TD, weight, self, mask, expert_ids, sequences)

    def _check(self, x: Tensor, weight: Tensor, mask: Tensor | None, expert_ids: Tensor | None) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.dim() == 0 or x.shape[-1] != self.dim:
            raise ValueError(f"x must have shape [..., {self.dim}], got {list(x.shape)}")
        if not x.is_floating_point():
            raise TypeError(f"x must be floating point, got {x.dtype}")
        if x.device != weight.device:
            raise ValueError(f"x is on {x.device} but the layer is on {weight.device}")
        for name, given, last in (("mask", mask, ()), ("expert_ids", expert_ids, (self.top_k,))):
            if given is None:
                continue
            if not isinstance(given, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(given).__name__}")
            nested, flat = (*x.shape[:-1], *last), (x.numel() // self.dim, *last)
            if given.shape != nested and given.shape != flat:
                raise ValueError(f"{name} must have shape {list(nested)}, got {list(given.shape)}")
            if given.is_floating_point():
                raise TypeError(f"{name} must hold {'integers' if last else 'booleans'}, got {given.dtype}")
            if given.device != x.device:
                raise ValueError(f"{name} is on {given.device} but x is on {x.device}")

    # In bf16 the bias would stall: 0.5 + 1e-3 rounds to 0.5. It stays fp32 through casts and loads.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.selection_bias
        super()._apply(fn, recurse)
        after = self.selection_bias
        if after.dtype != torch.float32:
            self.selection_bias = before.to(after.device, torch.float32)
        elif before.is_meta and not after.is_meta:
            after.zero_()
        self.tally.move(after.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.selection_bias = self.selection_bias.float()

    def extra_repr(self) -> str:
        changed = [f"{key}={value!r}" for key, value in vars(self.config).items()
                   if value != getattr(RoutingConfig, key)]  # fmt: skip
        return ", ".join([f"dim={self.dim}, num_experts={self.num_experts}, top_k={self.top_k}", *changed])
