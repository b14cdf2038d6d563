"""A damaged or unexpected file gets one line with its name and the cause, and status 2 from a command."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import moe_gg
from moe_gg.cli import main

tiny_models = pytest.importorskip("tiny_models")
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
SHARD = "model-00002-of-*.safetensors"


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("intact")
    tiny_models.build("qwen3_moe").save_pretrained(folder, max_shard_size="200KB")
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(folder)
    (folder / "text.txt").write_text("experts take turns, " * 9)
    return folder


@pytest.fixture
def folder(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "model")


def cut(file):
    file.write_bytes(file.read_bytes()[:-50])


def holding(text):
    return lambda file: file.write_text(text)


def with_entries(**entries):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def without_tokenizer(file):
    for each in file.parent.glob("tokenizer*"):
        each.unlink()


def of_a_smaller_model(file):
    tiny_models.build("qwen3_moe", vocab_size=64).save_pretrained(file.parent, max_shard_size="200KB")


def finetune(folder):
    pytest.importorskip("trl")
    return main(["finetune", str(folder), "--data", str(folder / "text.txt"), "--out", str(folder / "out")])


def parity(folder):
    return main(["parity", "--model", str(folder), "--data", str(folder / "text.txt"), "--recipe", "bf16"])


FAULTS = {
    "cut shard": (SHARD, cut, "cut short"),
    "empty shard": (SHARD, holding(""), "cut short"),
    "absent shard": (SHARD, Path.unlink, "No such file"),
    "unfetched shard": (SHARD, holding(POINTER), "git lfs pull"),
    "cut index": ("*.index.json", cut, "cut short"),
    "cut config": ("config.json", cut, "JSON"),
    "quoted number": ("config.json", with_entries(vocab_size="128"), "vocab_size"),
    "wrong type": ("config.json", with_entries(quantization_config={"quantization": 3}), "wrong type"),
    "cut tokenizer": ("tokenizer.json", cut, "cut short"),
    "unfetched tokenizer": ("tokenizer.json", holding(POINTER), "git lfs pull"),
    "no tokenizer": ("tokenizer.json", without_tokenizer, "has no"),
    "another's tokenizer": ("config.json", of_a_smaller_model, "vocabulary of 64"),
    "records": ("text.txt", holding('{"text": "experts take turns"}\n' * 9), "JSON records"),
    "unfetched text": ("text.txt", holding(POINTER), "git lfs pull"),
}


@pytest.mark.parametrize("command", [parity, finetune])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_command_names_the_file_and_the_cause(fault, command, folder, capsys):
    pattern, damage, cause = FAULTS[fault]
    (file,) = folder.glob(pattern)
    damage(file)
    assert command(folder) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith(f"moe-gg {command.__name__}: ") and file.name in line and cause in line, line


def test_a_shard_is_named_while_packing_too(folder):
    cut(file := next(folder.glob(SHARD)))
    with pytest.raises(ValueError, match=f"{file.name} is cut short"):
        moe_gg.from_pretrained(folder, experts="nvfp4")


@pytest.mark.parametrize("damage", [cut, holding(""), holding(POINTER)], ids=["cut", "empty", "unfetched"])
def test_pickled_weights_are_named_only_if_they_are_the_cause(damage, folder):
    torch.save(tiny_models.build("qwen3_moe").state_dict(), file := folder / "pytorch_model.bin")
    damage(file)
    next(folder.glob(SHARD)).unlink()
    with pytest.raises(FileNotFoundError, match="model-00002"):
        moe_gg.from_pretrained(folder)
    with pytest.raises(ValueError, match="pytorch_model.bin is (cut short|a git-lfs pointer)"):
        moe_gg.from_pretrained(folder, use_safetensors=False)


@pytest.mark.parametrize("spec", ["nvfp4", None, 4])
def test_a_wrong_format_in_a_saved_config_is_named(spec, folder):
    stored = {"load_with": "moe_gg.from_pretrained", "formats": {"down_proj": spec}}
    with_entries(quantization_config=stored)(folder / "config.json")
    with pytest.raises(ValueError, match=f"config.json gives down_proj the unknown format {spec!r}"):
        moe_gg.from_pretrained(folder)
