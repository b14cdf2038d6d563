"""The end-to-end test: a transformer trains alike with the fused layer and with the looped reference."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny_run import TEXT, arguments

from moe_gg import reference
from moe_gg.cli import main, parity
from moe_gg.cli.train.config import Config
from moe_gg.cli.train.corpus import Corpus
from moe_gg.layers.moe import Experts
from moe_gg.recipe import PRESETS

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.mark.slow_except("torch", "bf16", "fp8")
@pytest.mark.parametrize("name", PRESETS)
def test_each_recipe_trains_like_the_reference(name, backend, device):
    config = Config.load(RECIPES / f"{name}.toml")
    if backend == "triton" and device == "cpu":  # The interpreter takes seconds for each step.
        model = replace(config.model, layers=1, dim=64, hidden_dim=32, num_experts=2)
        train = replace(config.train, steps=2, batch_size=1, sequence_length=48, learning_rate=0.2)
    else:
        model, train = config.model, replace(config.train, steps=8, batch_size=4, warmup_steps=4)
    config = replace(config, model=model, train=train)
    corpus = Corpus(TEXT.encode(), config.train.sequence_length)
    result = parity.check(config, corpus, torch.device(device), backend)
    assert result.passed, result
    assert result.losses[-1][0] < 0.95 * result.losses[0][0]
    assert result.gradient_bound < 0.9, "zeros must miss it"
    if name != "bf16":
        assert result.gradients["blocks.0.moe.experts.down_proj"].error > 0.15 * result.noise, (
            "nothing was cast"
        )


def test_the_command_prints_both_curves_and_every_gradient(tmp_path, capsys):
    assert main(["parity", *arguments(tmp_path, model={"shared_hidden_dim": 16}), "--steps", "3"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("reference", "blocks.1.moe.router.weight", "parity holds"))


@pytest.mark.parametrize("factor", [1.0, 1.25])
def test_parity_holds_with_a_capacity(tmp_path, factor):
    assert (
        main(["parity", *arguments(tmp_path, model={"routing.capacity_factor": factor}), "--steps", "3"]) == 0
    )


def test_a_config_that_diverges_is_not_blamed_on_the_layer(tmp_path, capsys):
    assert main(["parity", *arguments(tmp_path, train={"learning_rate": 1e30}), "--steps", "3"]) == 2
    assert "lower train.learning_rate" in capsys.readouterr().err


FAULTS = {
    "swapped experts": lambda w: w.roll(1, 0),
    "no weight gradient": lambda w: w.detach() + 0 * w,
    "twice the weight gradient": lambda w: 2 * w - w.detach(),
    "half the weight gradient": lambda w: (w + w.detach()) / 2,
    "not a number": lambda w: w * torch.nan,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_layer_misses_even_the_widest_bound(tmp_path, monkeypatch, capsys, fault):
    def forward(self, x, ids, weights):
        w_up, w_down, _, _ = self.weights()
        return reference.moe_experts(x, ids, weights, w_up, FAULTS[fault](w_down))

    monkeypatch.setattr(Experts, "forward", forward)
    assert main(["parity", *arguments(tmp_path), "--recipe", "nvfp4", "--steps", "2"]) == 1
    assert "MISS" in capsys.readouterr().out
