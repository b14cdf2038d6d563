"""Read an adapter's base a weight at a time, as it was in training."""

import copy
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from moe_gg.integrations.checkpoints import writer
from moe_gg.integrations.checkpoints.adapters import GENERATION, Adapter
from moe_gg.integrations.checkpoints.checkpoint import Checkpoint
from moe_gg.integrations.checkpoints.damage import naming_damaged_files, weight_files
from moe_gg.integrations.checkpoints.layouts import DAMAGED, check_shape
from moe_gg.integrations.checkpoints.loading import class_for, read_config, take_settings
from moe_gg.integrations.checkpoints.reader import Reader
from moe_gg.integrations.checkpoints.settings import layouts_of
from moe_gg.integrations.checkpoints.sources import Keys, conversions_to_save
from moe_gg.integrations.packed import storage
from moe_gg.integrations.packed.packing import Request
from moe_gg.layers.checks import Weight

# The files that a server needs to tokenize, to build a prompt and to stop.
_TOKENIZER = ["tokenizer*", "chat_template*", "special_tokens_map.json", "added_tokens.json", "vocab.*"]
_TOKENIZER += ["merges.txt", "*.model", "*.tiktoken", "*processor_config.json", "*_templates/*", GENERATION]
BESIDE = [*_TOKENIZER, "*.py", "LICENSE*"]


class Base:
    """A checkpoint's files and an empty model that they fit. The constructor reads only headers."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.hub, record = adapter, {"revision": adapter.config.get("revision")}, adapter.record
        self.name = str(Path(adapter.base).absolute()) if Path(adapter.base).is_dir() else adapter.base
        self.config = read_config(self.name, {**self.hub})[0]
        settings = take_settings(self.name, self.config, self.hub)
        self.dtype = getattr(torch, record.dtype) if record.dtype else self.config.dtype or torch.bfloat16
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with naming_damaged_files(self.name, **self.hub):
            self.checkpoint = Checkpoint(weight_files(self.name, self.hub), layouts_of(settings))
        self.is_ours = self.checkpoint.is_own or bool(record.experts)  # whether moe_gg packed it
        self.model = self.empty_model()
        conversions = get_model_conversion_mapping(self.model)
        request = Request.load(record.experts if self.is_ours else "bf16")
        self.reader = Reader(self.model, self.checkpoint, Keys(self.model, conversions), request, record.skip)
        self.model._weight_conversions = conversions_to_save(self.model, conversions, self.checkpoint)
        self.names = writer.Names(self.model)
        self._check_complete()

    def empty_model(self) -> PreTrainedModel:
        with torch.device("meta"):
            auto_class = class_for(self.config, self.adapter)
            return auto_class.from_config(copy.deepcopy(self.config), dtype=self.dtype)

    def copy_tokenizer(self, folder: Path, patterns: list[str] = _TOKENIZER) -> None:
        """Copy the base's files, and over them the tokenizer that was saved with the adapter, if any."""
        base = self.name
        if not Path(base).is_dir():
            base = snapshot_download(base, allow_patterns=patterns, revision=self.hub["revision"])
        for source, wanted in (Path(base), patterns), (self.adapter.weights.parent, _TOKENIZER):
            for file in (file for each in wanted for file in source.glob(each) if file.is_file()):
                (copied := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copied)

    def _check_complete(self) -> None:
        reader, tied = self.reader, self.model.all_tied_weights_keys
        present = {*reader.found, *tied, *(b for a, b in tied.items() if a in reader.found)}
        for target, source in reader.found.items():
            if source.converter is None and not source.is_quantised:
                check_shape(target, source.every[0].shape, reader.like[target].shape)
            first, *others = source.converter.target_patterns if source.converter else [target]
            present |= {target.replace(first, other) for other in others}
        for name, _ in self.model.named_parameters():
            if name not in present and reader.like[name].is_floating_point():
                raise ValueError(f"{self.name} has nothing for {name}. {DAMAGED}")

    def read(self, target: str) -> dict[str, Weight]:
        """Return the weights that the source of `target` makes, by key. Packed ones are [E, out, in]."""
        tensors, formats = self.reader.read(target, self.device), self.reader.formats
        weights: dict[str, Weight] = {name: t for name, t in tensors.items() if name in self.reader.like}
        for name in weights.keys() & formats.keys():
            parts = [tensors[name + end] for end in storage.SUFFIXES if name + end in tensors]
            weights[name] = storage.view(formats[name], *parts)
        return weights

    def others(self) -> Iterator[dict[str, Tensor]]:
        """Yield, decoded, what the model does not load but a server may, such as the layers for drafting."""
        checkpoint = self.checkpoint
        done = {key for source in self.reader.found.values() for key in source.keys}
        left = [key for key in checkpoint.files if key not in done]
        return ({name: t} for name, t in checkpoint.decoded(left, self.dtype, self.device))
