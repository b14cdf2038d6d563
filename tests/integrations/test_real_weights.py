"""`swap` and `parity` on the first layers of a published model, which is downloaded once (2.7 GB)."""

import argparse

import pytest
import torch
from parity_faults import with_fault
from support import relative_error

import moe_gg
from moe_gg.integrations.parity.parity import Reference
from moe_gg.recipe import PRESETS

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY = 2048  # of the output, whose 49,155 rows would take most of the time


def load():
    model = transformers.AutoModel.from_pretrained(
        NAME, dtype=torch.float32, num_hidden_layers=2, experts_implementation="eager"
    )
    model.embed_tokens.requires_grad_(False)
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(argparse.__doc__)["input_ids"][:128]
    tokens = torch.tensor([ids])

    def logits_of(model):
        hidden = model(tokens, use_cache=False).last_hidden_state[0]
        return hidden @ model.embed_tokens.weight[:VOCABULARY].T / model.config.logits_scaling

    return (
        model,
        logits_of,
        lambda logits: torch.nn.functional.cross_entropy(logits[:-1], tokens[0, 1:] % VOCABULARY),
    )


def keep_first_experts(model, count):
    """One layer with a few of its experts, since casting takes a CPU seconds for each 50M weights."""
    del model.layers[1:]
    block = model.layers[0].block_sparse_moe
    for weight in block.parameters():
        weight.data, weight.grad = weight.data[:count].clone(), None
    block.experts.num_experts = count


def test_a_published_model_swaps_exactly_and_parity_tells_recipes_from_faults(monkeypatch):
    """One test, so that one process loads the model."""
    model, logits_of, loss_from = load()

    def results():
        model.zero_grad()
        loss_from(logits := logits_of(model)).backward()
        return [logits, *(each.grad for each in model.parameters() if each.requires_grad)]

    want = results()
    assert len(moe_gg.swap(model, "bf16").layers) == 2
    assert max(relative_error(*pair) for pair in zip(results(), want, strict=True)) < 1e-4
    del want

    keep_first_experts(model, 10)
    reference = Reference(model, lambda model: loss_from(logits_of(model)))
    for name, recipe in PRESETS.items():
        report = reference.compare(recipe)
        assert report.holds, report
        assert name == "bf16" or report.layers[0].gradients["down_proj"] > 0.01, "nothing was cast"
    for fault in "exchanged_experts", "weight_gradient":
        with monkeypatch.context() as patches:
            with_fault(patches, fault)
            assert (
                not reference.compare(PRESETS["bf16"]).holds and not reference.compare(PRESETS["fp8"]).holds
            )
