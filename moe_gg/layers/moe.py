"""The MoE layer: a router, the routed experts and an optional shared expert."""

from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.activation import Activation
from moe_gg.layers.experts import grouped_experts, moe_experts
from moe_gg.layers.router import Router, RoutingConfig, checked_size
from moe_gg.layers.weight_casts import WeightCasts
from moe_gg.recipe import Recipe


class _FeedForward(nn.Module):
    """The parameters of a stack of experts, under transformers' names."""

    weight_casts: WeightCasts | None = None

    def __init__(
        self,
        stack: tuple[int, ...],
        dim: int,
        hidden_dim: int,
        activation: Activation,
        bias: bool,
        recipe: Recipe,
        backend: str,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.dim, self.hidden_dim = dim, hidden_dim
        self.activation, self.recipe, self.backend = activation, recipe, backend
        up, width = ("gate_up_proj", 2 * hidden_dim) if activation.gated else ("up_proj", hidden_dim)
        self._names = (up, "down_proj", f"{up}_bias", "down_proj_bias")
        for name, shape in zip(self._names, [(width, dim), (dim, hidden_dim), (width,), (dim,)], strict=True):
            wanted = bias or len(shape) == 2
            self.register_parameter(
                name, nn.Parameter(torch.empty(*stack, *shape, **factory)) if wanted else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Weights as nn.Linear draws them, and zero biases."""
        w_up, w_down, *biases = (getattr(self, name) for name in self._names)
        for weight in (w_up, w_down):
            nn.init.uniform_(weight, -(weight.shape[-1] ** -0.5), weight.shape[-1] ** -0.5)
        for bias in biases:
            if bias is not None:
                nn.init.zeros_(bias)

    def weights(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """`w_up, w_down, b_up, b_down`, read on each call because FSDP and LoRA replace them."""
        w_up, w_down, b_up, b_down = self._names
        return getattr(self, w_up), getattr(self, w_down), getattr(self, b_up), getattr(self, b_down)

    def extra_repr(self) -> str:
        recipe = Recipe.load(self.recipe).name
        return f"dim={self.dim}, hidden_dim={self.hidden_dim}, recipe={recipe}, backend={self.backend}"


class Experts(_FeedForward):
    """The routed experts: tokens [T, D], ids [T, K] and weights [T, K] to [T, D]."""

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        w_up, w_down, b_up, b_down = self.weights()
        return moe_experts(
            x, expert_ids, expert_weights, w_up, w_down, b_up=b_up, b_down=b_down,
            activation=self.activation, recipe=self.recipe, backend=self.backend,
            weight_casts=self.weight_casts,
        )  # fmt: skip


class SharedExpert(_FeedForward):
    """One expert that every token [T, D] goes through."""

    def forward(self, x: Tensor) -> Tensor:
        w_up, w_down, b_up, b_down = self.weights()
        return grouped_experts(
            x, w_up[None], w_down[None], ends=x.new_full((1,), x.shape[0], dtype=torch.int32),
            b_up=None if b_up is None else b_up[None], b_down=None if b_down is None else b_down[None],
            activation=self.activation, recipe=self.recipe, backend=self.backend,
            weight_casts=self.weight_casts,
        )  # fmt: skip


class MoE(nn.Module):
    """A Mixture-of-Experts feed-forward layer, [..., dim] to [..., dim].

    Each token goes to `top_k` of `num_experts` experts of width `hidden_dim`, and to a shared expert if
    `shared_hidden_dim` is not 0. `bias` and `recipe` apply to the experts, never to the router.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation = "swiglu",
        bias: bool = False,
        shared_hidden_dim: int = 0,
        routing: RoutingConfig = RoutingConfig(),  # noqa: B008 (frozen)
        recipe: str | PathLike[str] | Recipe = "bf16",
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_dim = checked_size("hidden_dim", hidden_dim)
        options = (Activation.load(activation), bias, Recipe.load(recipe), backend)
        self.router = Router(dim, num_experts, top_k, routing, backend=backend, device=device, dtype=dtype)
        dim, num_experts = self.router.dim, self.router.num_experts
        self.experts = Experts((num_experts,), dim, hidden_dim, *options, device=device, dtype=dtype)
        self.shared: SharedExpert | None = None
        if shared_hidden_dim:
            shared_hidden_dim = checked_size("shared_hidden_dim", shared_hidden_dim)
            self.shared = SharedExpert((), dim, shared_hidden_dim, *options, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        for child in (self.router, self.experts, self.shared):
            if child is not None:
                child.reset_parameters()

    def forward(self, x: Tensor, *, mask: Tensor | None = None, expert_ids: Tensor | None = None) -> Tensor:
        """`mask` is True for real tokens, and padding gives zeros. `expert_ids` replays a routing."""
        ids_TK, weights_TK = self.router(x, mask=mask, expert_ids=expert_ids)
        x_TD = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        out_TD = self.experts(x_TD, ids_TK, weights_TK)
        if self.shared is not None and mask is None:
            out_TD = out_TD + self.shared(x_TD)
        elif self.shared is not None and mask is not None:
            real_T1 = mask.reshape(-1, 1).bool()
            out_TD = out_TD + self.shared(x_TD.where(real_T1, 0)).where(real_T1, 0)
        return out_TD if x.dim() == 2 else out_TD.reshape(x.shape)
