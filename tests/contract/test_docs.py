"""The manual's short examples give right results, and the headings and files that it names exist."""

import re
from pathlib import Path

import pytest
import torch
from support import relative_error

import moe_gg
from moe_gg import reference

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def example(page, index):
    """Runs one Python block of a page, and returns its variables."""
    names = {"torch": torch, "moe_gg": moe_gg}
    exec(re.findall(r"^```python\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)[index], names)
    return names


def test_the_operators_examples():
    static, dynamic, jagged = (example("docs/operators.md", index) for index in range(3))
    rows, offsets = torch.tensor([100, 0, 128]), torch.tensor([0, 5, 25])
    for got, want in [
        (static["y1"], static["xs"][1] @ static["ws"][1].T),
        (dynamic["y"], reference.grouped_gemm_dynamic(dynamic["x"], dynamic["w"], rows)),
        (jagged["out"], reference.batched_dense_vec_jagged_2d_mul(jagged["v"], jagged["a"], offsets)),
    ]:
        assert relative_error(got, want) < 1e-5


def test_the_routing_example_moves_the_bias_once(capsys):
    bias = example("docs/routing.md", 0)["layer"].router.selection_bias
    assert bias.abs().max().item() == pytest.approx(1e-3) and "sequence_loss=1." in capsys.readouterr().out


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_headings():
    links = [(p, *link) for p in PAGES for link in re.findall(r"\]\(([\w./]*)#([^)]+)\)", read(p))]
    lost = [link for link in links if link[2] not in anchors(link[0].parent / (link[1] or link[0].name))]
    assert len(links) > 20 and lost == []


def test_the_architecture_names_files_that_exist():
    files = [path.as_posix() for folder in ("moe_gg", "tests") for path in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"[\w/]+\.py\b", read("docs/architecture.md")))
    lost = [name for name in named if not any(file.endswith(f"/{name}") for file in files)]
    assert len(named) > 20 and lost == []
