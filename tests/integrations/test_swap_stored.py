"""Swapped and packed models as earlier releases stored them, with transformers 5.17 and peft 0.22."""

import pickle
from pathlib import Path

import pytest
import torch
from support import relative_error

import moe_gg

transformers = pytest.importorskip("transformers")
STORED = Path(__file__).parents[1] / "stored"
pickled = pytest.mark.skipif(
    not transformers.__version__.startswith("5.17."), reason="the pickles hold that version's classes"
)
FAMILIES = [
    "interface",
    "by_name",
    "biased",
    "llama4",
    "longcat",
    "aria",
    "jetmoe",
    "dbrx",
    "plain",
    "moe_gg",
]


@pickled
@pytest.mark.parametrize(
    ("file", "family"),
    [("swapped.pt", each) for each in FAMILIES]
    + [("swapped_2.pt", each) for each in ("interface", "llama4", "dbrx")],
)
def test_a_released_pickle_computes_the_same_and_can_be_swapped_again(file, family):
    stored = torch.load(STORED / file, weights_only=False)[family]
    module = stored["module"]

    def run():
        out = module(*stored["inputs"])
        return out if isinstance(out, torch.Tensor) else out[0]

    assert relative_error(run(), stored["swapped"]) < 1e-5
    moe_gg.swap(module)
    assert relative_error(run(), stored["stock"]) < 1e-5
    moe_gg.unswap(module)
    assert relative_error(run(), stored["stock"]) < 1e-5
    assert family == "moe_gg" or b"moe_gg.integrations" not in pickle.dumps(module)


@pytest.fixture(scope="module")
def released():
    return torch.load(STORED / "packed_results.pt")


def test_a_packed_checkpoint_and_its_state_dict_open(released):
    model = moe_gg.from_pretrained(STORED / "packed")
    assert relative_error(model(released["ids"]).logits, released["logits"]) < 1e-5
    other = transformers.AutoModelForCausalLM.from_config(model.config)
    moe_gg.swap(other, experts="nvfp4")
    other.load_state_dict(released["state_dict"])
    assert relative_error(other(released["ids"]).logits, released["logits"]) < 1e-5


@pickled
def test_a_pickle_of_packed_experts_under_peft_opens(released):
    pytest.importorskip("peft")
    model = torch.load(STORED / "adapted.pt", weights_only=False)["model"]
    for each in model, pickle.loads(pickle.dumps(model)):
        assert relative_error(each(released["ids"]).logits, released["adapted_logits"]) < 1e-5
    with model.disable_adapter():
        assert relative_error(model(released["ids"]).logits, released["logits"]) < 1e-5
    with pytest.raises(ValueError, match="cannot merge"):
        model.merge_and_unload()
    assert moe_gg.parity(model, lambda model: model(released["ids"], labels=released["ids"]).loss).holds
    moe_gg.swap(model, experts="bf16")
    assert relative_error(model.merge_and_unload()(released["ids"]).logits, released["adapted_logits"]) < 1e-5


@pickled
def test_a_pickle_of_a_layer_under_peft_opens(released):
    pytest.importorskip("peft")
    layer = torch.load(STORED / "adapted.pt", weights_only=False)["layer"]
    assert relative_error(layer(released["x"]), released["layer_output"]) < 1e-5
    moe_gg.unswap(layer)
    assert relative_error(layer(released["x"]), released["unswapped_layer_output"]) < 1e-5
