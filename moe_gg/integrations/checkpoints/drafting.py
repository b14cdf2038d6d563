"""Decode the quantised layers for multi-token prediction, which transformers loads apart from the model.

Its loader for them knows no quantisation: it would take fp8 codes for weights, and fail on four-bit ones.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from moe_gg.integrations.checkpoints.checkpoint import Checkpoint
from moe_gg.integrations.checkpoints.damage import weight_files
from moe_gg.integrations.checkpoints.loading import read_config, take_settings
from moe_gg.integrations.checkpoints.settings import layouts_of

_Result = TypeVar("_Result")


def load_decoded(
    stock: Callable[..., _Result], *, model: PreTrainedModel, state_dict: dict[str, Any], **options: object
) -> _Result:
    """Wraps the function that fills an `MtpModel` from the slices of a checkpoint's tensors."""
    path, dtype = model.config.name_or_path, model.config.dtype
    if any(each.get_dtype() in ("F8_E4M3", "U8", "I8", "I32") for each in state_dict.values()):
        settings = take_settings(path, read_config(path, {})[0], {})
        checkpoint = Checkpoint(weight_files(path, {}), layouts_of(settings))
        state_dict = dict(checkpoint.decoded([*state_dict], dtype, torch.device("cpu")))
    return stock(model=model, state_dict=state_dict, **options)
