"""Checkpoints that differ from the usual in more than their layout."""

import pytest
import torch

pytest.importorskip("transformers")

import tiny_models
import transformers
from loaded import IDS, assert_same_bits, expert_weights, packed_modules, stock
from published import FP8, LAYOUTS, compressed, edit_config, edit_tensors, fp8, fp8_by, write
from safetensors.torch import load_file, save_file
from served import tensors_in
from support import relative_error

import moe_gg

VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 384}


def multimodal(kind, family, folder):
    """Save a model with a vision tower, whose experts are stacks, and return it."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = tiny_models.FAMILIES[family] | {"hidden_size": 384, "moe_intermediate_size": 128}
    text |= {"rope_parameters": rope, "num_experts": 3}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=VISION)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def test_transposed_fp8_stacks_stay_packed(tmp_path):
    want = multimodal("qwen3_vl_moe", "qwen3_moe", tmp_path)

    def quantise(tensors):
        for key, weight in expert_weights(want).items():
            stored, values = zip(*(fp8(each.mT.shape, 0.05) for each in weight), strict=True)
            tensors |= {key + suffix: torch.stack([each[suffix] for each in stored]) for suffix in stored[0]}
            weight.copy_(torch.stack(values).mT)

    edit_tensors(tmp_path, quantise)
    edit_config(tmp_path, lambda config: config.update(quantization_config=FP8))
    model = moe_gg.from_pretrained(tmp_path)
    assert len(packed_modules(model)) == 2
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(moe_gg.from_pretrained(tmp_path / "saved", experts="bf16"), want)
    saved, source = tensors_in(tmp_path / "saved"), tensors_in(tmp_path)
    assert saved.keys() == source.keys() and all(saved[k].float().equal(t.float()) for k, t in source.items())


def test_modelopts_stacks_are_decoded_in_a_family_that_cannot_be_packed(tmp_path):
    write(tmp_path, "nvfp4_stacks", "llama4_text", intermediate_size=32)  # so that gate_up_proj is square
    assert_same_bits(moe_gg.from_pretrained(tmp_path / "packed", experts="bf16"), stock(tmp_path / "decoded"))


@pytest.mark.parametrize("auto_class", [None, transformers.AutoModelForCausalLM], ids=["whole", "text"])
def test_a_multimodal_model_from_its_adapter_to_a_merged_checkpoint(auto_class, tmp_path):
    adapted = pytest.importorskip("adapted")
    whole = multimodal("qwen3_5_moe", "qwen3_5_moe_text", base := tmp_path / "base")
    model = adapted.with_lora(moe_gg.from_pretrained(base, experts="mxfp4", auto_class=auto_class)).eval()
    assert (type(model.get_base_model()) is type(whole)) == (auto_class is None)
    model.save_pretrained(tmp_path / "tuned")
    assert_same_bits(moe_gg.from_pretrained(tmp_path / "tuned"), model)
    moe_gg.export(tmp_path / "tuned", merged := tmp_path / "merged", merge=True)
    assert tensors_in(merged).keys() == tensors_in(base).keys()
    assert relative_error(moe_gg.from_pretrained(merged)(IDS).logits, model(IDS).logits) < 1e-4
    moe_gg.export(tmp_path / "tuned", tmp_path / "out")
    keys = load_file(tmp_path / "out" / "adapter" / "adapter_model.safetensors")
    assert "base_model.model.model.language_model.layers.0.mlp.experts.2.up_proj.lora_B.weight" in keys
    moe_gg.swap(model, experts="bf16")
    model.merge_and_unload().save_pretrained(tmp_path / "saved")
    assert {*expert_weights(whole)} <= tensors_in(tmp_path / "saved").keys() <= tensors_in(base).keys()


def test_kimi_k2_is_read_as_deepseek_v3(checkpoint, copy_of):
    own = {
        "model_type": "kimi_k2",
        "auto_map": {"AutoConfig": "its.Config", "AutoModelForCausalLM": "its.Model"},
    }
    edit_config(folder := copy_of("int4_32"), lambda config: config.update(own))
    model = moe_gg.from_pretrained(folder, num_experts_per_tok=1)
    assert_same_bits(model, moe_gg.from_pretrained(checkpoint("int4_32") / "packed"))
    assert model.config.num_experts_per_tok == 1


def test_transformers_decodes_a_layout_that_moe_gg_lacks(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")

    def draw(shape, size):
        return fp8_by(32, 32, torch.float32, "_scale_inv", shape, size)

    monkeypatch.setitem(LAYOUTS, "other", ("qwen3_moe", {}, draw, FP8 | {"weight_block_size": [32, 32]}))
    write(tmp_path, "other")
    with pytest.raises(ValueError, match="weight_block_size.*or pass experts="):
        moe_gg.from_pretrained(tmp_path / "packed")
    for experts in "bf16", "nvfp4":
        model = moe_gg.from_pretrained(tmp_path / "packed", experts=experts)
        assert_same_bits(model, moe_gg.from_pretrained(tmp_path / "decoded", experts=experts))
        model.save_pretrained(tmp_path / experts)
        assert_same_bits(moe_gg.from_pretrained(tmp_path / experts), model)
    edit_tensors(tmp_path / "packed", lambda t: t.pop("model.layers.0.self_attn.q_proj.weight_scale_inv"))
    with pytest.raises(ValueError, match="q_proj"):
        moe_gg.from_pretrained(tmp_path / "packed", experts="bf16")


def test_transformers_decodes_eight_bit_integers(tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")

    def draw(shape, size):
        codes, scale = torch.randint(256, shape), torch.full((shape[0], 1), 2.0**-10)
        stored = {"_packed": codes.byte().view(torch.int32), "_scale": scale, "_shape": torch.tensor(shape)}
        return stored, (codes - 128) * scale

    config = compressed("pack-quantized", num_bits=8, type="int", strategy="channel")
    config["config_groups"]["group_0"]["targets"] = ["re:.*(experts.*|[qo]_proj)$"]
    monkeypatch.setitem(
        LAYOUTS, "other", ("qwen3_moe", {}, draw, config | {"quantization_status": "compressed"})
    )
    model, want = (
        moe_gg.from_pretrained(write(tmp_path, "other") / "packed", experts="bf16"),
        stock(tmp_path / "decoded"),
    )
    assert_same_bits(model, want)
    assert relative_error(model(IDS).logits, want(IDS).logits) < 1e-5
    key = "model.layers.0.mlp.experts.0.up_proj.weight_zero_point"
    edit_tensors(tmp_path / "packed", lambda tensors: tensors.update({key: torch.ones(96, 1)}))
    with pytest.raises(ValueError, match=f"would leave out {key}"):
        moe_gg.from_pretrained(tmp_path / "packed", experts="bf16")


def test_tied_experts_share_their_packed_weights(tmp_path, monkeypatch):
    tied = {
        f"model.layers.1.mlp.experts.{n}": f"model.layers.0.mlp.experts.{n}"
        for n in ("gate_up_proj", "down_proj")
    }
    monkeypatch.setattr(transformers.Qwen3MoeForCausalLM, "_tied_weights_keys", tied)
    tiny_models.build("qwen3_moe", tie_word_embeddings=True).save_pretrained(tmp_path / "floats")
    model, want = moe_gg.from_pretrained(tmp_path / "floats", experts="nvfp4"), stock(tmp_path / "floats")
    first, second = packed_modules(model).values()
    assert all(a is b for a, b in zip(first.parameters(), second.parameters(), strict=True))
    moe_gg.swap(want, experts="nvfp4")
    assert relative_error(model(IDS).logits, want(IDS).logits) < 1e-5
    model.save_pretrained(tmp_path / "packed")
    assert not [key for key in tensors_in(tmp_path / "packed") if "layers.1.mlp.experts" in key]
    assert_same_bits(moe_gg.from_pretrained(tmp_path / "packed"), model)


@pytest.mark.parametrize("layout", [None, "fp8", "modelopt"])
def test_a_packed_model_drafts_with_its_own_layers(layout, tmp_path, monkeypatch):
    from transformers.modeling_layers import MtpModel

    kind = transformers.DeepseekV3ForCausalLM
    monkeypatch.setattr(kind, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2\..*"])
    write(tmp_path, layout or "modelopt", "deepseek_v3", num_hidden_layers=3)
    width = 160 if layout == "fp8" else 64
    own = {f"{name}.weight": torch.rand(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.randn(width, 2 * width)
    folder = tmp_path / ("packed" if layout else "decoded")
    edit_tensors(folder, lambda t: t.update({f"model.layers.2.{key}": w for key, w in own.items()}))
    model = moe_gg.from_pretrained(folder, experts=None if layout else "nvfp4", num_hidden_layers=2)
    assert_same_bits(
        MtpModel.from_pretrained(model).layers[0].mtp_block, stock(tmp_path / "decoded").model.layers[2]
    )
    options = {"input_ids": IDS[:1], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**options, use_mtp=True), model.generate(**options))
