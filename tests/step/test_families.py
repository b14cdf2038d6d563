"""A compiled model of each family gives its eager self's loss, logits and gradients."""

import pytest

tiny_models = pytest.importorskip("tiny_models")
from batches import LAYOUTS, assert_same, batch, pair  # noqa: E402

WINDOWED = {"gpt_oss", "gemma4_text", "mixtral"}
STOCK_ATTENTION = {"qwen3_next", "qwen3_5_moe_text", "deepseek_v4", "minimax", "jamba", "nemotron_h"}
STOCK_ATTENTION |= {"lfm2_moe", "llama4_text"}


def build(family, device, **options):
    eager, ours, report = pair(
        family, device, sizes={"sliding_window": 12} if family in WINDOWED else {}, **options
    )
    training = family != "phimoe"  # whose router samples in training
    return eager.train(training), ours.train(training), report


@pytest.mark.slow_except("qwen3_moe", "gpt_oss", "granitemoe")
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_every_layout_with_nothing_traced(family, device):
    """All but Dynamo's part, which takes ten times as long."""
    eager, ours, report = build(family, device, disable=True)
    assert report.attention.startswith("as stock") == (family in STOCK_ATTENTION), report
    assert not report.loss.startswith("as stock")
    for layout in LAYOUTS:
        assert_same(ours, eager, batch(layout, device))


@pytest.mark.slow
@pytest.mark.gpu_except("gpt_oss", "deepseek_v3")
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_traced(family, device):
    eager, ours, report = build(family, device)
    for layout in "right", "left", "packed":
        assert_same(ours, eager, batch(layout, device))
    assert "does not compile" not in report.layers, report
