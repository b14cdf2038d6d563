"""Quantising a model's experts, while it loads or in memory."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch

pytest.importorskip("transformers")

import tiny_models
import transformers
from loaded import IDS, assert_same_bits, expert_weights, packed_modules, response, stock
from support import relative_error, sqnr

import moe_gg
from moe_gg.integrations.packed import packing

DECIBELS = {"nvfp4": 21.0, "mxfp4": 18.7, "fp8_128x128": 31.0}
OFF_THE_INTERFACE = {"llama4_text", "dbrx", "jetmoe"}
if transformers.__version__.startswith("5.17."):
    OFF_THE_INTERFACE |= {"aria_text", "longcat_flash"}


def check_packing(family, experts, folder, device):
    model = tiny_models.build(family).to(device)
    model.save_pretrained(folder / "floats")
    floats = stock(folder / "floats", device_map=device)
    loaded = moe_gg.from_pretrained(folder / "floats", experts=experts, backend="torch", device_map=device)
    report = moe_gg.swap(model.eval(), experts=experts, backend="torch")
    assert {layer.packed for layer in report.layers} == {experts} and f"weights in {experts}" in str(report)
    assert_same_bits(loaded, model)

    loaded.save_pretrained(folder / "packed")
    assert_same_bits(moe_gg.from_pretrained(folder / "packed"), model)

    moe_gg.swap(model, experts="bf16")
    moe_gg.unswap(model)
    for key, want in expert_weights(floats).items():
        assert DECIBELS[experts] < sqnr(model.get_parameter(key), want) < DECIBELS[experts] + 2
    for got, want in zip(response(loaded), response(model), strict=True):
        assert relative_error(got, want) < 1e-4


@pytest.mark.slow_except("qwen3_moe", "nvfp4")
@pytest.mark.parametrize("experts", DECIBELS)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_loading_and_swap_pack_alike(family, experts, tmp_path, device):
    check_packing(family, experts, tmp_path, device)


@pytest.mark.slow_except("nemotron_h")
@pytest.mark.parametrize("family", sorted({*tiny_models.FAMILIES} - OFF_THE_INTERFACE))
def test_every_family_on_the_interface(family, tmp_path, device):
    check_packing(family, "nvfp4", tmp_path, device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "text"), [("qwen3_vl_moe", "qwen3_moe"), ("qwen3_5_moe", "qwen3_5_moe_text")]
)
def test_models_with_a_vision_tower(kind, text, tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny_models.FAMILIES[text] | rope, vision_config=vision
    )
    whole = transformers.AutoModelForImageTextToText
    model = whole.from_config(config).eval()
    model.save_pretrained(tmp_path / "floats")
    moe_gg.swap(model, experts="nvfp4")
    model.save_pretrained(tmp_path / "packed")
    for folder in tmp_path / "floats", tmp_path / "packed":
        assert_same_bits(moe_gg.from_pretrained(folder, experts="nvfp4"), model)
        if kind == "qwen3_5_moe":  # whose language model loads alone
            alone = moe_gg.from_pretrained(
                folder, experts="nvfp4", auto_class=transformers.AutoModelForCausalLM
            )
            assert_same_bits(alone.model, model.model.language_model)


@pytest.mark.parametrize("experts", DECIBELS)
def test_widths_that_end_in_a_partial_block(experts):
    model = tiny_models.build("qwen3_moe", hidden_size=72, moe_intermediate_size=22).eval()
    moe_gg.swap(model, experts=experts)
    got = model(IDS).logits
    moe_gg.swap(model, experts="bf16")
    moe_gg.unswap(model)
    assert relative_error(got, model(IDS).logits) < 1e-4


def test_the_packed_keys():
    model = tiny_models.build("gpt_oss")
    moe_gg.swap(model, experts="nvfp4")
    held = model.model.layers[0].mlp.experts.state_dict()
    assert {key: tuple(t.shape) for key, t in held.items() if t.dtype == torch.uint8} == {
        "gate_up_proj": (8, 192, 32),
        "gate_up_proj_scales": (8, 192, 4),
        "gate_up_proj_factors": (8, 192 * 4),
        "down_proj": (8, 64, 48),
        "down_proj_scales": (8, 64, 6),
        "down_proj_factors": (8, 64 * 4),
    }
    assert [key for key, t in held.items() if t.is_floating_point()] == [
        "gate_up_proj_bias",
        "down_proj_bias",
    ]


@pytest.mark.parametrize("experts", DECIBELS)
def test_the_size_of_a_batch_changes_no_bit(experts, monkeypatch):
    whole, in_threes = tiny_models.build("qwen3_moe"), tiny_models.build("qwen3_moe")
    moe_gg.swap(whole, experts=experts)
    monkeypatch.setattr(packing, "_CPU_BATCH", 3 * 192 * 64)
    moe_gg.swap(in_threes, experts=experts)
    assert_same_bits(in_threes, whole)


def test_swap_leaves_packed_and_skipped_experts_as_they_are():
    model = tiny_models.build("qwen3_moe")
    floats = model.model.layers[0].mlp.experts.down_proj
    moe_gg.swap(model, experts="nvfp4", skip=0)
    codes = model.model.layers[1].mlp.experts.down_proj
    assert [layer.packed for layer in moe_gg.swap(model, "fp8").layers] == [None, "nvfp4"]
    assert model.model.layers[0].mlp.experts.down_proj is floats
    moe_gg.swap(model, experts="nvfp4")
    assert model.model.layers[1].mlp.experts.down_proj is codes and len(packed_modules(model)) == 2


def test_a_partly_packed_model_reloads(tmp_path):
    model = tiny_models.build("mixtral")
    moe_gg.swap(model, experts="mxfp4", skip=0)
    model.save_pretrained(tmp_path)
    assert_same_bits(moe_gg.from_pretrained(tmp_path), model)


def test_swap_frees_each_layer_before_it_packs_the_next(monkeypatch):
    model, alive, packed = tiny_models.build("qwen3_moe", num_hidden_layers=3), [], packing.packed
    moe_gg.swap(model)
    floats = [weakref.ref(model.get_parameter(key)) for key in expert_weights(model)]

    def counting(*args):
        alive.append(sum(each() is not None for each in floats))
        return packed(*args)

    monkeypatch.setattr(packing, "packed", counting)
    gc.disable()
    try:
        moe_gg.swap(model, experts="nvfp4")
    finally:
        gc.enable()
    assert alive == [6, 6, 4, 4, 2, 2] and not any(each() is not None for each in floats)


def test_a_model_on_the_meta_device_gets_the_packed_shapes():
    model, empty = tiny_models.build("qwen3_moe"), tiny_models.build("qwen3_moe").to("meta")
    for each in model, empty:
        moe_gg.swap(each, experts="nvfp4")
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_same_bits(empty, model)


def test_an_unquantised_checkpoint_is_only_swapped(checkpoint):
    model = moe_gg.from_pretrained(checkpoint("modelopt") / "decoded")
    assert "moe_gg" in repr(model) and not packed_modules(model)
    assert_same_bits(model, stock(checkpoint("modelopt") / "decoded"))


PEAK = """
import re, sys, moe_gg
def resident(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
moe_gg.from_pretrained(sys.argv[1], experts="nvfp4")
before = resident("VmRSS")
moe_gg.from_pretrained(sys.argv[2], experts="nvfp4")
print(resident("VmHWM") - before)
"""


def write_experts(folder, layers):
    """Writes 200 MB of bf16 experts, and gives their size."""
    sizes = {"num_hidden_layers": layers, "num_experts": 256 // layers}
    sizes |= {"hidden_size": 256, "moe_intermediate_size": 512}
    model = tiny_models.build("qwen3_moe", **sizes).bfloat16()
    model.save_pretrained(folder)
    return sum(t.nbytes for t in expert_weights(model).values())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_float_experts_are_never_whole_on_the_host(checkpoint, tmp_path):
    size = write_experts(tmp_path, 4)
    command = [sys.executable, "-c", PEAK, checkpoint("modelopt") / "decoded", tmp_path]
    assert 0.2 * size < int(subprocess.check_output(command)) < 0.7 * size


@pytest.mark.gpu
def test_the_float_experts_are_never_whole_on_the_gpu(tmp_path):
    size, before = write_experts(tmp_path, 32), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    moe_gg.from_pretrained(tmp_path, experts="nvfp4", device_map="cuda")
    assert 0.28 * size < torch.cuda.max_memory_allocated() - before < 0.85 * size


def test_an_automatic_device_map_counts_packed_bytes(tmp_path):
    pytest.importorskip("accelerate")
    model = tiny_models.build("qwen3_moe", num_hidden_layers=4)
    model.save_pretrained(tmp_path)
    room = {"cpu": sum(t.nbytes for t in model.parameters()) // 2}
    loaded = moe_gg.from_pretrained(tmp_path, experts="nvfp4", device_map="auto", max_memory=room)
    assert {t.device.type for t in loaded.parameters()} == {"cpu"}
