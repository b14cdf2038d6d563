"""The configs in recipes/finetune train and fit their GPUs, and a model that fits no format is refused."""

import argparse
import functools
import re
import tempfile
from pathlib import Path

import pytest
import torch

pytest.importorskip("trl")
import tiny_chat  # noqa: E402
import transformers  # noqa: E402

from moe_gg.cli import main  # noqa: E402
from moe_gg.cli.finetune import config, memory, model  # noqa: E402

RECIPES = Path(__file__).parents[2] / "recipes/finetune"
_MXFP4 = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
SHAPES = {
    "Qwen/Qwen3-30B-A3B": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
    "openai/gpt-oss-20b": _MXFP4 | {"num_hidden_layers": 24, "num_local_experts": 32},
    "openai/gpt-oss-120b": _MXFP4,
}
QWEN = ["Qwen/Qwen3-30B-A3B", "--batch", "4"]
SMALL, LARGE = 23.5, 79.2  # the GiB of cards that are sold as 24 and 80 GB


def parsed(*arguments):
    config.add_options(parser := argparse.ArgumentParser())
    return config.config_from(parser.parse_args([*map(str, arguments), "--data", "unread"]))


@functools.cache
def outline(name):
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**SHAPES[name]).save_pretrained(folder)
        return model.outline_of(folder)


def choice(gib, *arguments):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(memory, "capacity", lambda device: gib * 2**30)
        options = parsed(*arguments)
        return memory.choose_experts(outline(options.model), options, torch.device("cuda"))


@pytest.mark.parametrize(
    ("name", "gib", "said", "measured"),
    [
        ("qwen3-30b-24gb", SMALL, "rounded to nvfp4", 22.3),
        ("qwen3-30b-80gb", LARGE, "rounded to nvfp4", None),
        ("gpt-oss-20b", SMALL, "as stored, in mxfp4", None),
        ("gpt-oss-120b", LARGE, "as stored, in mxfp4", 70.5),
    ],
)
def test_a_recipe_fits_its_gpu(name, gib, said, measured):
    """`measured` is an H100's peak in GiB for such steps, with nearly every layer recomputed."""
    summary = choice(gib, RECIPES / f"{name}.toml").summary
    assert said in summary
    assert not measured or 0 < float(re.search(r"about (\S+) GiB", summary)[1]) - measured < 1


@pytest.mark.parametrize(("gib", "experts"), [(LARGE, None), (64, "fp8_128x128"), (39.5, "nvfp4")])
def test_the_most_accurate_format_that_fits_is_chosen(gib, experts):
    assert choice(gib, *QWEN).experts == experts


@pytest.mark.parametrize(("gib", "flags"), [(SMALL, ""), (LARGE, "--rank 0"), (39.5, "--experts bf16")])
def test_the_flags_that_a_refusal_offers_do_fit(gib, flags):
    with pytest.raises(ValueError, match=f"needs about .* and the GPU has {gib}") as refusal:
        choice(gib, *QWEN, *flags.split())
    offered = re.search("With (.*) it would need", str(refusal.value))[1]
    assert "--" in offered and choice(gib, *QWEN, *flags.split(), *offered.split())


def test_a_model_that_cannot_fit_is_refused_with_only_its_config_read(tmp_path, capsys):
    transformers.AutoConfig.for_model("mixtral", num_hidden_layers=1, vocab_size=2**30).save_pretrained(
        tmp_path
    )
    data = tiny_chat.write_lines(tmp_path / "a.jsonl", tiny_chat.conversations(2))
    assert main(["finetune", str(tmp_path), "--data", str(data)]) == 2
    assert "Even at the smallest settings" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("recipe", sorted(RECIPES.iterdir()), ids=lambda path: path.stem)
def test_a_recipe_trains_a_tiny_model_of_its_family(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    family = {"gra": "granitemoe", "qwe": "qwen3_moe", "gpt": "gpt_oss"}[recipe.name[:3]]
    folder, _, data, *_ = tiny_chat.save(tmp_path, family)
    (named := Path(parsed(recipe).model)).parent.mkdir()
    Path(folder).rename(named)
    # CI has no bitsandbytes.
    results = tiny_chat.finetune(tmp_path / "run", recipe, "--data", data, "--optimizer", "adamw")
    assert results["held_out"][-1][1] < results["held_out"][0][1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('model = "a"\nrnak = 8', "a key must be one of .* got 'rnak'"),
        ('model = "a"\nrank = "8"', "rank must be an integer"),
        ("rank = 8", "it names no model"),
        ("model = a", "Invalid value"),
    ],
)
def test_a_wrong_config_is_named(text, cause, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(ValueError, match=f"run.toml: {cause}"):
        parsed(tmp_path / "run.toml")


def test_a_flag_replaces_the_value_in_the_file(tmp_path):
    (tmp_path / "run.toml").write_text('model = "a"\nrank = 8\nheld-out = 0.5\nsteps = 9\ndata = ["b", "c"]')
    options = parsed(tmp_path / "run.toml", "--epochs", "2")
    assert options == config.Config("a", ("unread",), rank=8, held_out="0.5", epochs=2)
