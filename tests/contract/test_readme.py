"""The README's examples give right results, its test command is CI's, and the docs' links lead to files."""

import re
from pathlib import Path

import pytest
import torch
from support import relative_error

from moe_gg import reference

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


def test_examples_give_right_results(capsys):
    pytest.importorskip("transformers")
    names = {}
    for block in blocks("python"):
        exec(block, names)

    x, layer, tokens = names["x"].flatten(0, 1), names["layer"], names["tokens"]
    weights = layer.experts.gate_up_proj.float(), layer.experts.down_proj.float()
    want = reference.moe_experts(x.float(), *layer.router(x), *weights)
    assert relative_error(names["y"].flatten(0, 1), want) < 0.01
    assert 0.02 < relative_error(names["fp8_y"].flatten(0, 1), want) < 0.1
    assert all(parameter.grad.any() for parameter in layer.parameters())

    assert "swapped 2 of 2" in capsys.readouterr().out
    assert all(parameter.grad.any() for parameter in names["model"].parameters())

    sizes = torch.tensor([30, 0, 70], device=tokens.device)
    want = reference.grouped_gemm(names["rows"].float(), names["weights"].float(), sizes=sizes)
    assert relative_error(names["out"], want) < 0.01


def test_the_test_command_is_that_of_ci():
    (block,) = (block for block in blocks("bash") if "-m venv" in block and "pytest" in block)
    steps = [step.strip("\\ ") for step in re.split("&&|\n", block.replace(".venv/bin/", ""))]
    installs = [step for step in steps if step.startswith("pip install")][-2:]
    assert len(installs) == 2 and all("-c .ci/constraints.txt" in step for step in installs)
    tests = next(step for step in steps if "-m pytest" in step)
    assert tests in (ROOT / ".ci/run").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))])
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", (ROOT / page).read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / page).parent.joinpath(target).exists()] == []
