"""Runs of release 0.1.0 resume. `stored/run` is what its `moe-gg train run.toml --data text.txt` wrote."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from tiny_run import results

from moe_gg.cli import main
from moe_gg.cli.train import settings
from moe_gg.cli.train.config import Config, TrainConfig
from moe_gg.recipe import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

COMMAND = ["train", "run.toml", "--data", "text.txt", "--device", "cpu", "--steps", "4"]
FOLDER = Path("runs/bf16-91200866")
# That release's own losses on resuming, and its hashes of the default config with a data checksum of 0.
LOSSES = [5.9217329025268555, 5.914287090301514, 5.908293724060059, 5.893189907073975]
DIGESTS = {
    "bf16": "7f28b9ff",
    "fp8": "3b63ccd9",
    "fp8_rowwise": "9aae6fc0",
    "fp8_tensorwise": "5bf97949",
    "mxfp8": "d23c9f5c",
    "mxfp4": "340ef61f",
    "nvfp4": "ba63cf7e",
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/run", tmp_path / "run"))


@pytest.mark.parametrize("flags", [[], ["--out", str(FOLDER)]])
def test_it_resumes_with_one_expert_a_token(stored, capsys, flags):
    first = results(FOLDER)
    assert main([*COMMAND, *flags]) == 0
    assert f"resumed from {FOLDER / 'step-2'}" in capsys.readouterr().out
    resumed = results(FOLDER)
    assert resumed["losses"] == pytest.approx(LOSSES, rel=1e-5)
    assert resumed["settings"] == first["settings"] and resumed["paths"][0] == first["paths"][0]
    assert os.listdir("runs") == [FOLDER.name]


def test_the_same_settings_start_no_new_run(stored, capsys):
    assert main([*COMMAND, "--out", "new"]) == 2
    assert "renormalize" in capsys.readouterr().err and not Path("new").exists()


def test_its_damage_is_found_too(stored, capsys):
    shard = FOLDER / "step-2/__0_0.distcp"
    content = bytearray(shard.read_bytes())
    content[1500] ^= 1
    shard.write_bytes(content)
    assert main(COMMAND) == 2
    assert "model.embedding.weight in __0_0.distcp is not intact" in capsys.readouterr().err


@pytest.mark.parametrize("name", DIGESTS)
def test_folders_keep_their_names(name):
    assert settings.digest(settings.settings_of(Config(PRESETS[name]), 0)) == DIGESTS[name]


def test_an_fp8_run_goes_on_whatever_blocks_its_weight_gradient_had():
    recipe = PRESETS["fp8"]
    earlier = replace(recipe, wgrad=replace(recipe.wgrad, right=recipe.wgrad.left))
    ours, theirs, other = (settings.settings_of(Config(r), 0) for r in (recipe, earlier, PRESETS["mxfp8"]))
    assert ours != theirs and settings.digest(theirs) == DIGESTS["fp8"]
    assert not settings.differences(ours, theirs) and settings.differences(ours, other) == ["precision"]


def test_a_later_option_counts_only_away_from_its_default(monkeypatch):
    @dataclass(frozen=True)
    class Later(TrainConfig):
        amsgrad: bool = False

    before, config = settings.settings_of(Config(), 0), Config(train=Later())
    monkeypatch.setattr(settings, "Config", lambda: config)
    assert settings.digest(settings.settings_of(config, 0)) == DIGESTS["bf16"]
    changed = settings.settings_of(replace(config, train=Later(amsgrad=True)), 0)
    assert settings.digest(changed) != DIGESTS["bf16"]
    assert settings.differences(changed, before) == ["train.amsgrad"]
    assert not settings.differences(before | {"train.amsgrad": False}, before)
