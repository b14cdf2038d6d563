"""Swapped modules as version 0.1 pickled them, with transformers 5.17: one for each adapter, in fp8."""

from pathlib import Path

import pytest
import torch
from support import relative_error

import moe_gg

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(
    not transformers.__version__.startswith("5.17."), reason="the pickles hold that version's classes"
)
ADAPTERS = [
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


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_released_pickle_computes_the_same_and_can_be_swapped_again(adapter):
    stored = torch.load(Path(__file__).parents[1] / "stored" / "swapped.pt", weights_only=False)[adapter]
    module = stored["module"]

    def run():
        out = module(*stored["inputs"])
        return out if isinstance(out, torch.Tensor) else out[0]

    assert relative_error(run(), stored["swapped"]) < 1e-5
    moe_gg.swap(module)
    assert relative_error(run(), stored["stock"]) < 1e-5
    moe_gg.unswap(module)
    assert relative_error(run(), stored["stock"]) < 1e-5
