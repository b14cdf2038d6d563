"""Record beside a peft adapter how its base was packed, and load the two together again."""

import functools
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moe_gg.integrations.checkpoints.damage import find_file, read_json
from moe_gg.integrations.checkpoints.layouts import origin_of
from moe_gg.integrations.packed import storage
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.swap.interface import on_interface
from moe_gg.layers.modules import wrap

if TYPE_CHECKING:
    from peft import PeftModel

CONFIG, WEIGHTS, RECORD = "adapter_config.json", "adapter_model.safetensors", "moe_gg.json"
GENERATION = "generation_config.json"  # An adapter that has one has learned to stop at its tokens.


@dataclass(frozen=True)
class Record:
    """The arguments of `from_pretrained` that pack the base as it was in training. Rounding follows dtype."""

    experts: str | None = None
    skip: list[str] = field(default_factory=list)
    dtype: str | None = None


def watch_peft(_: object = None, name: str = "base_model", child: object = None) -> None:
    """Have peft's `save_pretrained` write the record, from when a `PeftModel` gets its base."""
    if name == "base_model" and "peft" in sys.modules:
        _wrap_peft()


@functools.cache
def _wrap_peft() -> None:
    from peft import PeftModel

    wrap(PeftModel, save_pretrained=_save_with_record)


def _save_with_record(
    stock: Callable[..., None],
    model: "PeftModel",
    save_directory: str | PathLike[str],
    *args: object,
    **kwargs: Any,
) -> None:
    stock(model, save_directory, *args, **kwargs)
    chosen = kwargs.get("selected_adapters") or model.peft_config
    for name in chosen if kwargs.get("is_main_process", True) else ():
        write_record(model.get_base_model(), Path(save_directory, "" if name == "default" else name))


def write_record(model: nn.Module, folder: Path) -> None:
    """Write the record if moe_gg rounded any experts. Those kept as stored need none."""
    made = [module for module in storage.packed_modules(model).values() if not origin_of(module)]
    if not made or not (folder / CONFIG).exists():
        (folder / RECORD).unlink(missing_ok=True)
        return
    formats = {storage.name_of(storage.formats_of(module)["down_proj"]) for module in made}
    modules = {path: each for path, each in model.named_modules() if ".modules_to_save." not in path}
    floats = [path for path, each in modules.items() if on_interface(each) and not storage.is_packed(each)]
    dtype = str(made[0].moe_gg_float.dtype).removeprefix("torch.")
    record = Record(" and ".join(sorted(formats)), [*map(storage.plain, floats)], dtype)
    (folder / RECORD).write_text(json.dumps(asdict(record), indent=2) + "\n", "utf-8")


@dataclass(frozen=True)
class Adapter:
    """A peft adapter's files, and what they say of its base."""

    config: dict[str, Any]
    weights: Path
    record: Record
    generation: Path | None

    @staticmethod
    def find(path: str | PathLike[str], hub: Mapping[str, object]) -> "Adapter | None":
        if (config := find_file(path, CONFIG, hub)) is None:
            return None
        if (weights := find_file(path, WEIGHTS, hub)) is None:
            raise ValueError(f"{path} has {CONFIG}, but no {WEIGHTS}")
        file = find_file(path, RECORD, hub)
        try:
            record = Record(**read_json(file)) if file else Record()
            Request.load(record.experts)
            torch.empty(0, dtype=getattr(torch, record.dtype or "float32"))
        except (TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot pack the adapter's base as {file} says: {error}") from error
        return Adapter(read_json(config), weights, record, find_file(path, GENERATION, hub))

    @property
    def base(self) -> str:
        if not isinstance(base := self.config.get("base_model_name_or_path"), str) or not base:
            raise ValueError(f"{self.weights.parent / CONFIG} names no base. Set its base_model_name_or_path")
        return base

    def is_for_text_alone(self) -> bool:
        """Say whether the adapter was made without a multimodal base's other towers, as its keys show."""
        from safetensors import safe_open

        keys = safe_open(self.weights, framework="pt").keys()
        return any(key.startswith("base_model.model.model.layers.") for key in keys)
