"""torchtitan's routed experts on moe_gg: `--override moe_gg.integrations.torchtitan.routed_experts`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchtitan
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.integrations.swap.activation import UNKNOWN, Function, Fused, examine, is_hooked
from moe_gg.layers.experts.functions import grouped_experts
from moe_gg.layers.grouped_gemm import grouped_gemm
from moe_gg.layers.modules import foreign_forward, origin
from moe_gg.recipe import Recipe

__all__ = ["FusedRoutedExperts", "routed_experts"]

_UNSUPPORTED = f"moe_gg supports torchtitan 0.4 and 0.5, and cannot run on {torchtitan.__version__}"

try:
    import torch_remat as remat
    from torchtitan.config.override import derive, override
    from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
    from torchtitan.models.common.activation import BinaryActivationFn
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe import RoutedExperts
    from torchtitan.models.common.moe.token_dispatcher import EPDispatchMetadata
except ImportError as error:
    raise ImportError(f"{_UNSUPPORTED}: {error}") from error

# A setting, argument or result that these releases lack may ask for work that our forward does not do.
_KNOWN = """w13 w2 token_dispatcher activation_fn output_postprocess state scores_R self x_TD topk_scores_TK
    topk_expert_ids_TK num_local_tokens_per_expert_E routing_map_TE padding_mask_T""".split()
_found = RoutedExperts.Config.__annotations__ | EPDispatchMetadata.__annotations__
if _unknown := {*_found, *inspect.signature(RoutedExperts.forward).parameters}.difference(_KNOWN):
    raise ImportError(f"{_UNSUPPORTED}: its routed experts have {', '.join(sorted(_unknown))}")


class FusedRoutedExperts(RoutedExperts):
    """Keeps torchtitan's dispatcher and parameter names. An unknown activation runs unfused."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        recipe: str = "bf16"
        backend: str = "auto"

    weight_casts = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.recipe, self.backend = Recipe.load(config.recipe), config.backend
        _refuse_to_bypass(self)
        self.fused: Fused | str = UNKNOWN  # another `__call__` gets the offsets, and may differ by expert
        if type(self.activation_fn).__call__ is BinaryActivationFn.__call__:  # which compiles what it calls
            self.fused = examine(self.activation_fn, "_activation_fn", 8, True, _of_halves)

    @property
    def activation(self) -> Activation | None:
        """The activation to fuse, unless the module's own is unknown or has been changed."""
        own, fused = self.activation_fn, self.fused
        if isinstance(fused, str) or type(own).__call__ is not BinaryActivationFn.__call__:
            return None
        return fused.activation if fused.read(own) == fused.values else None

    # torchtitan shards the arguments by name, and the fourth has another name in each release.
    @functools.wraps(RoutedExperts.forward, assigned=())
    def forward(
        self, x_TD: Tensor, *routing: Tensor, padding_mask_T: Tensor | None = None, **named: Tensor
    ) -> Tensor:
        _refuse_to_bypass(self)
        x_RD, sizes_E, metadata = self.token_dispatcher.dispatch(x_TD, *routing, **named)
        ends_E = sizes_E.cumsum(0, dtype=torch.int32)
        with maybe_set_sparse_mesh():
            name = "grouped_experts"
            recompute = self.remat_should_recompute(name)
            region = remat.region(self._experts, self.remat_region_name(name), recompute=recompute)
            y_RD = region(x_RD, self.w13.weight, self.w2.weight, ends_E)
            if self.output_postprocess is not None:
                remat.recompute_needs_tensor(y_RD)
                # HybridEP leaves the gradient of its spare rows unwritten.
                used_R1 = torch.arange(len(y_RD), device=y_RD.device)[:, None] < ends_E[-1]
                y_RD = self.output_postprocess(y_RD).where(used_R1, 0)
            # From 0.5 on, DeepEP's and HybridEP's `combine` only sums.
            if (scores_R := getattr(metadata, "scores_R", None)) is not None:
                remat.recompute_needs_tensor(y_RD, scores_R)
                y_RD = (y_RD * scores_R.reshape(-1, 1).float()).to(y_RD.dtype)
        return self.token_dispatcher.combine(y_RD, metadata, x_TD)

    def _experts(self, x_RD: Tensor, w13: Tensor, w2: Tensor, ends_E: Tensor) -> Tensor:
        """In bf16, as torchtitan's own. Autocast spares backward a saved bf16 copy of fp32 weights."""
        with torch.autocast(x_RD.device.type, torch.bfloat16):
            if (activation := self.activation) is not None:
                return grouped_experts(
                    x_RD, w13.flatten(1, 2), w2, ends=ends_E, activation=activation,
                    recipe=self.recipe, backend=self.backend, weight_casts=self.weight_casts,
                ).type_as(x_RD)  # fmt: skip
            h = grouped_gemm(x_RD, w13.flatten(1, 2), ends=ends_E, recipe=self.recipe, backend=self.backend)
            a = self.activation_fn(h.unflatten(1, (2, -1)), offsets=ends_E)
            return grouped_gemm(a, w2, ends=ends_E, recipe=self.recipe, backend=self.backend).type_as(x_RD)

    def extra_repr(self) -> str:
        path = "fused" if self.activation else "unfused (unknown activation)"
        return f"{path}, recipe={self.recipe.name}, backend={self.backend}"


def _of_halves(function: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda h: function(*h.chunk(2, -1))


def _refuse_to_bypass(experts: FusedRoutedExperts) -> None:
    """Refuse projections that do more than multiply."""
    for linear in experts.w13, experts.w2:
        if type(linear) is not GroupedLinear:
            raise ValueError(
                f"moe_gg would bypass {type(linear).__name__}: drop that converter for the routed experts"
            )
        methods = foreign_forward(linear) or GroupedLinear.forward, linear._grouped_mm
        if is_hooked(linear) or not all(origin(method).startswith("torchtitan.") for method in methods):
            raise ValueError(
                "moe_gg would bypass the hooks or patches on w13 or w2: drop them or the override"
            )


@override(target=RoutedExperts.Config, exact=True, description="moe_gg's fused experts")
def routed_experts(
    config: RoutedExperts.Config, *, recipe: str = "bf16", backend: str = "auto"
) -> FusedRoutedExperts.Config:
    Recipe.load(recipe)
    return derive(config, FusedRoutedExperts.Config, recipe=recipe, backend=backend)
