"""The one object that a swapped module carries, as `module.moe_gg`."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from moe_gg.formats import Format
from moe_gg.integrations.swap import peft
from moe_gg.integrations.swap.activation import Fused
from moe_gg.integrations.swap.bypass import Guard
from moe_gg.layers.experts.functions import moe_experts
from moe_gg.layers.experts.weight_cache import WeightCasts
from moe_gg.layers.grouped_gemm import grouped_gemm
from moe_gg.layers.modules import listen
from moe_gg.layers.peft import Stacks
from moe_gg.layers.router.swapped import SwappedTally
from moe_gg.recipe import Recipe


@dataclass(eq=False)
class Swapped:
    """How moe_gg runs one module's experts. It refers to no module, so it keeps no weight alive."""

    family: str
    recipe: Recipe
    backend: str = "auto"
    fused: Fused | None = None
    lora_stacks: Stacks = Stacks()
    formats: dict[str, Format] | None = None  # of packed weights, by name
    by_name: bool = False  # whether transformers' own switch chose moe_gg, and not `swap`
    guard: Guard | None = None
    weight_casts: WeightCasts | None = None
    tally: SwappedTally | None = None

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        plug_in()

    def experts(self, *args: Any, **kwargs: Any) -> Tensor:
        """Call `moe_experts`. `parity` replaces the state by one that calls the reference."""
        return moe_experts(
            *args, **kwargs, recipe=self.recipe, backend=self.backend, weight_casts=self.weight_casts
        )

    def gemm(self, *args: Any, **kwargs: Any) -> Tensor:
        return grouped_gemm(*args, **kwargs, recipe=self.recipe, backend=self.backend)


def state_of(module: nn.Module) -> Swapped | None:
    return vars(module).get("moe_gg")  # not `getattr`, which wrappers pass on to the module inside


def plug_in() -> None:
    """Have peft and transformers know of swapped models. Neither is imported for that."""
    listen(peft.adopt)
    peft.tell_peft()
    if "transformers.modeling_utils" in sys.modules:
        importlib.import_module("moe_gg.integrations.transformers")
