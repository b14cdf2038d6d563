"""Quantised checkpoints stay as stored, and compute what their decoded values do in the stock model."""

import copy
import json
import pickle

import pytest
import torch

pytest.importorskip("transformers")

from loaded import IDS, assert_same_bits, expert_weights, packed_modules, response, stock
from published import FURTHER, LAYOUTS, edit_config, edit_tensors, shard, write
from safetensors.torch import load_file
from support import relative_error, sqnr
from transformers import AutoModel, AutoModelForSequenceClassification

import moe_gg

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_response(got, want, tolerance=1e-4):
    for ours, theirs in zip(response(got), response(want), strict=True):
        assert relative_error(ours, theirs) < tolerance


@every_layout
def test_decoding_is_exact(layout, checkpoint):
    model = moe_gg.from_pretrained(checkpoint(layout) / "packed", experts="bf16")
    want = stock(checkpoint(layout) / "decoded")
    assert not packed_modules(model) and all(each.requires_grad for each in expert_parameters(model))
    if layout == "compressed_nvfp4":  # it multiplies by the rounded reciprocal of the global scale
        torch.testing.assert_close(model.state_dict(), want.state_dict(), rtol=2**-22, atol=0)
    else:
        assert_same_bits(model, want)


def expert_parameters(model):
    return [model.get_parameter(key) for key in expert_weights(model)]


@every_layout
def test_experts_stay_packed_and_give_the_input_its_gradient(layout, checkpoint, device):
    model = moe_gg.from_pretrained(checkpoint(layout) / "packed", backend="torch", device_map=device)
    assert len(packed_modules(model)) == 2
    assert all(each.dtype == torch.uint8 and not each.requires_grad for each in expert_parameters(model))
    assert_same_response(model, stock(checkpoint(layout) / "decoded"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*LAYOUTS, "mxfp8", "tensors_inv", "short_blocks"])
def test_the_kernels_read_packed_experts(layout, tmp_path, device):
    count = {"gpt_oss": "num_local_experts", "mixtral": "num_local_experts", "qwen3_moe": "num_experts"}
    fewer = {count[family]: 3} if (family := (LAYOUTS | FURTHER)[layout][0]) in count else {}
    write(tmp_path, layout, num_hidden_layers=1, **fewer)
    model = moe_gg.from_pretrained(tmp_path / "packed", backend="triton", device_map=device)
    assert_same_response(model, stock(tmp_path / "decoded"))


@pytest.mark.slow_except("modelopt")
@every_layout
def test_in_bf16_packed_experts_are_as_accurate_as_decoded_ones(layout, checkpoint, device):
    def experts_response(model, dtype):
        torch.manual_seed(0)
        x = torch.randn(100, model.config.hidden_size, device=device).bfloat16().to(dtype).requires_grad_()
        weights, ids = torch.rand(100, 8, device=device).bfloat16().topk(2)
        out = model.model.layers[0].mlp.experts(x, ids, weights.to(dtype))
        return out, *torch.autograd.grad(out.float().square().sum(), x)

    folder, options = checkpoint(layout), {"device_map": device, "dtype": torch.bfloat16}
    got = experts_response(moe_gg.from_pretrained(folder / "packed", **options), torch.bfloat16)
    eager = experts_response(stock(folder / "decoded", **options), torch.bfloat16)
    exact = experts_response(stock(folder / "decoded", device_map=device), torch.float32)
    for ours, theirs, want in zip(got, eager, exact, strict=True):
        assert relative_error(ours, want) < 2 * relative_error(theirs, want)


@pytest.mark.parametrize(
    ("layout", "suffix"), [("fp8", ""), ("modelopt", ""), ("int4_32", "_packed"), ("int4_128", "_packed")]
)
def test_the_codes_are_the_files_bytes(layout, suffix, checkpoint):
    folder, path = checkpoint(layout) / "packed", "model.layers.1.mlp.experts"
    stored, model = load_file(folder / "model.safetensors"), moe_gg.from_pretrained(folder)
    want = torch.cat([stored[f"{path}.5.{name}_proj.weight{suffix}"] for name in ("gate", "up")])
    assert torch.equal(model.get_submodule(path).gate_up_proj[5], want.view(torch.uint8))


@pytest.mark.parametrize("layout", FURTHER)
def test_further_layouts_stay_packed_and_decode_exactly(layout, checkpoint):
    model, want = moe_gg.from_pretrained(checkpoint(layout) / "packed"), stock(checkpoint(layout) / "decoded")
    assert len(packed_modules(model)) == len(expert_weights(want)) // 2
    assert_same_response(model, want)
    moe_gg.swap(model, experts="bf16")
    assert_same_bits(model, want)


@pytest.mark.parametrize("layout", LAYOUTS | FURTHER)
def test_a_saved_model_reloads_bit_for_bit(layout, checkpoint, tmp_path):
    model = moe_gg.from_pretrained(checkpoint(layout) / "packed", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert model.config.quantization_config == settings_in(tmp_path)
    again = moe_gg.from_pretrained(tmp_path)
    assert_same_bits(again, model)
    assert torch.equal(again.float()(IDS).logits, model.float()(IDS).logits)


@pytest.mark.parametrize("layout", LAYOUTS | FURTHER)
def test_experts_are_saved_with_their_sources_keys_and_bits(layout, checkpoint, tmp_path):
    moe_gg.from_pretrained(folder := checkpoint(layout) / "packed").save_pretrained(tmp_path)
    files = (load_file(each / "model.safetensors") for each in (tmp_path, folder))
    got, want = ({key: t for key, t in each.items() if ".experts." in key} for each in files)
    assert want and got.keys() == want.keys()
    for key, t in want.items():
        assert (got[key].dtype, got[key].shape) == (t.dtype, t.shape), key
        assert torch.equal(got[key].flatten().view(torch.uint8), t.flatten().view(torch.uint8)), key
    saved, source = settings_in(tmp_path), settings_in(folder)
    assert all(saved[key] == source[key] for key in source.keys() - {"config_groups"})
    for excluded in saved.get("modules_to_not_convert", saved.get("ignore")):  # servers match by prefix
        assert not [key for key in want if key.startswith(f"{excluded}.")]


@pytest.mark.slow_except("compressed_nvfp4")
@pytest.mark.parametrize("layout", ["mxfp4", "compressed_nvfp4", "fp8"])
@pytest.mark.parametrize("decode", ["while loading", "in memory", "after saving"])
def test_a_decoded_model_saves_as_an_ordinary_one(layout, decode, checkpoint, tmp_path):
    folder = checkpoint(layout) / "packed"
    if decode == "after saving":
        moe_gg.from_pretrained(folder).save_pretrained(folder := tmp_path / "packed")
    model = moe_gg.from_pretrained(folder, experts=None if decode == "in memory" else "bf16")
    moe_gg.swap(model, experts="bf16")
    moe_gg.unswap(model)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    want = load_file(checkpoint(layout) / "decoded" / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), want, rtol=2**-22, atol=0)


@pytest.mark.parametrize("layout", ["mxfp4", "fp8", "compressed_nvfp4"])
def test_weights_and_scales_may_lie_in_different_files(layout, checkpoint, copy_of):
    shard(folder := copy_of(layout))
    assert_same_bits(moe_gg.from_pretrained(folder), moe_gg.from_pretrained(checkpoint(layout) / "packed"))


def test_more_than_ten_experts_keep_their_order(tmp_path):
    write(tmp_path, "modelopt", num_experts=12, num_hidden_layers=1)
    assert_same_response(moe_gg.from_pretrained(tmp_path / "packed"), stock(tmp_path / "decoded"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_moe", "olmoe", "glm4_moe", "minimax_m2", "nemotron_h", "lfm2_moe"])
def test_other_families(family, tmp_path):
    write(tmp_path, "modelopt", family)
    model = moe_gg.from_pretrained(tmp_path / "packed")
    assert packed_modules(model)
    assert_same_response(model, stock(tmp_path / "decoded"))


def test_scales_of_activations_and_of_the_cache_are_passed_over(checkpoint, copy_of):
    extra = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.5)}
    edit_tensors(folder := copy_of("modelopt"), lambda tensors: tensors.update(extra))
    model, info = moe_gg.from_pretrained(folder, output_loading_info=True)
    assert_same_bits(model, moe_gg.from_pretrained(checkpoint("modelopt") / "packed"))
    assert not info["missing_keys"] and not [key for key in info["unexpected_keys"] if "experts" in key]


def test_modelopts_config_may_lie_in_a_file_of_its_own(checkpoint, copy_of):
    edit_config(folder := copy_of("modelopt"), lambda config: config.pop("quantization_config"))
    (folder / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}'
    )
    assert_same_bits(
        moe_gg.from_pretrained(folder), moe_gg.from_pretrained(checkpoint("modelopt") / "packed")
    )


def test_layers_that_have_moved_are_saved_under_their_new_keys(checkpoint, tmp_path):
    model = moe_gg.from_pretrained(checkpoint("fp8") / "packed")
    model.model.layers = torch.nn.ModuleList(reversed(model.model.layers))
    model.save_pretrained(tmp_path)
    assert_same_bits(moe_gg.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("layout", ["mxfp4", "fp8"])
def test_skipped_layers_are_decoded_and_left_to_transformers(layout, checkpoint):
    model = moe_gg.from_pretrained(checkpoint(layout) / "packed", skip="layers.0")
    assert [*packed_modules(model)] == ["model.layers.1.mlp.experts"]
    assert "moe_gg" not in repr(model.model.layers[0])
    assert_same_response(model, stock(checkpoint(layout) / "decoded"))


def test_a_stored_format_can_be_asked_for_or_changed(checkpoint):
    folder = checkpoint("modelopt") / "packed"
    assert_same_bits(moe_gg.from_pretrained(folder, experts="nvfp4"), moe_gg.from_pretrained(folder))
    model = moe_gg.from_pretrained(checkpoint("fp8") / "packed", experts="nvfp4")
    assert {layer.packed for layer in moe_gg.swap(model).layers} == {"nvfp4"}
    moe_gg.swap(model, experts="bf16")
    for key, want in expert_weights(stock(checkpoint("fp8") / "decoded")).items():
        assert 21 < sqnr(model.get_parameter(key), want) < 23


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForSequenceClassification])
def test_other_heads(auto_class, checkpoint):
    model = moe_gg.from_pretrained(checkpoint("modelopt") / "packed", auto_class=auto_class)
    want = stock(checkpoint("modelopt") / "decoded").model(IDS).last_hidden_state
    assert len(packed_modules(model)) == 2
    assert relative_error(model.base_model(IDS).last_hidden_state, want) < 1e-4


def test_other_arguments_reach_the_config_and_the_model(checkpoint):
    options = {"num_hidden_layers": 1, "attn_implementation": "eager", "dtype": torch.float16}
    model = moe_gg.from_pretrained(checkpoint("modelopt") / "packed", recipe="fp8", **options)
    assert len(model.model.layers) == 1 and "recipe=fp8" in repr(model)
    assert model.dtype == torch.float16 and model.config._attn_implementation == "eager"


@pytest.mark.parametrize("layout", ["mxfp4", "modelopt", "int4_32"])
def test_copies_and_changes_of_dtype_keep_the_bytes(layout, checkpoint):
    model = moe_gg.from_pretrained(checkpoint(layout) / "packed")
    want = {key: t.clone() for key, t in model.state_dict().items() if t.dtype == torch.uint8}
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other(IDS).logits, model(IDS).logits)
        assert all(torch.equal(other.half().state_dict()[key], t) for key, t in want.items())
        moe_gg.swap(other, experts="bf16")
        assert {t.dtype for t in expert_weights(other).values()} == {torch.float16}


@pytest.mark.parametrize("layout", ["mxfp4", "modelopt"])
def test_offloaded_layers(layout, checkpoint, tmp_path):
    pytest.importorskip("accelerate")
    names = "model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"
    places = dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"}
    model = moe_gg.from_pretrained(checkpoint(layout) / "packed", device_map=places, offload_folder=tmp_path)
    assert model.model.layers[1].mlp.experts.down_proj.is_meta
    with torch.no_grad():
        assert relative_error(model(IDS).logits, stock(checkpoint(layout) / "decoded")(IDS).logits) < 1e-4
