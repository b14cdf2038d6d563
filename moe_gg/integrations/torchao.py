"""`swap` as a torchao config: `quantize_(model, MoETrainingConfig("fp8"), filter_fn=experts_filter)`."""

import weakref
from dataclasses import dataclass

from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler

from moe_gg.integrations.swap.families import find_site
from moe_gg.integrations.swap.install import connect
from moe_gg.integrations.swap.swap import swap
from moe_gg.recipe import Recipe

__all__ = ["MoETrainingConfig", "experts_filter"]

# `quantize_` shows the whole model only to the filter, and the blocks around the experts need guarding.
_models: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


@dataclass
class MoETrainingConfig(AOBaseConfig):
    """Swap each module that the filter passes. Weights stay plain Parameters, and `unswap` undoes it."""

    recipe: str | Recipe = "bf16"
    backend: str = "auto"

    def __post_init__(self) -> None:
        Recipe.load(self.recipe)


def experts_filter(module: nn.Module, fqn: str) -> bool:
    """True for the modules that `swap` would change. Raises for a model that has none, as `swap` does."""
    if not fqn:
        found = [*filter(find_site, module.modules())]
        if not found:
            raise ValueError(
                f"nothing to swap in {type(module).__name__}: moe_gg recognises no stacked experts in it"
            )
        _models.update(dict.fromkeys(found, weakref.ref(module)))
    return find_site(module) is not None


@register_quantize_module_handler(MoETrainingConfig)
def _swap(module: nn.Module, config: MoETrainingConfig) -> nn.Module:
    if isinstance(module, nn.Linear):
        raise ValueError("MoETrainingConfig applies to experts, not nn.Linear: pass filter_fn=experts_filter")
    swap(module, config.recipe, backend=config.backend)
    if module in _models and (model := _models.pop(module)()) is not None:
        connect(model)
    return module
