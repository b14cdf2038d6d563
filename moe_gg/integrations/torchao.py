"""`swap` as a torchao config: `quantize_(model, MoETrainingConfig("fp8"), filter_fn=experts_filter)`."""

from dataclasses import dataclass

from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler

from moe_gg.integrations.adapters import find_site
from moe_gg.integrations.swapping import swap
from moe_gg.recipe import Recipe

__all__ = ["MoETrainingConfig", "experts_filter"]


@dataclass
class MoETrainingConfig(AOBaseConfig):
    """Swap each module that the filter passes. Weights stay plain Parameters, and `unswap` undoes it."""

    recipe: str | Recipe = "bf16"
    backend: str = "auto"

    def __post_init__(self) -> None:
        Recipe.load(self.recipe)


def experts_filter(module: nn.Module, fqn: str) -> bool:
    """True for the modules that `swap` would change."""
    return find_site(module) is not None


@register_quantize_module_handler(MoETrainingConfig)
def _swap(module: nn.Module, config: MoETrainingConfig) -> nn.Module:
    if isinstance(module, nn.Linear):
        raise ValueError("MoETrainingConfig applies to experts, not nn.Linear: pass filter_fn=experts_filter")
    swap(module, config.recipe, backend=config.backend)
    return module
