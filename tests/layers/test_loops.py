"""Loops that forget a call are stopped, and correct ones are not."""

import copy
from functools import partial

import pytest
import torch
from support import relative_error
from torch.utils.checkpoint import checkpoint

import moe_gg
from moe_gg import MoE, RoutingConfig

CALLS = {
    "plain": lambda layer: layer,
    "reentrant": lambda layer: partial(checkpoint, layer, use_reentrant=True),
    "non_reentrant": lambda layer: partial(checkpoint, layer, use_reentrant=False),
    "compiled": lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
}


@pytest.fixture
def x(device):
    torch.compiler.reset()
    return (torch.randn(12, 16, device=device) + 1).requires_grad_()


def make(device, **routing):
    return MoE(16, 8, 4, 2, routing=RoutingConfig(**routing), backend="torch", device=device)


@pytest.mark.slow_except("plain", "reentrant", "non_reentrant")
@pytest.mark.parametrize("call", CALLS)
def test_an_auxiliary_loss_needs_its_scale(call, x, device):
    layer = make(device, balance_loss=0.01)
    forward = CALLS[call](layer)
    with pytest.raises(RuntimeError, match="set_aux_loss_scale"):
        forward(x).sum().backward()
    assert layer.router.weight.grad is None
    moe_gg.set_aux_loss_scale(layer, 1)
    (0 * forward(x)).sum().backward()
    once = layer.router.weight.grad.clone()
    moe_gg.set_aux_loss_scale(layer, 2)
    with torch._dynamo.config.patch(error_on_recompile=True):
        (0 * forward(x)).sum().backward()
    assert relative_error(layer.router.weight.grad, 3 * once) < 1e-6


@pytest.mark.parametrize("loss", ["balance_loss", "sequence_loss", "z_loss"])
def test_only_training_needs_the_scale_and_a_copy_keeps_it(loss, x, device):
    layer = make(device)
    want = layer(x)
    layer.routing = RoutingConfig(**{loss: 0.01})
    with pytest.raises(RuntimeError, match="set_aux_loss_scale"):
        layer.requires_grad_(False)(x)
    with torch.no_grad():
        assert torch.equal(layer(x), want)
    assert torch.equal(layer.eval()(x), want)
    moe_gg.set_aux_loss_scale(layer, 1)
    assert torch.equal(copy.deepcopy(layer).train()(x), want)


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


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_forgotten_update_balance_is_found_without_an_optimizer_or_a_wait(x, device):
    layer = make(device, bias_rate=0.01).router
    with pytest.raises(RuntimeError, match="bias_rate.*update_balance"):
        for _ in range(9):
            loss = layer(x)[1].square().sum()
            if device == "cuda":
                torch.cuda.synchronize()
                torch.cuda.set_sync_debug_mode("error")
            try:
                layer.weight.data -= 0.01 * torch.autograd.grad(loss, layer.weight)[0]
            finally:
                if device == "cuda":
                    torch.cuda.set_sync_debug_mode("default")


def test_long_accumulation_and_loading_are_not_taken_for_steps(x, device):
    layer = make(device, bias_rate=0.01)
    layer(x).sum().backward()
    layer.load_state_dict(make(device).state_dict())
    train(layer, layer, x, 20, moe_gg.update_balance)
    assert layer.router.selection_bias.any()


def test_data_parallel_is_refused_where_it_would_lose_the_counts():
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        make("cpu", bias_rate=0.01).router._replicate_for_data_parallel()
