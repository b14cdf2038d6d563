"""`moe-gg sample` opens what `moe-gg train` has trained."""

import json
import shutil
from pathlib import Path

import torch
from tiny_run import arguments, contents, saved

from moe_gg.cli import main, sample
from moe_gg.cli.train.config import Config
from moe_gg.cli.train.settings import config_of, settings_of

ROOT = Path(__file__).parents[2]
(STORED,) = (ROOT / "tests/stored/run/runs").iterdir()
LINE = "the café of experts\n"


def printed(capsys, *words):
    capsys.readouterr()
    assert main(["sample", *map(str, words)]) == 0
    return capsys.readouterr().out


def test_a_run_recites_what_it_has_learnt(tmp_path, capsys):
    train = {"steps": 40, "learning_rate": 0.02, "eval_every": 40}
    words = arguments(tmp_path, model={"layers": 1}, train=train)
    (tmp_path / "text.txt").write_text(LINE * 100, encoding="utf-8")
    assert main(["train", *words, "--out", str(tmp_path / "run")]) == 0
    before = contents(tmp_path)
    text = printed(capsys, tmp_path / "run", "--prompt", "the c", "--temperature", 0, "--length", 37)
    assert text == 2 * LINE + "\n" and contents(tmp_path) == before


def test_a_stored_run_opens_and_a_seed_repeats(capsys):
    weights = sample.load(STORED, torch.device("cpu"), "auto")[0].state_dict()
    stored = saved(STORED)
    assert all(torch.equal(weight, stored[f"model.{name}"]) for name, weight in weights.items())
    texts = [printed(capsys, path, "--length", 20) for path in (STORED, STORED / "step-2")]
    assert texts[0] == texts[1] != printed(capsys, STORED, "--length", 20, "--seed", 1)
    assert texts[0].replace("\n", "").replace("\t", "").isprintable()


def test_settings_give_back_the_model_and_its_recipe(tmp_path):
    model = {"bf16_layers": [-1], "routing.score": "sigmoid", "routing.capacity_factor": 1.5, "top_k": 3}
    config = Config.load(Path(arguments(tmp_path, precision={"preset": "nvfp4"}, model=model)[0]))
    again = config_of(json.loads(json.dumps(settings_of(config, 0))))
    assert (again.model, again.precision, again.train.sequence_length) == (config.model, config.precision, 16)


def test_bad_input_is_refused_in_one_line(tmp_path, capsys):
    damaged = shutil.copytree(STORED, tmp_path / "damaged")
    (damaged / "step-2/__0_0.distcp").write_bytes(b"")
    for words, cause in [
        ([tmp_path / "absent"], "is not a folder"),
        ([tmp_path], "holds no checkpoint"),
        ([damaged], "is not intact"),
        ([STORED, "--length", 0], "--length"),
        ([STORED, "--temperature", "nan"], "--temperature"),
        ([STORED, "--seed", -1], "--seed"),
    ]:
        assert main(["sample", *map(str, words)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line and "--out" not in line


def test_a_checkpoint_may_be_copied_under_another_name(tmp_path, capsys):
    best = shutil.copytree(STORED / "step-2", tmp_path / "best")
    assert printed(capsys, best, "--length", 20) == printed(capsys, STORED, "--length", 20)
