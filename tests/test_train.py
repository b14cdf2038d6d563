"""`moe-gg train`: it learns, resumes exactly, and refuses bad input in one line."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import relative_error
from tiny_run import TEXT, arguments, saved, train

from moe_gg.cli import main
from moe_gg.cli.config import Config
from moe_gg.cli.corpus import Corpus, read_text
from moe_gg.cli.model import ByteModel
from moe_gg.cli.trainer import Trainer
from moe_gg.recipe import PRESETS, Recipe

RECIPES = Path(__file__).parents[1] / "recipes"
EXPERTS = "model.blocks.0.moe.experts.down_proj"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def refusal(tmp_path, capsys):
    def refused(*flags, **changes):
        assert main(["train", *arguments(tmp_path, **changes), "--out", str(tmp_path), *flags]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refused


def test_it_learns_and_reports(tmp_path, capsys):
    run = train(tmp_path, train={"steps": 40, "eval_every": 20, "learning_rate": 0.01})
    assert run["losses"][0] == pytest.approx(math.log(256), rel=0.1)
    assert run["evaluations"][-1]["held_out_loss"] < 3
    assert [sum(load) for load in run["evaluations"][-1]["expert_load"]] == [20 * 8 * 16 * 2] * 2
    output = capsys.readouterr().out
    assert all(part in output for part in ("held-out loss", "tokens/s", "expert load", run["paths"][0]))
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert saved(tmp_path)["model.blocks.0.moe.router.selection_bias"].abs().max() > 0


@pytest.mark.parametrize(("recipe", "cuda_graph"), [("bf16", False), ("nvfp4", True)])
def test_a_run_stopped_while_saving_resumes_exactly(tmp_path, monkeypatch, recipe, cuda_graph):
    changes = {"precision": {"preset": recipe}, "train": {"cuda_graph": cuda_graph}}
    whole = train(tmp_path / "whole", **changes)

    def save_then_stop(state, checkpoint_id, save=dcp.save):
        save(state, checkpoint_id=checkpoint_id)
        if list(stopped.glob("step-*")):
            raise KeyboardInterrupt

    stopped = tmp_path / "stopped"
    with monkeypatch.context() as patch:
        patch.setattr(dcp, "save", save_then_stop)
        assert main(["train", *arguments(stopped, **changes), "--out", str(stopped)]) == 130
    assert [path.name for path in stopped.glob("step-*")] == ["step-2"]
    assert train(stopped, **changes)["losses"] == whole["losses"]
    torch.testing.assert_close(saved(stopped), saved(tmp_path / "whole"), rtol=0, atol=0)


def test_a_finished_run_goes_on_only_when_given_more_steps(tmp_path):
    first = train(tmp_path, "--steps", "2")
    assert train(tmp_path, "--steps", "2") == first
    longer = train(tmp_path, "--steps", "3")
    assert len(longer["losses"]) == 3 and longer["losses"][:2] == first["losses"]


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(tmp_path, refusal):
    train(tmp_path, "--steps", "2")
    before = saved(tmp_path)
    assert "another precision, model.top_k" in refusal("--recipe", "FP8", model={"top_k": 1})
    torch.testing.assert_close(saved(tmp_path), before, rtol=0, atol=0)
    next(tmp_path.glob("step-2/*.distcp")).write_bytes(b"cut short")
    assert "could not load the checkpoint" in refusal()
    (tmp_path / "step-2/run.json").write_text(json.dumps({"format": 99}))
    assert "format 99" in refusal()


def test_a_diverged_run_saves_nothing(tmp_path, refusal):
    assert "lower train.learning_rate" in refusal(train={"learning_rate": 1e30})
    assert not list(tmp_path.glob("step-*"))


def test_frozen_experts_stay_as_they_were(tmp_path):
    train(tmp_path, "--freeze-experts", "--steps", "1")
    before = saved(tmp_path)
    train(tmp_path, "--freeze-experts", "--steps", "2")
    after = saved(tmp_path)
    assert torch.equal(before[EXPERTS], after[EXPERTS])
    assert not torch.equal(before["model.head.weight"], after["model.head.weight"])


def test_micro_batches_give_the_whole_batch_its_gradient(tmp_path):
    """The z loss is a mean over tokens, so it adds up only if its scale follows the accumulation."""

    def moments(micro_batches):
        model = {"routing.balance_loss": 0, "routing.z_loss": 1}
        config = Config.load(
            Path(arguments(tmp_path, model=model, train={"micro_batches": micro_batches})[0])
        )
        trainer = Trainer(config, Corpus(TEXT.encode(), 16), torch.device("cpu"), "torch")
        trainer.step(0)
        return [state["exp_avg"] for state in trainer.optimizer.state.values()]

    assert max(map(relative_error, moments(4), moments(1))) < 1e-5


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": {"experts": 4}}, ["'experts'", "num_experts"]),
        ({"model": {"routing.zloss": 1}}, ["'zloss'", "z_loss"]),
        ({"model": {"routing.score": "tanh"}}, ["tanh", "softmax"]),
        ({"model": {"activation": "swish"}}, ["swish", "swiglu"]),
        ({"model": {"dim": "32"}}, ["model.dim must be an integer"]),
        ({"model": {"heads": 3}}, ["(32)", "(3)"]),
        ({"model": {"top_k": 5}}, ["top_k=5", "4"]),
        ({"model": {"bf16_layers": [2]}}, ["bf16_layers", "-2 to 1"]),
        ({"model": {"bf16_layers": ["last"]}}, ["a list of integers"]),
        ({"precision": {"preset": "fp6"}}, ["fp6", "nvfp4"]),
        ({"train": {"steps": 0}}, ["train.steps must be positive"]),
        ({"train": {"steps": True}}, ["train.steps must be an integer"]),
        ({"train": {"STEPS": 3}}, ["train.steps is given twice"]),
        ({"train": {"micro_batches": 9}}, ["(8)", "(9)"]),
        ({"train": {"expert_parallel": 2}}, ["(2)", "torchrun"]),
        ({"train": {"sequence_length": 30_000}}, ["needs 60002"]),
    ],
)
def test_a_wrong_setting_is_named(refusal, changes, words):
    line = refusal(**changes)
    assert all(word in line for word in words), line


def test_an_empty_config_is_not_taken_for_the_defaults(tmp_path):
    (tmp_path / "run.toml").touch()
    with pytest.raises(ValueError, match="run.toml is empty"):
        Config.load(tmp_path / "run.toml")


def test_a_recipe_in_place_of_the_config_gets_a_hint(capsys):
    assert main(["train", "fp8"]) == 2
    assert "pass --recipe fp8" in capsys.readouterr().err


def test_unreadable_data_is_named(tmp_path, refusal):
    assert "missing.txt" in refusal("--data", str(tmp_path / "missing.txt"))
    (tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16")
    assert "wide.txt is not UTF-8" in refusal("--data", str(tmp_path / "wide.txt"))


def test_files_saved_on_windows_read_the_same(tmp_path):
    clean = (RECIPES / "h100.toml").read_text()
    path = tmp_path / "h100.toml"
    path.write_text(clean, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / ".DS_Store").write_bytes(b"\xff\x00")
    assert Config.load(path) == Config.load(RECIPES / "h100.toml")
    assert read_text(path) == read_text(tmp_path) == clean.encode()


def test_held_out_text_is_never_trained_on():
    corpus = Corpus(b"".join(bytes([index]) * 4 for index in range(100)), 3)
    trained, held_out = (set(w.flatten().tolist()) for w in (corpus.batch(0, 0, 5000), corpus.held_out(99)))
    assert len(held_out) == 5 and trained == set(range(100)) - held_out


@pytest.mark.parametrize("name", PRESETS)
def test_each_recipe_has_its_file(name):
    path = RECIPES / f"{name}.toml"
    assert Config.load(path).precision == Recipe.load(path) == PRESETS[name]


def test_chosen_layers_stay_in_bf16(tmp_path):
    path = arguments(tmp_path, precision={"preset": "FP8"}, model={"Layers": 3, "bf16_layers": [0, -1]})[0]
    layers = ByteModel(Config.load(Path(path)), "torch").moe_layers()
    assert [layer.experts.recipe.name for layer in layers] == ["bf16", "fp8", "bf16"]
