"""What every step of one pass shares."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.kernels.plan import Plan
from moe_gg.recipe import Cast, Recipe
from moe_gg.runtime.target import Target


class Run(NamedTuple):
    plan: Plan
    target: Target
    recipe: Recipe
    dtype: torch.dtype  # of activations, and of products that the recipe does not cast
    num_rows: int  # that the plan has room for
    h_width: int  # what the up projection gives
    seeds: list[Tensor]  # one for each stochastic cast

    def seed(self, *casts: Cast | None) -> Tensor | None:
        return self.seeds.pop() if any(cast is not None and cast.stochastic for cast in casts) else None
