"""The MoE layer: a router, the routed experts and an optional shared expert."""

from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_gg.activation import Activation
from moe_gg.layers.experts.functions import grouped_experts, moe_experts
from moe_gg.layers.experts.weight_cache import WeightCasts
from moe_gg.layers.initial import Drawn
from moe_gg.layers.modules import listen
from moe_gg.layers.peft import Factors, Stacks, adopt
from moe_gg.layers.router.config import RoutingConfig, checked_size, refuse_routing_field
from moe_gg.layers.router.module import Router
from moe_gg.recipe import Recipe
from moe_gg.runtime.target import checked_backend
from moe_gg.runtime.torch_private import unsafe_view

_Options = tuple[Activation, bool, Recipe, str]  # the activation, bias, recipe and backend


class _FeedForward(Drawn):
    """The parameters of a stack of experts, under transformers' names."""

    weight_casts: WeightCasts | None = None

    def __init__(
        self, stack: tuple[int, ...], dim: int, hidden_dim: int, options: _Options, **factory: Any
    ) -> None:
        activation, bias, recipe, backend = options
        super().__init__()
        self.dim, self.hidden_dim = dim, hidden_dim
        self.activation, self.recipe, self.backend = activation, recipe, backend
        up, width = ("gate_up_proj", 2 * hidden_dim) if activation.gated else ("up_proj", hidden_dim)
        self._names = (up, "down_proj", f"{up}_bias", "down_proj_bias")
        for name, shape in zip(self._names, [(width, dim), (dim, hidden_dim), (width,), (dim,)], strict=True):
            values = torch.empty(*stack, *shape, **factory) if bias or len(shape) == 2 else None
            self.register_parameter(name, None if values is None else nn.Parameter(values))
        listen(adopt)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        listen(adopt)

    @property
    def lora_stacks(self) -> Stacks:
        return Stacks(self._names[:2])

    def weights(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return `w_up, w_down, b_up, b_down`. They are read on each call, because FSDP replaces them."""
        w_up, w_down, b_up, b_down = self._names
        return getattr(self, w_up), getattr(self, w_down), getattr(self, b_up), getattr(self, b_down)

    def options(self, lora: Factors | None) -> dict[str, Any]:
        settings = {"activation": self.activation, "recipe": self.recipe, "backend": self.backend}
        lora_up, lora_down = [lora.get(name) if lora else None for name in self._names[:2]]
        return settings | {"lora_up": lora_up, "lora_down": lora_down, "weight_casts": self.weight_casts}

    def extra_repr(self) -> str:
        recipe = Recipe.load(self.recipe).name
        return f"dim={self.dim}, hidden_dim={self.hidden_dim}, recipe={recipe}, backend={self.backend}"


class Experts(_FeedForward):
    """The routed experts: tokens [T, D], ids [T, K] and weights [T, K] to [T, D]."""

    def forward(
        self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, lora: Factors | None = None
    ) -> Tensor:
        w_up, w_down, b_up, b_down = self.weights()
        return moe_experts(
            x, expert_ids, expert_weights, w_up, w_down, b_up=b_up, b_down=b_down, **self.options(lora)
        )


class SharedExpert(_FeedForward):
    """One expert that every token [T, D] goes through."""

    def forward(self, x: Tensor, lora: Factors | None = None) -> Tensor:
        w_up, w_down, b_up, b_down = self.weights()
        b_up, b_down = (b if b is None else b[None] for b in (b_up, b_down))
        ends = x.new_full((1,), x.shape[0], dtype=torch.int32)
        return grouped_experts(
            x, w_up[None], w_down[None], ends=ends, b_up=b_up, b_down=b_down, **self.options(lora)
        )


class _Setting(NamedTuple):
    """An attribute of `MoE` that its children store."""

    owner: type  # the class of those children
    attribute: str
    load: Callable[[Any], Any] = lambda value: value


_SETTINGS = {
    "recipe": _Setting(_FeedForward, "recipe", Recipe.load),
    "backend": _Setting(Drawn, "backend", checked_backend),
    "routing": _Setting(Router, "config"),
    "top_k": _Setting(Router, "top_k"),
}
_FIXED = ("dim", "hidden_dim", "num_experts", "activation", "bias", "shared_hidden_dim")


class MoE(nn.Module):
    """A Mixture-of-Experts feed-forward layer, [..., dim] to [..., dim].

    Each token goes to `top_k` of `num_experts` experts of width `hidden_dim`, and to a shared expert if
    `shared_hidden_dim` is not 0. `bias` and `recipe` apply to the experts, never to the router.
    `recipe`, `backend`, `routing` and `top_k` can be assigned later.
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
        self.experts = Experts((num_experts,), dim, hidden_dim, options, device=device, dtype=dtype)
        self.shared: SharedExpert | None = None
        if shared_hidden_dim:
            shared_hidden_dim = checked_size("shared_hidden_dim", shared_hidden_dim)
            self.shared = SharedExpert((), dim, shared_hidden_dim, options, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        for part in self._parts(Drawn):
            part.reset_parameters()

    def _parts(self, kind: type) -> list[Any]:
        """List the children of that kind, also from inside LoRA's and checkpointing's wrappers."""
        return [module for module in self.modules() if isinstance(module, kind)]

    def _was_built_with(self, name: str, value: object) -> bool:
        experts, *shared = self._parts(_FeedForward)
        if name == "activation":
            return isinstance(value, str | Activation) and Activation.load(value) == experts.activation
        built = {
            "num_experts": self._parts(Router)[0].num_experts,
            "bias": experts.weights()[2] is not None,
            "shared_hidden_dim": shared[0].hidden_dim if shared else 0,
        }
        return value == built.get(name, vars(experts).get(name))

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS or not hasattr(self, "experts"):
            return super().__getattr__(name)
        return getattr(self._parts(_SETTINGS[name].owner)[0], _SETTINGS[name].attribute)

    def __setattr__(self, name: str, value: Any) -> None:
        stock = type(self).forward is MoE.forward  # a subclass's own forward may read anything
        if stock:
            refuse_routing_field(name, value)
        if not hasattr(self, "experts"):
            super().__setattr__(name, value)
        elif name in _SETTINGS:
            owner, attribute, load = _SETTINGS[name]
            value = load(value)
            for part in self._parts(owner):
                setattr(part, attribute, value)
        elif stock and name in _FIXED and not self._was_built_with(name, value):
            raise AttributeError(f"{name} is fixed when the layer is built: build a new MoE")
        else:
            super().__setattr__(name, value)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        expert_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Routes each token of x, and sums its experts' outputs.

        `mask` is True for real tokens, and padding gives zeros. `expert_ids` overrides the router's choice.
        `position_ids` is 0 where a packed document starts, for the sequence loss.
        """
        # A router that the user has put in may not take `position_ids`.
        packing = {} if position_ids is None else {"position_ids": position_ids}
        ids_TK, weights_TK = self.router(x, mask=mask, expert_ids=expert_ids, **packing)
        x_TD = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        out_TD = self.experts(x_TD, ids_TK, weights_TK)
        if self.shared is not None and mask is not None:
            real_T1 = mask.reshape(-1, 1).bool()
            out_TD = out_TD + self.shared(x_TD.where(real_T1, 0)).where(real_T1, 0)
        elif self.shared is not None:
            out_TD = out_TD + self.shared(x_TD)
        # As nn.Linear, return no view: adding to a view in place would drop FSDP's hook on it.
        return out_TD if x.dim() == 2 else unsafe_view(out_TD.contiguous(), x.shape)
