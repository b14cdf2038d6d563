"""`save_pretrained` for a model with packed experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from moe_gg.integrations.checkpoints.layouts import own_config
from moe_gg.integrations.packed import storage
from moe_gg.integrations.swap.peft import DECODE


def save_pretrained(stock: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """The keys are the `state_dict`'s: the family's way of splitting experts knows nothing of scales.

    The config names the formats only while it is written, since other models may share it.
    """
    packed = storage.packed_modules(model).items()
    formats = {f"{path}.{name}": f for path, each in packed for name, f in storage.formats_of(each).items()}
    if not formats:
        return stock(model, *args, **kwargs)
    model.config.quantization_config = own_config(formats)
    try:
        stock(model, *args, **kwargs | {"save_original_format": False})
    finally:
        del model.config.quantization_config


def revert_weight_conversion(
    stock: Callable[..., dict[str, Tensor]], model: nn.Module, *args: object
) -> object:
    """TRL calls this on each tensor that it sends to vLLM, and would send packed bytes as weights."""
    if storage.packed_modules(model):
        raise ValueError(
            "packed experts cannot be handed over a tensor at a time, as for vLLM: their bytes would be "
            f"taken for weights, and an adapter's update would be lost. Go without vLLM, or {DECODE}"
        )
    return stock(model, *args)
