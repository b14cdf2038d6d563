"""The router: which experts each token goes to, and with what weights."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_gg.layers.checks import check_device, indices
from moe_gg.layers.initial import Drawn
from moe_gg.layers.router.autograd import route
from moe_gg.layers.router.config import RoutingConfig, checked_size, refuse_routing_field
from moe_gg.layers.router.statistics import Tally
from moe_gg.runtime.target import checked_backend
from moe_gg.runtime.tensors import plain
from moe_gg.runtime.torch_private import own_buffers


def _checked_positions(given: Tensor, x: Tensor) -> Tensor:
    """Return position ids in the shape of x's tokens. As in transformers, one row may stand for all."""
    given = indices("position_ids", given, x.device)
    tokens = x.shape[:-1] if x.dim() > 1 else (1,)
    if given.shape == tokens or given.shape == (math.prod(tokens),):
        return given.reshape(tokens)
    if given.shape == (1, tokens[-1]):
        return given[0].expand(tokens)
    raise ValueError(f"position_ids must have shape {list(tokens)}, got {list(given.shape)}")


def _documents(position_ids: Tensor) -> Tensor:
    """Number each token's document from 0. A document starts at each position 0, and with each row."""
    first = torch.arange(position_ids.shape[-1], device=position_ids.device) == 0
    return ((position_ids == 0) | first).flatten().cumsum(0) - 1


class Router(Drawn):
    """Maps tokens [..., dim] to int64 expert ids [T, K] and their fp32 weights [T, K]."""

    selection_bias: Tensor
    config: RoutingConfig
    top_k: int
    moe_gg_steering: Callable[[Tensor], Tensor] | None = None  # replay maps the chosen ids to others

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
        self.dim, self.num_experts = checked_size("dim", dim), checked_size("num_experts", num_experts)
        self.backend = checked_backend(backend)
        self.configure(top_k, config)
        self.weight = nn.Parameter(torch.empty(num_experts, dim, device=device, dtype=dtype))
        self.register_buffer("selection_bias", torch.empty(num_experts, device=device, dtype=torch.float32))
        self.tally = Tally(self.num_experts)
        self.reset_parameters()

    def configure(self, top_k: int, config: RoutingConfig) -> None:
        top_k = checked_size("top_k", top_k)
        if not isinstance(config, RoutingConfig):
            raise TypeError(f"routing must be a RoutingConfig, got {type(config).__name__}")
        if self.num_experts % config.groups:
            raise ValueError(f"groups={config.groups} does not divide num_experts={self.num_experts}")
        eligible = self.num_experts // config.groups * config.top_groups
        if top_k > eligible:
            raise ValueError(f"top_k={top_k} is more than the {eligible} experts a token can choose from")
        if top_k == 1 and config.renormalizes_by_default:
            raise ValueError(
                "with top_k=1 a renormalised weight is constant, so the loss gives the router no gradient. "
                "Set renormalize in the routing: False trains it as Switch does, and True accepts that"
            )
        vars(self).update(top_k=top_k, config=config)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_routing_field(name, value)
        if name in ("top_k", "config"):
            self.configure(**{"top_k": self.top_k, "config": self.config, name: value})
        else:
            super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._settle()
        self.tally.clear()

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        expert_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Choose the experts, with the options of `MoE.forward`. Padding gets id -1 and weight 0."""
        x, weight = plain("x", x), plain("the router's weight", self.weight)
        mask, expert_ids = plain("mask", mask), plain("expert_ids", expert_ids)
        self._check(x, weight, mask, expert_ids)
        if self.training and self.config.has_losses and torch.is_grad_enabled() and not self.tally.scaled:
            raise RuntimeError(
                "the layer adds its auxiliary losses in backward, so it must be told what your loss is "
                "multiplied by. Call moe_gg.set_aux_loss_scale(model, scale) before training: 1 for "
                "loss.backward(), 1 / n for (loss / n).backward(), times the scale of a GradScaler. "
                "For Trainer, pass callbacks=[MoECallback()]."
            )
        if self.tally.pending.device != x.device:  # FSDP and load_state_dict move tensors without `_apply`
            self.tally.move(x.device)
        x_TD = x if x.dim() == 2 else x.reshape(-1, self.dim)
        if mask is not None:
            mask = mask.reshape(-1).bool()
            x_TD = x_TD.where(mask[:, None], 0)
        if expert_ids is not None:
            expert_ids = expert_ids.reshape(-1, self.top_k)
        if position_ids is not None:
            position_ids = _checked_positions(position_ids, x)
            if self.config.sequence_loss > 0 and self.training:
                return route(x_TD, weight, self, mask, expert_ids, _documents(position_ids))
        by_sequence = self.config.sequence_loss > 0 and x.dim() > 2
        sequences = (math.prod(x.shape[:-2]), x.shape[-2]) if by_sequence else (1, x_TD.shape[0])
        return route(x_TD, weight, self, mask, expert_ids, sequences)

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
            check_device(name, given, x.device)

    def exact_bias(self) -> Tensor:
        """Return the selection bias in fp32, undoing any cast, such as FSDP1's, that bypassed `_apply`.

        In bf16 it would stall: 0.5 + 1e-3 rounds to 0.5. Values that the cast only rounded are restored.
        """
        bias, kept = self.selection_bias, self.tally.bias
        if bias.dtype != torch.float32:
            with torch.inference_mode(False):
                kept = bias.float() if kept is None or kept.is_meta else kept.to(bias.device)
                own_buffers(self)["selection_bias"] = kept.where(kept.to(bias.dtype) == bias, bias.float())
        return self.selection_bias

    def _settle(self) -> None:
        """Bring the tally up to date after the module's tensors have been moved, cast or filled."""
        self.tally.bias = self.exact_bias().detach()
        self.tally.move(self.selection_bias.device)
        self.tally.snapshot = None  # this change of the weight was no optimizer step

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.tally.bias = self.exact_bias().detach()
        super()._apply(fn, recurse)
        self._settle()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.exact_bias()
        super()._load_from_state_dict(*args, **kwargs)
        self.tally.bias = None
        self._settle()

    def _replicate_for_data_parallel(self) -> "Router":
        if self.training and (self.config.has_losses or self.config.bias_rate):
            raise RuntimeError("nn.DataParallel would lose the router's counts: use DistributedDataParallel")
        replica = super()._replicate_for_data_parallel()
        replica.tally = Tally(self.num_experts)
        return replica

    def extra_repr(self) -> str:
        changed = [f"{k}={v!r}" for k, v in vars(self.config).items() if v != getattr(RoutingConfig, k)]
        return ", ".join([f"dim={self.dim}, num_experts={self.num_experts}, top_k={self.top_k}", *changed])
