"""Read what a peft adapter changes in its base, and write its LoRA factors for each expert apart."""

import json
import re
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import peft
import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from moe_gg.integrations.checkpoints.adapters import CONFIG, WEIGHTS, Adapter
from moe_gg.integrations.checkpoints.layouts import compact
from moe_gg.integrations.export.base import Base
from moe_gg.integrations.packed import storage

_PREFIX = "base_model.model."
_WITH_PEFT = (
    'Load it with moe_gg.from_pretrained, decode it with swap(model, experts="bf16"), and merge with peft'
)
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # ways to initialise the factors
# Servers fuse these weights, and need factors for all of a group or for none.
_FUSED = (("q_proj.weight", "k_proj.weight", "v_proj.weight"), ("gate_proj.weight", "up_proj.weight"))


class _Entry(NamedTuple):
    name: str
    shapes: list[torch.Size]
    rank: int
    scale: float
    turned: bool  # whether peft adds the transpose of b @ a


class Factors:
    """Holds an adapter's `entries` and the weights that it has `replaced` whole, both by the model's keys."""

    def __init__(self, adapter: Adapter, base: Base) -> None:
        self.base, self.file = base, safe_open(adapter.weights, framework="pt", backend="pread")
        config = peft.PeftConfig.from_pretrained(str(adapter.weights.parent))
        is_lora = config.peft_type == "LORA"
        if not is_lora or config.init_lora_weights not in _LEAVE_THE_BASE or config.layer_replication:
            raise ValueError(f"only LoRA that leaves its base unchanged can be exported. {_WITH_PEFT}")
        self.task, config.init_lora_weights = config.task_type, True
        with torch.device("meta"):
            layers = dict(peft.PeftModel(base.empty_model(), config).named_modules())
        self.entries: dict[str, _Entry] = {}
        for name, layer in layers.items():
            if isinstance(layer, LoraLayer) and "default" in layer.lora_A:
                if layer.lora_variant:
                    raise ValueError(f"variants of LoRA, such as DoRA, cannot be exported. {_WITH_PEFT}")
                target = f"{_key(name)}.{getattr(layer, 'parameter_name', 'weight')}"
                shapes = [each["default"].weight.shape for each in (layer.lora_A, layer.lora_B)]
                turned = base.reader.like[target].ndim == 3 and not layer._did_swap_in_out_features
                rank, scale = layer.r["default"], layer.scaling["default"]
                self.entries[target] = _Entry(name, shapes, rank, scale, turned)
        self.replaced = self._check(adapter)

    def _check(self, adapter: Adapter) -> dict[str, Tensor]:
        """Check the file's keys and shapes, and return the whole weights that differ from the base's."""
        reader, replaced = self.base.reader, {}
        found = {key: self.file.get_slice(key).get_shape() for key in self.file.keys()}
        for entry in self.entries.values():
            for factor, shape in zip("AB", entry.shapes, strict=True):
                if found.pop(key := f"{entry.name}.lora_{factor}.weight", None) != [*shape]:
                    raise ValueError(
                        f"{adapter.weights} lacks {key} of shape {[*shape]}, which its config calls for. "
                        "If it has each expert's factors apart, load and save it with peft first"
                    )
        for key, shape in found.items():
            if (target := _key(key)) not in reader.like or shape != [*reader.like[target].shape]:
                raise ValueError(f"the base has no weight like the adapter's {key}, {shape}. {_WITH_PEFT}")
            weight = self.file.get_tensor(key)
            source = target if target in reader.found else self.base.model.all_tied_weights_keys.get(target)
            before = self.base.read(source)[source] if source in reader.found else None
            if not (isinstance(before, Tensor) and torch.equal(before.cpu(), weight.to(before.dtype))):
                replaced[target] = weight
        return replaced

    def of(self, target: str) -> tuple[Tensor, Tensor]:
        """Return a [E, r, in] and b [E, out, r], unscaled. For a matrix E is 1."""
        entry = self.entries[target]
        a, b = (self.file.get_tensor(f"{entry.name}.lora_{factor}.weight") for factor in "AB")
        a, b = a.unflatten(0, (-1, entry.rank)), b.unflatten(1, (entry.rank, -1)).permute(2, 0, 1)
        module = self.base.reader.experts.get(target)
        return (b.mT, a.mT) if entry.turned != (module is not None and module.is_transposed) else (a, b)

    def scaled(self, target: str) -> tuple[Tensor, Tensor]:
        """Return a and b in fp32 on the base's device, so that b @ a is the update."""
        a, b = (t.to(self.base.device, torch.float32) for t in self.of(target))
        return a, b * self.entries[target].scale

    def write(self, folder: Path, base: str) -> int:
        """Write the adapter with one rank and one alpha, as SGLang needs, and return that rank."""
        if self.replaced:
            raise ValueError(
                f"the adapter replaces {min(self.replaced)} whole, which servers refuse. Export it merged"
            )
        rank = max(entry.rank for entry in self.entries.values())
        alpha = max(1, round(rank * mode(entry.scale for entry in self.entries.values())))
        tensors = {}
        for target in self._with_partners():
            if entry := self.entries.get(target):
                a, b = self.of(target)
                a, b = F.pad(a, (0, 0, 0, rank - entry.rank)), F.pad(b, (0, rank - entry.rank))
                b = b * (entry.scale * rank / alpha)
            else:
                like, module = self.base.reader.like[target], self.base.reader.experts.get(target)
                E, N, K = (like[None] if module is None else storage.oriented(module, like)).shape
                a, b = torch.zeros(E, rank, K), torch.zeros(E, N, rank)
            for name, b_ENr in self._matrices(target, b).items():
                for expert, pair in enumerate(zip(a, b_ENr, strict=True)):
                    stem = _PREFIX + name.format(expert).removesuffix(".weight")
                    for factor, t in zip("AB", pair, strict=True):
                        tensors[f"{stem}.lora_{factor}.weight"] = compact(t)
        config = {"peft_type": "LORA", "task_type": self.task, "base_model_name_or_path": base}
        config |= {"r": rank, "lora_alpha": alpha, "bias": "none", "inference_mode": True}
        config["target_modules"] = sorted({key.split(".")[-3] for key in tensors})
        folder.mkdir(parents=True)
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
        self.base.copy_tokenizer(folder)
        return rank

    def _with_partners(self) -> list[str]:
        """List the adapter's targets, and the weights that a server fuses with any of them."""
        reader, targets = self.base.reader, [*self.entries]
        for target in self.entries:
            groups = [storage.projections(reader.experts[target])] if target in reader.experts else _FUSED
            for group in groups:
                stem = re.sub(rf"(?<=\.)({'|'.join(group)})$", "", target)
                targets += [stem + each for each in group if stem + each in reader.like]
        return [*dict.fromkeys(targets)]

    def _matrices(self, target: str, b: Tensor) -> dict[str, Tensor]:
        """Cut b into the rows of each stored matrix, by that matrix's key."""
        names, module = self.base.names, self.base.reader.experts.get(target)
        if module is None:
            source = self.base.reader.found.get(target)
            if len(b) > 1 or not target.endswith(".weight") or (source and source.converter):
                raise ValueError(f"servers have no matrix like {target} to put LoRA on. Export it merged")
            return {source.every[0].name if source else target: b}
        path, _, name = target.rpartition(".")
        keys = names.matrices(path, name)
        if module.is_concatenated:
            return dict(zip(keys, b.chunk(len(keys), 1), strict=True))
        # Gate and up alternate in GPT-OSS. These are vLLM's names for its matrices.
        halves = {"w1": b[:, ::2], "w3": b[:, 1::2]} if len(keys) == 2 else {"w2": b}
        return {f"{keys[0].rsplit('.', 2)[0]}.{half}.weight": rows for half, rows in halves.items()}


def _key(name: str) -> str:
    return storage.plain(name.removeprefix(_PREFIX))
