"""A stand-in for a server: each expert is three linear layers, which compressed-tensors fills."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM


class Experts(nn.ModuleList):
    def __init__(self, E, D, F):
        sizes = {"gate_proj": (D, F), "up_proj": (D, F), "down_proj": (F, D)}
        super().__init__(
            nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
            for _ in range(E)
        )

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for e, expert in enumerate(self):
            rows, slots = torch.where(ids == e)
            h = nn.functional.silu(expert.gate_proj(x[rows])) * expert.up_proj(x[rows])
            out.index_add_(0, rows, expert.down_proj(h) * weights[rows, slots, None])
        return out


def tensors_in(folder):
    return {key: t for file in folder.glob("model*.safetensors") for key, t in load_file(file).items()}


def served(folder):
    """The model that compressed-tensors makes of a checkpoint, by its config and its keys alone."""
    ct = pytest.importorskip("compressed_tensors")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for module in [each for each in model.modules() if hasattr(each, "experts")]:
        module.experts = Experts(*module.experts.down_proj.shape)
    compressor = ct.ModelCompressor(quantization_config=ct.QuantizationConfig.model_validate(settings))
    ct.quantization.apply_quantization_config(model, compressor.quantization_config)
    compressor.compress_model(model)
    tensors = {key.replace("router.layer", "router"): t for key, t in tensors_in(folder).items()}
    loaded = model.load_state_dict(tensors, strict=False)
    assert not loaded.unexpected_keys and {*loaded.missing_keys} <= {*model.all_tied_weights_keys}
    compressor.decompress_model(model)
    plain = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for module in [each for each in plain.modules() if hasattr(each, "experts")]:
        module.experts = Experts(*module.experts.down_proj.shape)
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    return plain
