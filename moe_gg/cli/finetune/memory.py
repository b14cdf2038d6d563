"""Estimate a run's memory from the model's config, and choose the experts' format, before any download."""

import contextlib
import math
import os
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from moe_gg.cli.finetune.config import Config
from moe_gg.cli.finetune.model import Outline
from moe_gg.formats import FORMATS, Format
from moe_gg.integrations.checkpoints.settings import UnknownLayout, layouts_of
from moe_gg.integrations.packed import storage

_GIB = 2**30
_PACKED = ("fp8_128x128", "nvfp4", "mxfp4")  # from the most accurate to the smallest
# These two are fitted to an H100's peaks for Qwen3-30B-A3B and GPT-OSS-120B, with every layer checkpointed.
_WORKING_COPIES = 50  # of the hidden states, while one layer is recomputed
_OVERHEAD = _GIB  # the loss's chunk and the CUDA context
_COMFORTABLE = 0.9  # of the memory. A format that needs more is chosen only if no other fits better


class Choice(NamedTuple):
    """`experts` is the argument for `from_pretrained`, and `summary` tells the user."""

    experts: str | None
    summary: str


def capacity(device: torch.device) -> float:
    """Returns the bytes that this process may use. The total keeps the choice the same when a run resumes."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[1] * torch.cuda.get_per_process_memory_fraction()
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _stored_format(outline: Outline) -> Format | None:
    """Returns the format of the checkpoint's experts. Where layers differ, experts have the smallest."""
    settings = outline.quantization or {}
    formats: list[Format] = []
    with contextlib.suppress(UnknownLayout):  # transformers decodes such a checkpoint to floats.
        for layout in layouts_of(settings):
            formats += [layout.format] if layout.format else layout.formats.values()
    if settings.get("quant_method") == "fp8" and "fp4" not in str(settings).lower():
        del formats[1:]  # The others are DeepSeek-V4's, which uses the same method's name.
    return max(formats, key=lambda format: format.packing, default=None)


def needed(outline: Outline, config: Config, format: Format | None, device: torch.device) -> float:
    """Estimates the least bytes with which a run trains, that is with every layer checkpointed."""
    float_bytes = 2 if device.type == "cuda" else 4
    trained_bytes = 10 if config.optimizer == "adamw_8bit" else 16  # fp32, its gradient and two moments
    trained_bytes += 4 * (int(os.environ.get("WORLD_SIZE", 1)) > 1)  # DDP's buckets
    state_bytes = float_bytes * config.length * (config.batch or 1) * outline.width
    besides = state_bytes * (outline.layers + _WORKING_COPIES) + _OVERHEAD
    if not config.rank:
        return trained_bytes * outline.weights + besides
    weights = float_bytes * outline.weights
    if format:
        weights += sum(math.prod(part) for shape in outline.stacks for part in storage.shapes(format, shape))
        weights -= float_bytes * sum(shape.numel() for shape in outline.stacks)
    return weights + trained_bytes * config.rank * outline.adapter_per_rank + besides


def _formats(outline: Outline, config: Config, device: torch.device) -> dict[str | None, Format | None]:
    """Lists what `experts` may be, from the largest format to the smallest. None keeps them as stored."""
    stored = _stored_format(outline)
    if config.experts or not config.rank:
        return {config.experts or "bf16": FORMATS.get(config.experts or "")}
    as_stored = needed(outline, config, stored, device)
    smaller = [name for name in _PACKED if needed(outline, config, FORMATS[name], device) < as_stored]
    return {None: stored} | {name: FORMATS[name] for name in smaller}


def _remedy(outline: Outline, config: Config, device: torch.device) -> str:
    """Lowers one option after another until the run fits, and returns a sentence that lists the flags."""
    changes: list[dict[str, int | str | None]] = [{"experts": None}]
    changes += [{"rank": 16}] * (not 0 < config.rank <= 16)
    changes += [{"batch": 1}]
    changes += [{"optimizer": "adamw_8bit"}] * (device.type == "cuda")
    changes += [{"rank": rank} for rank in (8, 4) if not 0 < config.rank <= rank]
    changes += [{"length": length} for length in (2048, 1024, 512) if length < config.length]
    made: dict[str, int | str | None] = {}
    for change in changes:
        made |= {name: value for name, value in change.items() if value != getattr(config, name)}
        smaller = replace(config, **made)  # type: ignore[arg-type]
        for experts, format in _formats(outline, smaller, device).items():
            if (least := needed(outline, smaller, format, device)) <= capacity(device):
                if config.experts or experts:
                    made["experts"] = experts or (storage.name_of(format) if format else "bf16")
                flags = " ".join(f"--{name} {value}" for name, value in made.items())
                return f"With {flags} it would need about {least / _GIB:.1f} GiB"
    return (
        f"Even at the smallest settings it needs {least / _GIB:.1f} GiB: use a larger GPU or a smaller model"
    )


def choose_experts(outline: Outline, config: Config, device: torch.device) -> Choice:
    """Returns the most accurate format that fits, or refuses the run and says what would fit."""
    if config.experts in _PACKED and not outline.stacks:
        raise ValueError(f"the experts of {config.model}'s family cannot be packed; leave out --experts")
    formats, room = _formats(outline, config, device), capacity(device)
    needs = {name: needed(outline, config, format, device) for name, format in formats.items()}
    # MXFP4 saves little over NVFP4 and rounds more, so it is the last resort.
    fitting = [name for name in needs if needs[name] <= _COMFORTABLE * room and name != "mxfp4"]
    fitting = fitting or [name for name in needs if needs[name] <= room]
    has = f"{'the GPU' if device.type == 'cuda' else 'this machine'} has {room / _GIB:.1f}"
    if not fitting:
        raise ValueError(
            f"{config.model} needs about {min(needs.values()) / _GIB:.1f} GiB, and {has}. "
            + _remedy(outline, config, device)
        )
    format, stored = formats[experts := fitting[0]], _stored_format(outline)
    if format == stored:
        summary = f"the experts stay as stored, in {storage.name_of(format) if format else 'floats'}"
    elif format is None:
        summary = "the experts are decoded to floats"
    else:
        summary = f"the experts are rounded to {experts}, which changes the model slightly"
        summary += f" (as stored, the run would need {needs[None] / _GIB:.1f} GiB)" if None in needs else ""
    return Choice(experts, f"{summary}; the run needs about {needs[experts] / _GIB:.1f} GiB, and {has}")
