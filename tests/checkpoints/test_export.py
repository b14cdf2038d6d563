"""What `export` writes computes what the trained model does, without moe_gg."""

import json
import shutil
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("peft")

import peft
import tiny_models
from adapted import STACKS, with_lora
from loaded import IDS, assert_same_bits, expert_weights, stock
from published import edit_tensors
from safetensors.torch import load_file, save_file
from served import served, tensors_in
from support import relative_error

import moe_gg
from moe_gg.cli import main

UNEVEN = {"target_modules": ["q_proj", "o_proj"], "use_rslora": True, "alpha_pattern": {"o_proj": 3}}
UNEVEN["rank_pattern"] = {"q_proj": 2, "layers.1.mlp.experts.down_proj": 6}


def train(folder, family="qwen3_moe", experts="nvfp4", base=None, skip=(), **options):
    """Save an adapter in `folder / "tuned"`, and return the model."""
    if base is None:
        tiny_models.build(family).save_pretrained(base := folder / "base")
        (base / "tokenizer.json").write_text('"the base\'s"')
    model = with_lora(moe_gg.from_pretrained(base, experts=experts, skip=skip), **options).eval()
    model.save_pretrained(folder / "tuned")
    return model


def assert_same_logits(got, want, ids=IDS):
    assert relative_error(got(ids).logits, want(ids).logits) < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", UNEVEN),
        ("qwen3_moe", {"target_parameters": STACKS[1:], "skip": 0}),
        ("granitemoe", {"experts": "mxfp4"}),
    ],
)
def test_stock_peft_gives_the_trained_logits_on_the_exported_base(family, options, tmp_path):
    model = train(tmp_path, family, **options)
    moe_gg.export(tmp_path / "tuned", out := tmp_path / "out")
    base = served(out / "base")
    assert relative_error(base(IDS).logits, model(IDS).logits) > 0.05
    base.config.model_type = "served"  # or peft would look for stacks
    assert_same_logits(peft.PeftModel.from_pretrained(base, out / "adapter"), model)
    config = json.loads((out / "adapter" / "adapter_config.json").read_text())
    assert not config.keys() & {"use_rslora", "rank_pattern", "alpha_pattern"}
    assert {"gate_proj", "up_proj", "down_proj"} <= {*config["target_modules"]}
    assert ("q_proj" in config["target_modules"]) == ("v_proj" in config["target_modules"])
    assert all((out / each / "tokenizer.json").exists() for each in ("base", "adapter"))


@pytest.mark.parametrize(("family", "experts"), [("qwen3_moe", "nvfp4"), ("mixtral", "mxfp4")])
def test_stock_transformers_and_peft_give_the_trained_logits(family, experts, tmp_path):
    """transformers decodes MXFP4 itself. For NVFP4, compressed-tensors first writes the base as floats."""
    convert = pytest.importorskip("compressed_tensors.entrypoints.convert")
    model = train(tmp_path, family, experts, **UNEVEN)
    report = moe_gg.export(tmp_path / "tuned", tmp_path / "out")
    base = report.model
    if experts == "nvfp4":
        converter = convert.CompressedTensorsDequantizer(base, dtype=torch.float32)
        convert.convert_checkpoint(report.model, base := tmp_path / "floats", converter=converter)
    tuned = peft.PeftModel.from_pretrained(stock(base), report.adapter)
    assert_same_logits(tuned.float(), model)  # transformers decodes to bf16, which holds MXFP4 exactly


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_an_adapters_folder_loads_with_its_base_before_and_after_export(family, tmp_path):
    model = train(tmp_path, family, skip=0, **UNEVEN)
    assert_same_bits(moe_gg.from_pretrained(tmp_path / "tuned"), model)
    moe_gg.export(tmp_path / "tuned", tmp_path / "out")
    assert_same_logits(moe_gg.from_pretrained(tmp_path / "out" / "adapter"), model)


def test_a_published_base_is_named_and_not_copied(checkpoint, tmp_path, capsys):
    base = checkpoint("mxfp4") / "packed"
    model = train(tmp_path, base=base, experts=None)
    assert main(["export", str(tmp_path / "tuned"), str(out := tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert f"vllm serve {base} --enable-lora" in printed and "--enable-mixed-moe-lora-format" in printed
    assert f"--lora-paths tuned={out / 'adapter'}" in printed and not (out / "base").exists()
    tensors = load_file(out / "adapter" / "adapter_model.safetensors")
    want = model.base_model.model.model.layers[1].mlp.experts.base_layer.get_delta_weight("default")[5].T
    for name, rows in ("w1", want[::2]), ("w3", want[1::2]):
        a, b = (
            tensors[f"base_model.model.model.layers.1.mlp.experts.5.{name}.lora_{f}.weight"] for f in "AB"
        )
        assert relative_error(3 * b @ a, rows) < 1e-5


@pytest.mark.slow_except("qwen3_moe", "gpt_oss", "granitemoe")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "granitemoe", "mixtral", "gemma4_text"])
def test_a_merged_checkpoint_has_the_sources_keys_and_the_trained_logits(family, tmp_path):
    model = train(tmp_path, family, modules_to_save=["norm"], **UNEVEN)
    model.base_model.model.model.norm.modules_to_save["default"].weight.data.mul_(2)
    model.save_pretrained(tmp_path / "tuned")
    (tmp_path / "tuned" / "tokenizer.json").write_text("tuned")
    (tmp_path / "base" / "additional_chat_templates").mkdir()
    (tmp_path / "base" / (template := "additional_chat_templates/tools.jinja")).write_text("tools")
    report = moe_gg.export(tmp_path / "tuned", out := tmp_path / "out", merge=True)
    assert (out / template).read_text() == "tools"
    assert tensors_in(out).keys() == tensors_in(tmp_path / "base").keys()
    assert_same_logits(stock(out), model)
    assert report.kept == pytest.approx(1, abs=1e-4) and (out / "tokenizer.json").read_text() == "tuned"
    with pytest.raises(ValueError, match="replaces model.norm.weight whole.*merged"):
        moe_gg.export(tmp_path / "tuned", tmp_path / "pair")


@pytest.mark.parametrize(("experts", "merge"), [(None, True), ("nvfp4", False)])
def test_a_quantised_source_is_decoded_down_to_its_layers_for_drafting(experts, merge, copy_of, tmp_path):
    def add_drafting(tensors):
        tensors |= {
            k.replace("model.", "mtp."): t.clone() for k, t in tensors.items() if ".0.self_attn.q_p" in k
        }

    edit_tensors(base := copy_of("fp8"), add_drafting)
    model = train(tmp_path, base=base, experts=experts)
    report = moe_gg.export(tmp_path / "tuned", tmp_path / "out", merge=merge)
    assert_same_logits(stock(report.model) if merge else moe_gg.from_pretrained(report.adapter), model)
    tensors, key = tensors_in(Path(report.model)), "layers.0.self_attn.q_proj.weight"
    assert (
        torch.equal(tensors[f"mtp.{key}"], tensors[f"model.{key}"]) and f"mtp.{key}_scale_inv" not in tensors
    )


def test_merging_into_four_bits_prints_how_much_is_kept(tmp_path, capsys):
    model = train(tmp_path, lora_alpha=1)
    report = moe_gg.export(tmp_path / "tuned", tmp_path / "out", merge=True, experts="nvfp4")
    moe_gg.swap(model, experts="bf16")
    before = torch.cat([w.flatten() for w in expert_weights(model).values()])
    want = torch.cat([w.flatten() for w in expert_weights(model.merge_and_unload()).values()]) - before
    merged = moe_gg.from_pretrained(tmp_path / "out", experts="bf16")
    got = torch.cat([w.flatten() for w in expert_weights(merged).values()]) - before
    assert 0 < report.kept < 0.9 and report.kept == pytest.approx(float(got @ want / (want @ want)), rel=1e-3)
    assert f"keep {report.kept:.1%} of the update" in capsys.readouterr().out


def test_experts_that_no_server_reads_packed_are_written_decoded(tmp_path):
    model = train(tmp_path, "gpt_oss")
    assert moe_gg.export(tmp_path / "tuned", tmp_path / "out").decoded
    with model.disable_adapter():
        assert_same_logits(stock(tmp_path / "out" / "base"), model)
    with pytest.raises(ValueError, match="no server reads these experts in nvfp4"):
        moe_gg.export(tmp_path / "tuned", tmp_path / "merged", merge=True, experts="nvfp4")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["base", "out", "tuned"]


def test_an_adapter_on_the_first_releases_nvfp4(tmp_path):
    model = train(tmp_path, base=Path(__file__).parents[1] / "stored" / "packed", experts=None)
    report = moe_gg.export(tmp_path / "tuned", tmp_path / "out")
    assert_same_logits(peft.PeftModel.from_pretrained(stock(report.model), report.adapter), model, IDS % 16)


def test_what_is_refused(tmp_path):
    train(tmp_path)
    tuned, out = tmp_path / "tuned", tmp_path / "out"
    with pytest.raises(FileExistsError, match="exists already"):
        moe_gg.export(tuned, tmp_path / "base")
    with pytest.raises(ValueError, match="experts needs merge"):
        moe_gg.export(tuned, out, experts="mxfp4")
    with pytest.raises(ValueError, match="no adapter's folder"):
        moe_gg.export(tmp_path / "base", out)
    file = shutil.copytree(tuned, tmp_path / "other") / "adapter_model.safetensors"
    save_file({key.replace(".1.", ".7."): t for key, t in load_file(file).items()}, file)
    with pytest.raises(ValueError, match="lacks .*layers.1.*lora_A"):
        moe_gg.export(file.parent, out)
    with pytest.raises(ValueError, match="no place for the adapter's .*layers.7"):
        moe_gg.from_pretrained(file.parent)
    edit_tensors(tmp_path / "base", lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match="nothing for model.norm.weight"):
        moe_gg.export(tuned, out)
    train(tmp_path, target_modules=["q_proj"], target_parameters=None, use_dora=True)
    with pytest.raises(ValueError, match="such as DoRA"):
        moe_gg.export(tuned, out, merge=True)
    assert not out.exists()
