"""The examples for a script of one's own, in docs/training.md."""

import re
from pathlib import Path

import pytest
import torch
from support import relative_error

PAGE = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
SECTION = PAGE.partition("## In your own script")[2].partition("\n## ")[0]
EXAMPLES = re.findall(r"^```python\n(.*?)^```", SECTION, re.DOTALL | re.MULTILINE)


def run(count, **names):
    for example in EXAMPLES[:count]:
        exec(example, names)
    return names


def test_the_initialisation_reaches_every_matrix():
    deviations = [weight.std().item() for weight in run(1)["model"].parameters()]
    assert deviations == pytest.approx([0.02, 0.02, 0.01] * 2, rel=0.1)


def test_muon_moves_each_matrix_as_it_would_move_it_alone():
    names = run(2)
    model, experts, x = names["model"], names["layers"][1].experts, torch.randn(128, 64)
    parts = [(experts.gate_up_proj, (3, slice(32))), (experts.gate_up_proj, (5, slice(32, 64)))]
    parts.append((experts.down_proj, 6))
    start = [stack.detach()[at].clone() for stack, at in parts]
    alone = [matrix.clone() for matrix in start]
    muon = torch.optim.Muon(alone, lr=1e-3, adjust_lr_fn="match_rms_adamw")
    for _ in range(2):
        loss = 1e6 * (model(x) - x).square().mean()
        for matrix, (stack, at) in zip(alone, parts, strict=True):
            matrix.grad = torch.autograd.grad(loss, stack, retain_graph=True)[0][at]
        muon.step()
        names["step"](loss)
    for before, want, (stack, at) in zip(start, alone, parts, strict=True):
        assert (want != before).any() and relative_error(stack[at] - before, want - before) < 1e-3


def test_the_bias_stops_where_its_rate_becomes_zero():
    biases = torch.stack([layer.router.selection_bias for layer in run(3)["layers"]])
    assert biases.abs().max().item() == pytest.approx(3e-3)
