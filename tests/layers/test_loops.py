"""Loops that forget a call are stopped, and correct ones are not."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_gg
from moe_gg import MoE, RoutingConfig

CALLS = {
    "plain": lambda layer: layer,
    "reentrant": lambda layer: partial(checkpoint, layer, use_reentrant=True),
    "non_reentrant": lambda layer: partial(checkpoint, layer, use_reentrant=False),
    "compiled": lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
}
ZEROING = {
    "to_none": lambda layer: layer.zero_grad(),
    "in_place": lambda layer: layer.zero_grad(set_to_none=False),
    "through_data": lambda layer: [p.grad.data.zero_() for p in layer.parameters()],
}


@pytest.fixture
def x(device):
    torch.compiler.reset()
    return (torch.randn(12, 16, device=device) + 1).requires_grad_()


def make(device, **routing):
    return MoE(16, 8, 4, 2, routing=RoutingConfig(**routing), backend="torch", device=device)


@pytest.mark.slow_except("plain", "reentrant", "non_reentrant")
@pytest.mark.parametrize("call", CALLS)
def test_accumulation_needs_a_scale(call, x, device):
    layer = make(device, balance_loss=0.01)
    forward = CALLS[call](layer)
    forward(x).sum().backward()
    once = layer.router.weight.grad.clone()
    with pytest.raises(RuntimeError, match="accumulated.*set_aux_loss_scale"):
        forward(x).sum().backward()
    moe_gg.set_aux_loss_scale(layer, 1)
    with torch._dynamo.config.patch(error_on_recompile=True):
        forward(x).sum().backward()
    assert torch.equal(layer.router.weight.grad, 2 * once)


def test_accumulation_is_seen_in_a_pipelines_order_and_behind_a_frozen_router(x, device):
    model = nn.Sequential(nn.Linear(16, 16, device=device), make(device, z_loss=0.01).requires_grad_(False))
    first, second = (model(x).sum() for _ in range(2))
    first.backward()
    with pytest.raises(RuntimeError, match="set_aux_loss_scale"):
        second.backward()


@pytest.mark.parametrize("zeroing", ZEROING)
@pytest.mark.parametrize("call", ["plain", "reentrant", "non_reentrant"])
def test_one_backward_a_step_needs_no_scale(call, zeroing, x, device):
    """The layer is used twice in each pass, and the gradients are zeroed between forward and backward."""
    layer, gradients = make(device, balance_loss=0.01), []
    forward = CALLS[call](layer)
    for step in range(4):
        loss = forward(x + forward(x)).sum()
        if step:
            ZEROING[zeroing](layer)
        loss.backward()
        gradients.append(layer.router.weight.grad.clone())
    assert gradients[0].any() and torch.equal(gradients[0], gradients[-1])


@pytest.mark.parametrize("autocast", [False, True])
def test_fp16_needs_a_scale(autocast, x, device):
    layer = make(device, z_loss=0.01)
    layer, x = (layer, x) if autocast else (layer.half(), x.half())
    with torch.autocast(device, torch.float16, enabled=autocast):
        with pytest.raises(RuntimeError, match="fp16.*set_aux_loss_scale"):
            layer(x)
        evaluated = layer.eval()(x)
        moe_gg.set_aux_loss_scale(layer, 1)
        assert torch.equal(copy.deepcopy(layer).train()(x), evaluated)


def train(layer, forward, x, micro_batches, after_step):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01, fused=True)
    for _ in range(10):
        for _ in range(micro_batches):
            forward(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(layer)


@pytest.mark.slow_except("plain", "reentrant", "non_reentrant")
@pytest.mark.parametrize("call", CALLS)
def test_a_bias_rate_needs_update_balance(call, x, device):
    layer = make(device, bias_rate=0.01)
    forward = CALLS[call](layer)
    with pytest.raises(RuntimeError, match="bias_rate.*update_balance"):
        train(layer, forward, x, 1, lambda _: None)
    moe_gg.update_balance(layer)
    with torch._dynamo.config.patch(error_on_recompile=True):
        train(layer, forward, x, 1, moe_gg.update_balance)
    assert layer.router.selection_bias.any()


def test_long_accumulation_and_loading_are_not_taken_for_steps(x, device):
    layer = make(device, bias_rate=0.01)
    layer(x).sum().backward()
    layer.load_state_dict(make(device).state_dict())
    train(layer, layer, x, 20, moe_gg.update_balance)
    assert layer.router.selection_bias.any()


def test_data_parallel_is_refused_where_it_would_lose_the_counts():
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        make("cpu", bias_rate=0.01).router._replicate_for_data_parallel()
