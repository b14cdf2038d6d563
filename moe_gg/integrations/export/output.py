"""Write an adapter's base as one checkpoint, a weight at a time, and merge the adapter in if asked to."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from moe_gg.formats import Format, Quantized
from moe_gg.integrations.checkpoints import writer
from moe_gg.integrations.checkpoints.damage import find_file, read_json
from moe_gg.integrations.checkpoints.layouts import Layout
from moe_gg.integrations.checkpoints.settings import settings_for
from moe_gg.integrations.export.base import BESIDE, Base
from moe_gg.integrations.export.factors import Factors
from moe_gg.integrations.packed import packing, storage
from moe_gg.layers.checks import Weight

_SHARD_BYTES = 2**30


@dataclass
class Output:
    """Writes the base. With `factors` it merges the adapter, and then packs the experts in any `format`."""

    base: Base
    factors: Factors | None = None
    format: Format | None = None
    decoded: bool = False  # whether packed experts had to be written as floats
    along: float = 0.0  # the inner product of the experts' update with their change after rounding
    square: float = 0.0  # the inner product of that update with itself
    layouts: dict[str, Layout] = field(default_factory=dict)
    floats: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        files, total = dict[str, str](), 0
        for number, shard in enumerate(self._shards(), 1):
            save_file(shard, folder / (name := f"model-{number:05}.safetensors"), {"format": "pt"})
            files |= dict.fromkeys(shard, name)
            total += sum(t.nbytes for t in shard.values())
            shard.clear()
        config = read_json(find_file(self.base.name, "config.json", self.base.hub) or Path("config.json"))
        for entries in config, config.get("text_config") or {}:
            entries.pop("quantization_config", None)
            entries.pop("expert_dtype", None)
        if self.layouts:
            apart = self.base.names.stored_apart
            config["quantization_config"] = settings_for(self.layouts, self.floats, apart)
        index = {"metadata": {"total_size": total}, "weight_map": files}
        for name, content in ("config.json", config), ("model.safetensors.index.json", index):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")
        self.base.copy_tokenizer(folder, BESIDE)

    def _shards(self) -> Iterator[dict[str, Tensor]]:
        shard, size = dict[str, Tensor](), 0
        for tensors in self._tensors():
            shard |= tensors
            if (size := size + sum(t.nbytes for t in tensors.values())) > _SHARD_BYTES:
                yield shard
                shard, size = {}, 0
        yield from filter(None, [shard])

    def _tensors(self) -> Iterator[dict[str, Tensor]]:
        base, reader = self.base, self.base.reader
        changed = {*self.factors.entries, *self.factors.replaced} if self.factors else set()
        tied = base.model.all_tied_weights_keys
        if shared := changed & {*tied, *tied.values()}:
            raise ValueError(f"cannot merge into {min(shared)}, which is tied to another weight")
        waiting: dict[str, dict[str, Quantized]] = defaultdict(dict)  # packed weights, by module
        for target, source in tqdm(reader.found.items(), "Exporting", unit="weight"):
            merging = self.factors and (target in changed or target in reader.experts or source.converter)
            if not (merging or source.is_quantised or target in reader.formats):
                yield self._plain({each.name: base.checkpoint.tensor(each.name) for each in source.every})
                continue
            weights = {name: self._merged(name, w) for name, w in base.read(target).items()}
            yield self._plain(base.names.floats({k: w for k, w in weights.items() if isinstance(w, Tensor)}))
            for name, w in weights.items():
                path, _, projection = name.rpartition(".")
                if isinstance(w, Quantized):
                    waiting[path][projection] = w
                    if len(waiting[path]) == 2:
                        yield self._packed(path, waiting.pop(path))
        yield from map(self._plain, base.others())

    def _plain(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give unpacked tensors memory of their own on the CPU, and note their keys for the config."""
        self.floats += [key for key, t in tensors.items() if t.ndim > 1]
        return {k: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for k, t in tensors.items()}

    def _packed(self, path: str, weights: writer.Weights) -> dict[str, Tensor]:
        module = self.base.reader.experts[f"{path}.down_proj"]
        layout = writer.layout_for(module, weights)
        if layout and (layout.stacked or not any(writer.is_fused(module, *each) for each in weights.items())):
            self.layouts[path] = layout
            return writer.published(self.base.names, path, module, weights, dict.fromkeys(weights, layout))
        if self.format:
            raise ValueError(
                f"no server reads these experts in {storage.name_of(self.format)}. Leave experts out"
            )
        self.decoded = True
        return self._plain(writer.decoded(self.base.names, path, module, weights, self.base.dtype))

    def _merged(self, name: str, w: Weight) -> Weight:
        """Add a weight's update in fp32, and round the sum once. A packed result is [E, out, in]."""
        if self.factors is None:
            return w
        module, device, dtype = self.base.reader.experts.get(name), self.base.device, self.base.dtype
        w = self.factors.replaced[name].to(device) if name in self.factors.replaced else w
        if module is None:
            assert isinstance(w, Tensor)
            if name not in self.factors.entries:
                return w
            a, b = self.factors.scaled(name)
            return (w + (b @ a).view(w.shape)).to(w.dtype)
        before = storage.oriented(module, w) if isinstance(w, Tensor) else w
        if self.format and before.shape[-1] % self.format.packing:
            raise ValueError(f"{name} has an odd number of inputs, and four-bit codes come in pairs")
        if name not in self.factors.entries:
            if self.format:
                return storage.view(self.format, *packing.packed(before, self.format))
            return w if isinstance(w, Tensor) else packing.decoded(module, w, dtype)
        a, b = self.factors.scaled(name)
        batches = packing.batches(before.shape, device)
        sums = (packing.values(before, each) + b[each] @ a[each] for each in batches)
        if self.format:
            parts = packing.packed_in_batches(sums, before.shape, device, self.format)
            after: Weight = storage.view(self.format, *parts)
        else:
            after = floats = torch.empty(before.shape, dtype=dtype, device=device)
            for each, values in zip(batches, sums, strict=True):
                floats[each] = values
        for each in batches:
            update = b[each] @ a[each]
            change = packing.values(after, each).float() - packing.values(before, each)
            self.along += float((change * update).sum())
            self.square += float(update.square().sum())
        return storage.oriented(module, after) if isinstance(after, Tensor) else after
