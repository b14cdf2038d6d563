"""torchtitan 0.4's routed experts on moe_gg: `--override moe_gg.integrations.torchtitan.routed_experts`."""

from dataclasses import dataclass

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts

from moe_gg.integrations.gates import recognise
from moe_gg.layers.experts import grouped_experts, grouped_gemm
from moe_gg.recipe import Recipe

__all__ = ["FusedRoutedExperts", "routed_experts"]


class FusedRoutedExperts(RoutedExperts):
    """Keeps torchtitan's dispatcher and parameter names. An unknown activation runs unfused."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        recipe: str = "bf16"
        backend: str = "auto"

    weight_casts = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for linear in self.w13, self.w2:
            if type(linear) is not GroupedLinear:
                raise ValueError(
                    f"moe_gg would bypass {type(linear).__name__}: drop that converter for the routed experts"
                )
        self.recipe, self.backend = Recipe.load(config.recipe), config.backend
        gate = self.activation_fn._activation_fn  # its __call__ would compile for the probe's shapes
        self.activation = recognise(lambda h: gate(*h.chunk(2, -1)), 8, True)

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        x_RD, sizes_E, metadata = self.token_dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        ends_E = sizes_E.cumsum(0, dtype=torch.int32)
        with maybe_set_sparse_mesh():
            name, recompute = (
                self.remat_region_name("grouped_experts"),
                self.remat_should_recompute("grouped_experts"),
            )
            region = remat.region(self._experts, name, recompute=recompute)
            y_RD = region(x_RD, self.w13.weight, self.w2.weight, ends_E)
            if self.output_postprocess is not None:
                remat.recompute_needs_tensor(y_RD)
                y_RD = self.output_postprocess(y_RD)
        return self.token_dispatcher.combine(y_RD, metadata, x_TD)

    def _experts(self, x_RD: Tensor, w13: Tensor, w2: Tensor, ends_E: Tensor) -> Tensor:
        """In bf16, as torchtitan's own. Autocast spares backward a saved bf16 copy of fp32 weights."""
        with torch.autocast(x_RD.device.type, torch.bfloat16):
            if self.activation is not None:
                return grouped_experts(
                    x_RD, w13.flatten(1, 2), w2, ends=ends_E, activation=self.activation,
                    recipe=self.recipe, backend=self.backend, weight_casts=self.weight_casts,
                ).type_as(x_RD)  # fmt: skip
            h = grouped_gemm(x_RD, w13.flatten(1, 2), ends=ends_E, recipe=self.recipe, backend=self.backend)
            a = self.activation_fn(h.unflatten(1, (2, -1)), offsets=ends_E)
            return grouped_gemm(a, w2, ends=ends_E, recipe=self.recipe, backend=self.backend).type_as(x_RD)

    def extra_repr(self) -> str:
        path = "fused" if self.activation else "unfused (unknown gate)"
        return f"{path}, recipe={self.recipe.name}, backend={self.backend}"


@override(target=RoutedExperts.Config, exact=True, description="moe_gg's fused experts")
def routed_experts(
    config: RoutedExperts.Config, *, recipe: str = "bf16", backend: str = "auto"
) -> FusedRoutedExperts.Config:
    Recipe.load(recipe)
    return derive(config, FusedRoutedExperts.Config, recipe=recipe, backend=backend)
