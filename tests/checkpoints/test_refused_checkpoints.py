"""What cannot be read or done is refused with its cause and remedy, and no weight is left random."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

import tiny_models
from loaded import IDS, assert_same_bits, stock
from published import edit_config, edit_tensors
from safetensors.torch import load_file
from torch.nn.utils import parametrize
from transformers import AutoModelForSequenceClassification
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import moe_gg

LAYER = "model.layers.1"
EXPERTS, QUERY = f"{LAYER}.mlp.experts", f"{LAYER}.self_attn.q_proj.weight"
GET_THEM_AGAIN = ".*get them again"


def without(start):
    def remove(tensors):
        assert [tensors.pop(key) for key in [*tensors] if key.startswith(start)]

    return remove


@pytest.mark.slow_except("None")
@pytest.mark.parametrize("experts", [None, "bf16"])
@pytest.mark.parametrize(
    ("layout", "key"),
    [
        ("mxfp4", f"{EXPERTS}.down_proj_scales"),
        ("fp8", f"{EXPERTS}.3.up_proj.weight_scale_inv"),
        ("fp8", f"{QUERY}_scale_inv"),
        ("modelopt", f"{EXPERTS}.7.down_proj.weight_scale_2"),
        ("modelopt", f"{QUERY}_scale"),
        ("compressed_nvfp4", f"{LAYER}.block_sparse_moe.experts.0.w3.weight_global_scale"),
        ("int4_32", f"{EXPERTS}.0.gate_proj.weight_scale"),
    ],
)
def test_a_missing_scale(layout, key, experts, copy_of):
    edit_tensors(folder := copy_of(layout), lambda tensors: tensors.pop(key))
    with pytest.raises(ValueError, match=f"lacks {key}, {GET_THEM_AGAIN}"):
        moe_gg.from_pretrained(folder, experts=experts)


@pytest.mark.parametrize(("kind", "experts"), [("packed", None), ("packed", "bf16"), ("decoded", "nvfp4")])
@pytest.mark.parametrize(
    ("start", "message"),
    [
        (f"{EXPERTS}.3.", "of expert 3 for"),
        (f"{EXPERTS}.7.up_proj", "up_proj.weight of expert 7 for"),
        (EXPERTS, f"nothing .*{EXPERTS}"),
        (QUERY, f"nothing .*{QUERY}"),
    ],
)
def test_a_missing_weight(start, message, kind, experts, copy_of):
    edit_tensors(folder := copy_of("modelopt", kind), without(start))
    with pytest.raises(ValueError, match=message + GET_THEM_AGAIN):
        moe_gg.from_pretrained(folder, experts=experts)


@pytest.mark.parametrize("start", [f"{EXPERTS}.3.", EXPERTS, QUERY])
def test_a_missing_weight_where_nothing_is_quantised(start, copy_of):
    edit_tensors(folder := copy_of("modelopt", "decoded"), without(start))
    with pytest.raises(ValueError, match=LAYER + GET_THEM_AGAIN):
        moe_gg.from_pretrained(folder, ignore_mismatched_sizes=True)


def test_a_head_of_another_size_is_replaced_only_on_request(checkpoint, tmp_path):
    load = partial(moe_gg.from_pretrained, auto_class=AutoModelForSequenceClassification)
    load(checkpoint("modelopt") / "decoded", num_labels=2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"score.weight is \[2, 64\].*pass ignore_mismatched_sizes=True"):
        load(tmp_path, num_labels=3)
    assert load(tmp_path, num_labels=3, ignore_mismatched_sizes=True)(IDS).logits.shape == (2, 3)


@pytest.mark.parametrize("name", ["down_proj_blocks", "down_proj_s", "down_proj_bias", "down_proj", ""])
def test_a_missing_part_of_stacked_experts(name, copy_of):
    edit_tensors(folder := copy_of("mxfp4"), without(f"{EXPERTS}.{name}"))
    with pytest.raises(ValueError, match=EXPERTS + GET_THEM_AGAIN):
        moe_gg.from_pretrained(folder)


@pytest.mark.parametrize(
    ("layout", "key", "change", "message"),
    [
        ("mxfp4", f"{EXPERTS}.down_proj_scales", lambda t: t[:7], r"has shape \[7, 64, 3\]"),
        ("fp8", f"{EXPERTS}.1.down_proj.weight_scale_inv", lambda t: t.T, r"has shape \[1, 2\]"),
        ("fp8", f"{EXPERTS}.1.down_proj.weight", lambda t: t.view(torch.float8_e5m2), "stored as F8_E5M2"),
        ("modelopt", f"{EXPERTS}.1.up_proj.weight_scale", lambda t: t.float(), "stored as F32"),
        ("modelopt", f"{QUERY}_scale_2", lambda t: t.repeat(2), r"has shape \[2\]"),
        ("modelopt", "model.norm.weight", lambda t: t[1:], r"\[63\]"),
        ("int4_32", f"{EXPERTS}.1.up_proj.weight_scale", lambda t: t[:, :1], r"needs \[96, 2\]"),
    ],
)
def test_a_tensor_of_another_shape_or_dtype(layout, key, change, message, copy_of):
    folder = copy_of(layout)
    edit_tensors(folder, lambda tensors: tensors.update({key: change(tensors[key]).contiguous()}))
    with pytest.raises(ValueError, match=f"{key}.*{message}{GET_THEM_AGAIN}"):
        moe_gg.from_pretrained(folder)


@pytest.mark.parametrize(
    ("layout", "name"),
    [("int4_32", "weight_zero_point"), ("int4_32", "weight_g_idx"), ("modelopt", "pre_quant_scale")],
)
def test_a_tensor_that_would_change_a_weights_meaning(layout, name, copy_of):
    key = f"{EXPERTS}.2.up_proj.{name}"
    edit_tensors(folder := copy_of(layout), lambda tensors: tensors.update({key: torch.ones(64)}))
    with pytest.raises(ValueError, match=f"has {key}, .* could be misread"):
        moe_gg.from_pretrained(folder)


@pytest.mark.parametrize("experts", [None, "bf16"])
@pytest.mark.parametrize(
    ("layout", "entry"),
    [
        ("mxfp4", {"num_local_experts": 6}),
        ("modelopt", {"num_local_experts": 6, "num_experts": 6}),
        ("modelopt", {"moe_intermediate_size": 64}),
    ],
)
def test_a_config_of_other_sizes(layout, entry, experts, copy_of):
    edit_config(folder := copy_of(layout), lambda config: config.update(entry))
    with pytest.raises(ValueError, match=f"experts{GET_THEM_AGAIN}"):
        moe_gg.from_pretrained(folder, experts=experts)


@pytest.mark.slow_except("fp8")
@pytest.mark.parametrize("experts", [None, "nvfp4"])
@pytest.mark.parametrize("layout", ["mxfp4", "fp8", "modelopt", "int4_32"])
def test_quantised_weights_whose_config_does_not_say_so(layout, experts, copy_of):
    edit_config(folder := copy_of(layout), lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match="config.json"):
        moe_gg.from_pretrained(folder, experts=experts)


@pytest.mark.parametrize(
    ("layout", "name", "value"),
    [
        ("fp8", "quant_method", "gptq"),
        ("fp8", "quant_method", None),
        ("fp8", "weight_block_size", [64, 64]),
        ("fp8", "fmt", "e5m2"),
        ("fp8", "expert_dtype", "fp6"),
        ("modelopt", "quant_algo", "W4A8_AWQ"),
        ("modelopt", "group_size", 32),
        ("compressed_nvfp4", "format", "marlin-24"),
        ("compressed_nvfp4", "transform_config", {"config_groups": "rotations"}),
        ("int4_32", "group_size", 64),
        ("int4_32", "num_bits", 8),
        ("int4_32", "symmetric", False),
        ("int4_32", "strategy", "channel"),
        ("int4_32", "actorder", "group"),
    ],
)
def test_an_unknown_setting(layout, name, value, copy_of):
    def change(config):
        settings = config["quantization_config"]
        weights = settings.get("config_groups", {}).get("group_0", {}).get("weights", {})
        (weights if name in (*weights, "actorder") else settings)[name] = value

    edit_config(folder := copy_of(layout), change)
    with pytest.raises(ValueError, match=f"has {name}=.*moe_gg reads.*Use an unquantised release"):
        moe_gg.from_pretrained(folder)


def test_transformers_alone_does_not_load_the_first_releases_layout(monkeypatch):
    moe_gg.from_pretrained(folder := Path(__file__).parents[1] / "stored" / "packed")
    with pytest.raises(ValueError, match="moe_gg.from_pretrained"):
        stock(folder)
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "moe_gg")  # as in a process without moe_gg
    with pytest.raises((ValueError, RuntimeError), match="quant_method|mismatched_sizes"):
        stock(folder)


def test_pickled_weights_are_loaded_but_not_packed(copy_of):
    file = (folder := copy_of("modelopt", "decoded")) / "model.safetensors"
    want = stock(folder)
    torch.save(load_file(file), folder / "pytorch_model.bin")
    file.unlink()
    assert_same_bits(moe_gg.from_pretrained(folder), want)
    with pytest.raises(ValueError, match="only safetensors.*moe_gg.swap"):
        moe_gg.from_pretrained(folder, experts="nvfp4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts": "int4"}, "experts must be one of 'nvfp4'"),
        ({"skip": "layers.9"}, "matches no experts"),
        ({"tp_plan": "auto"}, "tp_plan= cannot be used"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config= cannot be used"),
    ],
)
def test_bad_arguments(options, message, checkpoint):
    with pytest.raises(ValueError, match=message):
        moe_gg.from_pretrained(checkpoint("modelopt") / "packed", **options)


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [
        ("dbrx", {}, "experts interface.*Leave experts= out"),
        ("qwen3_moe", {"moe_intermediate_size": 33}, 'has 33 inputs.*Use experts="fp8_128x128"'),
    ],
)
def test_experts_that_cannot_be_packed(family, sizes, message, tmp_path):
    model = tiny_models.build(family, **sizes)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        moe_gg.from_pretrained(tmp_path, experts="nvfp4")
    with pytest.raises(ValueError, match=message):
        moe_gg.swap(model, experts="nvfp4")


def test_a_refusal_in_the_last_layer_leaves_the_first_unpacked():
    model = tiny_models.build("qwen3_moe")
    parametrize.register_parametrization(model.get_submodule(EXPERTS), "down_proj", torch.nn.Identity())
    with pytest.raises(ValueError, match="parametrized. Remove"):
        moe_gg.swap(model, experts="nvfp4")
    assert "moe_gg" not in repr(model) and all(t.is_floating_point() for t in model.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (moe_gg.unswap, r'cannot unswap .*swap\(model, experts="bf16"\)'),
        (lambda model: moe_gg.swap(model, skip=1), r'cannot skip .*swap\(model, experts="bf16"\)'),
        (lambda model: moe_gg.swap(model, experts="mxfp4"), "packed as nvfp4, and a second rounding"),
        (lambda model: model.set_experts_implementation("eager"), "swapped to moe_gg"),
    ],
)
def test_packed_experts_stay_with_moe_gg(call, message, checkpoint):
    model = moe_gg.from_pretrained(checkpoint("modelopt") / "packed")
    want = model(IDS).logits
    with pytest.raises(ValueError, match=message):
        call(model)
    assert torch.equal(model(IDS).logits, want)


@pytest.mark.parametrize("layout", ["fp8", "mxfp4"])
def test_transformers_own_quantised_experts(layout):
    from transformers.integrations import finegrained_fp8, mxfp4

    model = tiny_models.build("qwen3_moe" if layout == "fp8" else "gpt_oss")
    kind = finegrained_fp8.FP8Experts if layout == "fp8" else mxfp4.Mxfp4GptOssExperts
    model.model.layers[1].mlp.experts = kind(model.config)
    with pytest.raises(ValueError, match=f"own quantised {kind.__name__}.*moe_gg.from_pretrained"):
        moe_gg.swap(model)


def test_a_loader_whose_internals_are_renamed_still_loads_floats(checkpoint, monkeypatch):
    for name in "quantizer", "reader", "sources":
        monkeypatch.delitem(sys.modules, f"moe_gg.integrations.checkpoints.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "moe_gg.integrations.checkpoints.sources", None)  # its import now fails
    with pytest.raises(ImportError, match="cannot pack or decode experts while loading with transformers"):
        moe_gg.from_pretrained(checkpoint("fp8") / "packed")
    model = moe_gg.from_pretrained(checkpoint("fp8") / "decoded")
    assert "moe_gg" in repr(model.model.layers[1].mlp.experts)
