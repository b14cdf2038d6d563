"""`moe-gg train`: it learns, resumes exactly, and refuses bad input in one line."""

import functools
import math
from pathlib import Path

import pytest
import tiny_run
import torch
import torch.distributed.checkpoint as dcp
from support import relative_error
from tiny_run import TEXT, arguments, saved, train

from moe_gg.cli import main
from moe_gg.cli.text_files import read_text
from moe_gg.cli.train.config import Config
from moe_gg.cli.train.corpus import Corpus
from moe_gg.cli.train.model import ByteModel
from moe_gg.cli.train.trainer import Trainer
from moe_gg.recipe import PRESETS, Recipe

RECIPES = Path(__file__).parents[2] / "recipes"
EXPERTS = "model.blocks.0.moe.experts.down_proj"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def refusal(tmp_path, capsys):
    return functools.partial(tiny_run.refusal, capsys, tmp_path)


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

    def save_then_stop(state, save=dcp.save, **where):
        save(state, **where)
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
        ({"model": {"top_k": 1}}, ["top_k = 1", "renormalize = false under [model.routing]"]),
        ({"model": {"routing.renormalize": "no"}}, ["renormalize must be true or false"]),
        ({"model": {"routing.bias_rate": 1e300}}, ["bias_rate is too large"]),
        ({"model": {"layers": 10**9}}, ["model.layers must be at most 1024"]),
        ({"model": {"num_experts": 2**24, "hidden_dim": 2**24}}, ["out of memory"]),
        ({"train": {"batch_size": 10**16}}, ["train.batch_size must be at most"]),
        ({"train": {"learning_rate": 10**400}}, ["train.learning_rate is too large"]),
        ({"train": {"wgrad": "bf16"}}, ["[train]", "'wgrad'"]),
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
    with pytest.raises(ValueError, match="run.toml: the file is empty"):
        Config.load(tmp_path / "run.toml")


def test_a_recipe_in_place_of_the_config_gets_a_hint(capsys):
    assert main(["train", "fp8"]) == 2
    assert "pass --recipe fp8" in capsys.readouterr().err


def test_unreadable_data_is_named(tmp_path, refusal):
    assert "missing.txt" in refusal("--data", str(tmp_path / "missing.txt"))
    assert "is a device" in refusal("--data", "/dev/null")
    (tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16")
    assert "wide.txt as UTF-8" in refusal("--data", str(tmp_path / "wide.txt"))


def test_files_saved_on_windows_read_the_same(tmp_path):
    clean = (RECIPES / "h100.toml").read_text()
    path = tmp_path / "h100.toml"
    path.write_text(clean, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / ".DS_Store").write_bytes(b"\xff\x00")
    assert Config.load(path) == Config.load(RECIPES / "h100.toml")
    assert read_text([path]) == read_text([tmp_path]) == clean.encode()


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


@pytest.mark.parametrize("renormalize", [False, True])
def test_one_expert_a_token_trains_once_renormalize_is_given(tmp_path, renormalize):
    run = train(tmp_path, "--steps", "1", model={"top_k": 1, "routing.renormalize": renormalize})
    assert run["settings"]["model.routing"]["renormalize"] is renormalize


def test_a_recipe_file_brings_its_bf16_layers_and_nothing_is_dropped(tmp_path, refusal):
    path = tmp_path / "recipe.toml"
    # The first release's recipe files spell out this default.
    path.write_text('[precision]\npreset = "fp8"\n[model]\nbf16_layers = [2]\n[train]\nsteps = 300')
    run = train(tmp_path / "run", "--recipe", str(path), model={"layers": 3}, train={"steps": 1})
    assert [line[:22] for line in run["paths"]] == ["layers 0, 1: recipe fp", "layers 2: recipe bf16,"]
    assert "its model.bf16_layers" in refusal("--recipe", str(path), model={"layers": 3, "bf16_layers": [0]})
    path.write_text('[precision]\npreset = "fp8"\n[train]\nlearning_rate = 0.5')
    assert "would not apply its train.learning_rate" in refusal("--recipe", str(path))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "--recipe", ""], "after --recipe is empty"),
        (["train", "--out="], "after --out= is empty"),
        (["parity", ""], "after parity is empty"),
        (["bench", "--json", ""], "after --json is empty"),
        (["roofline", "--plot", ""], "after --plot is empty"),
        (["train", "--steps", "many"], "--steps: invalid int value"),
    ],
)
def test_a_malformed_command_line_gets_one_line(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
