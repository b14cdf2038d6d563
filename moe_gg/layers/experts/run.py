"""The settings of one call of the experts, and what the steps of one pass share."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels.gemm.select import recipe_on
from moe_gg.kernels.plan import Plan
from moe_gg.recipe import Cast, Recipe
from moe_gg.runtime.crossing import crosses
from moe_gg.runtime.launch_cache import holds_no_tensor
from moe_gg.runtime.target import Target, target_of


@crosses
@holds_no_tensor
class Settings(NamedTuple):
    recipe: Recipe
    activation: Activation | None  # None for a single GEMM, with no down projection
    backend: str
    dtype: torch.dtype
    out_dtype: torch.dtype
    reuses_casts: bool = False  # whether the call is inside `reuse_weight_casts`
    training: bool = False  # whether a backward pass will follow


class Run(NamedTuple):
    plan: Plan
    target: Target
    recipe: Recipe  # as the target runs it
    dtype: torch.dtype  # of activations, and of GEMMs that the recipe does not cast
    num_rows: int  # that the plan has room for
    h_width: int  # the up projection's output width
    seeds: list[Tensor]  # one for each stochastic cast

    def seed(self, *casts: Cast | None) -> Tensor | None:
        return self.seeds.pop() if any(cast is not None and cast.stochastic for cast in casts) else None


def start(settings: Settings, plan: Plan, num_rows: int, h_width: int, seeds: Tensor | None) -> Run:
    target, each = target_of(plan.groups.device, settings.backend), [] if seeds is None else [*seeds.split(1)]
    return Run(plan, target, recipe_on(settings.recipe, target), settings.dtype, num_rows, h_width, each)
