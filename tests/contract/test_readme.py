"""The README's examples give right results, its test command is CI's, and the docs' links lead to files."""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from support import relative_error

from moe_gg import reference

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PUBLISHED = "ibm-granite/granite-3.1-1b-a400m-instruct"


def blocks(language, page=README):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_examples(tmp_path, monkeypatch):
    """Runs a page's Python in a folder where the published model's name leads to a tiny one of its family."""
    pytest.importorskip("peft")
    tiny_models = pytest.importorskip("tiny_models")
    monkeypatch.chdir(tmp_path)
    tiny_models.build("granitemoe", vocab_size=256).save_pretrained(PUBLISHED)

    def run(page):
        names = {}
        for block in blocks("python", page):
            exec(block, names)
        return names

    return run


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_examples_give_right_results(run_examples, capsys):
    names = run_examples(README)

    x, layer, tokens = names["x"].flatten(0, 1), names["layer"], names["tokens"]
    weights = layer.experts.gate_up_proj.float(), layer.experts.down_proj.float()
    want = reference.moe_experts(x.float(), *layer.router(x), *weights)
    assert relative_error(names["y"].flatten(0, 1), want) < 0.01
    assert 0.02 < relative_error(names["fp8_y"].flatten(0, 1), want) < 0.1
    assert all(parameter.grad.any() for parameter in layer.parameters())

    assert "swapped 2 of 2" in capsys.readouterr().out
    assert all(parameter.grad.any() for parameter in names["model"].parameters())

    tuned = dict(names["tuned"].named_parameters())
    assert {p.dtype for name, p in tuned.items() if name.endswith("down_proj")} == {torch.uint8}
    assert [p.grad.any() for name, p in tuned.items() if "lora_B" in name] == [True] * 6

    sizes = torch.tensor([30, 0, 70], device=tokens.device)
    want = reference.grouped_gemm(names["rows"].float(), names["weights"].float(), sizes=sizes)
    assert relative_error(names["out"], want) < 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_walk_through_fine_tuning_ends_in_the_trained_model(run_examples):
    import tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(PUBLISHED)
    Path("notes.txt").write_text("experts take turns\n" * 30)
    page = (ROOT / "docs/finetuning.md").read_text(encoding="utf-8")
    names = run_examples(page.replace("2e-4", "1e-2").replace("torch.bfloat16", "torch.float32"))

    trained, ids = names["model"].cpu().eval(), names["tokens"][None, :64]
    want, merged = trained(ids, labels=ids), AutoModelForCausalLM.from_pretrained("merged", use_kernels=False)
    assert relative_error(merged(ids).logits, want.logits) < 1e-4
    with trained.disable_adapter():
        assert want.loss < 0.9 * trained(ids, labels=ids).loss


def test_the_test_command_is_that_of_ci():
    (block,) = (block for block in blocks("bash") if "-m venv" in block and "pytest" in block)
    steps = [step.strip("\\ ") for step in re.split("&&|\n", block.replace(".venv/bin/", ""))]
    installs = [step for step in steps if step.startswith("pip install")][-2:]
    assert len(installs) == 2 and all("-c .ci/constraints.txt" in step for step in installs)
    tests = next(step for step in steps if "-m pytest" in step)
    assert tests in (ROOT / ".ci/run").read_text(encoding="utf-8").splitlines()


def test_installing_keeps_the_triton_that_came_with_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lists = project["optional-dependencies"] | {"required": project["dependencies"]}
    assert [name for name, needs in lists.items() if "triton" in " ".join(needs)] == ["triton"]
    pins = dict(re.findall(r"^(torch|triton)==(.*)", (ROOT / ".ci/constraints.txt").read_text("utf-8"), re.M))
    assert pins == {"torch": "2.13.0", "triton": "3.7.1"}, "pin the Triton that this torch's wheel asks for"


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))])
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", (ROOT / page).read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / page).parent.joinpath(target).exists()] == []
