"""Have transformers decode a checkpoint that moe_gg has no layout for, and refuse what it decodes in part."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from moe_gg.integrations.checkpoints.checkpoint import Checkpoint
from moe_gg.integrations.checkpoints.settings import Settings, UnknownLayout
from moe_gg.integrations.checkpoints.sources import usual_conversions

_PART = re.compile(r"(weight|_proj)_(?!bias)\w+$|\.(qweight|qzeros|scales?|g_idx)$")


def check_known(settings: Settings, experts: str | None, unknown: UnknownLayout) -> None:
    """transformers would load another method's codes as if they were weights, and leave out rotations."""
    if settings.get("quant_method") not in [*AUTO_QUANTIZER_MAPPING] or settings.get("transform_config"):
        raise unknown
    if experts is None:
        raise ValueError(f"{unknown}, or pass experts= to have transformers try to decode this one") from None


@contextlib.contextmanager
def decoding(unknown: UnknownLayout) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each method's library has errors of its own.
        cause = " ".join(str(error).split())
        raise ValueError(f"{unknown}. transformers cannot decode it either: {cause}") from error


def check_scales(checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuse what transformers would decode wrongly, without an error.

    It takes fp8 codes without scales for weights, guesses blocks from the scales' shape, and decodes
    compressed-tensors' experts by their codes and scales alone.
    """
    scaled = {re.sub(r"(\.weight)?[._]scale(_inv)?$", "", key) for key in checkpoint.files if "scale" in key}
    block = settings.get("weight_block_size") or [1, 1]
    for key in checkpoint.files:
        if re.search(r"experts\..*weight_(global_scale|zero_point|g_idx)$", key):
            raise ValueError(f"it would leave out {key}")
        dtype, shape = checkpoint.header(key)
        if dtype.startswith("F8") and "scale" not in key:
            if key.removesuffix(".weight") not in scaled or shape[-2] % block[0] or shape[-1] % block[1]:
                raise ValueError(f"{key} has no scales, or ends in a partial block")


def finish(model: PreTrainedModel, info: Mapping[str, Any]) -> None:
    """Leave an ordinary model of floats."""
    if getattr(model, "is_quantized", False):
        with contextlib.suppress(NotImplementedError):  # if so, `dequantize=True` has done the work
            model.dequantize()
    for module in (each for each in model.modules() if vars(each).pop("quantization_scheme", None)):
        vars(module).pop("_old_forward" if "_old_forward" in vars(module) else "forward", None)
        for name in [name for name, _ in module.named_parameters() if name not in ("weight", "bias")]:
            delattr(module, name)  # compressed-tensors keeps the scales, and goes on rounding
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
    model._weight_conversions = usual_conversions(model)
    left = [*filter(_PART.search, [*info["unexpected_keys"], *info["missing_keys"]])]
    left += [key for key, t in model.named_parameters() if t.element_size() == 1 or t.dtype == torch.int32]
    if left:
        raise ValueError(f"it does not account for {min(left)}")
