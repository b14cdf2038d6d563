"""`save_pretrained` for a model with packed experts."""

from collections.abc import Callable
from typing import Any

from moe_gg.integrations.checkpoints.layouts import own_config
from moe_gg.integrations.packed import storage


def save_pretrained(stock: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """The keys are the `state_dict`'s: the family's way of splitting experts knows nothing of scales.

    The config names the formats only while it is written, since other models may share it.
    """
    formats = {
        f"{path}.{name}": format
        for path, module in model.named_modules()
        if storage.is_packed(module)
        for name, format in module.moe_gg_formats.items()
    }
    if not formats:
        return stock(model, *args, **kwargs)
    model.config.quantization_config = own_config(formats)
    try:
        stock(model, *args, **kwargs | {"save_original_format": False})
    finally:
        del model.config.quantization_config
