"""A `state_dict` and pickles as the first release wrote them, with that release's results beside them."""

from pathlib import Path

import pytest
import torch
from support import relative_error

import moe_gg

STORED = Path(__file__).parents[1] / "stored"
EXPECTED = torch.load(STORED / "layer_results.pt")


def assert_as_released(layer, results):
    out = layer(EXPECTED["x"])
    out.square().sum().backward()
    assert (
        relative_error(out, results[0]) < 1e-5 and relative_error(layer.router.weight.grad, results[1]) < 1e-4
    )


def test_a_state_dict_loads():
    routing = moe_gg.RoutingConfig("sigmoid", groups=2, top_groups=2, balance_loss=0.01)
    layer = moe_gg.MoE(16, 8, 4, 2, bias=True, shared_hidden_dim=8, routing=routing, recipe="fp8")
    layer.load_state_dict(torch.load(STORED / "layer_state.pt"))
    moe_gg.set_aux_loss_scale(layer, 0.5)
    assert_as_released(layer, EXPECTED["results"][0])


def test_pickled_layers_keep_their_results_counts_and_loss_scale():
    scaled, top_1 = layers = torch.load(STORED / "layers.pt", weights_only=False)
    assert moe_gg.routing_stats(scaled)[""].load.sum() == 12 and scaled.recipe.name == "fp8"
    with pytest.raises(RuntimeError, match="set_aux_loss_scale"):
        top_1(EXPECTED["x"])
    moe_gg.set_aux_loss_scale(top_1, 1)
    for layer, results in zip(layers, EXPECTED["results"], strict=True):
        assert_as_released(layer.double().float(), results)
