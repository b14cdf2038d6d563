"""`save_pretrained` writes a published layout, changes nothing in the model, and harms no earlier save."""

import json
import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

import tiny_models
from loaded import IDS, assert_same_bits, packed_modules, stock
from safetensors.torch import load_file
from served import served, tensors_in
from support import relative_error
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

import moe_gg


def build(experts, family="qwen3_moe", seed=0, skip=(), **sizes):
    model = tiny_models.build(family, seed, **sizes).eval()
    moe_gg.swap(model, experts=experts, skip=skip)
    return model


@pytest.mark.parametrize(
    ("experts", "skip"), [("nvfp4", ()), ("nvfp4", 0), ("mxfp4", ()), ("fp8_128x128", ())]
)
def test_compressed_tensors_decodes_what_is_saved(experts, skip, tmp_path):
    model = build(experts, skip=skip, hidden_size=256, moe_intermediate_size=128)
    model.save_pretrained(tmp_path)
    assert relative_error(served(tmp_path)(IDS).logits, model(IDS).logits) < 1e-5


def test_every_layer_is_a_target_or_ignored_and_gate_and_up_share_a_global_scale(tmp_path):
    build("nvfp4", "mixtral", skip=0).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (target,), (ignore,) = settings["config_groups"]["group_0"]["targets"], settings["ignore"]
    for key in (tensors := tensors_in(tmp_path)):
        module, packed = key.rpartition(".")[0], ".1.block_sparse_moe.experts." in key
        assert [bool(re.match(each[3:], module)) for each in (target, ignore)] == [packed, not packed]
    gate, up = (f"model.layers.1.block_sparse_moe.experts.3.{w}.weight_global_scale" for w in ("w1", "w3"))
    assert tensors[gate] == tensors[up] and tensors[gate].shape == (1,)


def test_layers_in_two_formats(tmp_path):
    model = build("nvfp4", skip=0)
    moe_gg.swap(model.model.layers[0], experts="mxfp4")
    model.save_pretrained(tmp_path)
    assert_same_bits(moe_gg.from_pretrained(tmp_path), model)
    assert relative_error(served(tmp_path)(IDS).logits, model(IDS).logits) < 1e-5


def test_saving_changes_nothing_and_looks_through_wrappers(tmp_path):
    model = build("nvfp4")
    layers, before = model.model.layers, model.config.to_dict()
    layers[0], layers[1].mlp = checkpoint_wrapper(layers[0]), torch.compile(layers[1].mlp)
    model.save_pretrained(tmp_path)
    assert model.config.to_dict() == before
    assert_same_bits(moe_gg.from_pretrained(tmp_path), build("nvfp4"))


def test_the_config_in_memory_follows_packing_and_decoding(tmp_path):
    model = build("nvfp4", skip=0)
    for change in lambda: None, lambda: moe_gg.swap(model, experts="nvfp4"):
        change()
        model.save_pretrained(tmp_path)
        saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
        assert model.config.quantization_config == saved and saved["format"] == "nvfp4-pack-quantized"
    AutoModelForCausalLM.from_config(model.config).save_pretrained(tmp_path)  # its experts are floats
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    moe_gg.swap(model, experts="bf16")
    assert not hasattr(model.config, "quantization_config")
    moe_gg.swap(model.model.layers[0], experts="mxfp4")
    assert model.config.quantization_config["experts"] == ["mxfp4"]


def test_offloaded_layers_are_saved(checkpoint, tmp_path):
    pytest.importorskip("accelerate")
    names = "model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"
    places, folder = (
        dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"},
        checkpoint("modelopt") / "packed",
    )
    model = moe_gg.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "disk")
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(tmp_path / "saved")
    assert_same_bits(moe_gg.from_pretrained(tmp_path / "saved"), moe_gg.from_pretrained(folder))


def test_a_failed_save_leaves_the_folder_as_it_was(copy_of, monkeypatch):
    model = moe_gg.from_pretrained(folder := copy_of("modelopt", "decoded"), experts="nvfp4")
    before = {file: file.read_bytes() for file in folder.iterdir()}

    def full(tensors, file, **_):
        Path(file).write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full)
    with pytest.raises(OSError, match="no space"):
        model.save_pretrained(folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_save_replaces_the_weights_that_were_there(tmp_path):
    for seed, size in enumerate(["1GB", "50KB", "100KB", "1GB"]):
        (model := build("nvfp4", seed=seed)).save_pretrained(tmp_path, max_shard_size=size)
        assert_same_bits(moe_gg.from_pretrained(tmp_path), model)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("family", "experts"), [("mixtral", "nvfp4"), ("granitemoe", "fp8_128x128"), ("gpt_oss", "mxfp4")]
)
def test_shards_load_back_into_a_model_of_their_format_and_no_other(family, experts, tmp_path):
    (saved := build(experts, family)).save_pretrained(tmp_path, max_shard_size="20KB")
    model = build(experts, family, seed=1)
    for file in tmp_path.glob("*.safetensors"):
        assert not model.load_state_dict(load_file(file), strict=False).unexpected_keys
    assert_same_bits(model, saved)
    for other in None, "nvfp4" if experts == "mxfp4" else "mxfp4":
        with pytest.raises(ValueError, match="packed"):
            build(other, family).load_state_dict(tensors_in(tmp_path), strict=False)


def test_the_first_releases_nvfp4_is_saved_decoded(tmp_path):
    model = moe_gg.from_pretrained(Path(__file__).parents[1] / "stored" / "packed")
    with pytest.warns(UserWarning, match="saved decoded"):
        model.save_pretrained(tmp_path)
    assert packed_modules(model)
    assert relative_error(stock(tmp_path)(IDS % 16).logits, model(IDS % 16).logits) < 1e-5


@pytest.mark.parametrize(
    ("experts", "family", "skip"),
    [("nvfp4", "qwen3_moe", ()), ("mxfp4", "granitemoe", ()), ("mxfp4", "qwen3_moe", 0)],
)
def test_transformers_own_loader_raises_where_it_would_give_wrong_logits(experts, family, skip, tmp_path):
    pytest.importorskip("compressed_tensors")
    build(experts, family, skip=skip).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="use moe_gg.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
