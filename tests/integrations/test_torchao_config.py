"""`quantize_` with our config, and torchao's own weight wrappers."""

import copy

import pytest
import torch

import moe_gg

pytest.importorskip("torchao")
tiny_models = pytest.importorskip("tiny_models")

from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig, MXFP8TrainingRecipe  # noqa: E402
from torchao.quantization import quantize_  # noqa: E402

from moe_gg.integrations.torchao import MoETrainingConfig, experts_filter  # noqa: E402

IDS = torch.arange(3, 27).view(2, 12)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "dbrx"])
def test_quantize_is_swap(family):
    model = tiny_models.build(family)
    swapped, stock = copy.deepcopy(model), model(IDS).logits
    moe_gg.swap(swapped, "mxfp8")
    quantize_(model, MoETrainingConfig("mxfp8"), filter_fn=experts_filter)
    assert torch.equal(model(IDS).logits, swapped(IDS).logits) and not torch.equal(model(IDS).logits, stock)
    moe_gg.unswap(model)
    assert torch.equal(model(IDS).logits, stock)


def test_the_default_filter_is_refused():
    with pytest.raises(ValueError, match="filter_fn=experts_filter"):
        quantize_(tiny_models.build("qwen3_moe"), MoETrainingConfig("fp8"))


def test_a_model_without_stacked_experts_is_refused():
    listed = torch.nn.ModuleDict({"experts": torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4))})
    with pytest.raises(ValueError, match="nothing to swap in ModuleDict"):
        quantize_(listed, MoETrainingConfig("fp8"), filter_fn=experts_filter)


def test_a_narrowed_filter_swaps_its_part_and_watches_the_block():
    model = tiny_models.build("qwen3_moe")
    quantize_(model, MoETrainingConfig("fp8"), lambda m, name: experts_filter(m, name) and ".1." in name)
    first, second = (layer.mlp for layer in model.model.layers)
    assert "recipe=fp8" in repr(second) and "recipe" not in repr(first)
    second.forward = lambda x: x
    with pytest.raises(RuntimeError, match="did not run on it"):
        model(IDS)


def test_torchaos_wrappers_are_refused_before_or_after_the_swap():
    model = tiny_models.build("qwen3_moe")
    moe_gg.swap(model)
    config = MXFP8TrainingOpConfig.from_recipe(MXFP8TrainingRecipe.MXFP8_EMULATED_RCEIL)
    quantize_(model, config, filter_fn=lambda module, name: name.endswith(".experts"))
    with pytest.raises(TypeError, match="torchao's MXFP8"):
        model(IDS)
    with pytest.raises(ValueError, match="layers.0.mlp.experts: its weights are torchao's"):
        moe_gg.swap(model)
