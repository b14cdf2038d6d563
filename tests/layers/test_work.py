"""What PyTorch is told of the layer's work, and what a backward pass that is split in two repeats."""

import re
import weakref
from functools import partial

import pytest
import torch
from cases import experts_inputs, run
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from layer_cases import DIM, EXPERTS, HIDDEN, TOKENS, TOP_K, make_layer, make_tokens
from lora_cases import taking_factors, with_factors
from support import relative_error
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moe_gg
from moe_gg import RoutingConfig, reference
from moe_gg.kernels.gemm import grouped
from moe_gg.layers.experts import projection

EXPERTS_FLOPS, ROUTER_FLOPS = 6 * TOKENS * TOP_K * DIM * HIDDEN, 2 * TOKENS * DIM * EXPERTS  # of forward


def flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


@pytest.mark.slow_except("bf16")
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_a_step_counts_three_times_its_forward(recipe, backend, device):
    layer, x = make_layer(recipe, backend, device), make_tokens(device)
    with torch.no_grad():
        assert flops(layer, x) == EXPERTS_FLOPS + ROUTER_FLOPS
    counted = flops(lambda: layer(x).sum().backward())
    if recipe == "bf16" or backend == "triton":  # a fallback's cast of columns is padded
        assert counted == 3 * (EXPERTS_FLOPS + ROUTER_FLOPS)
    assert counted >= 3 * EXPERTS_FLOPS


def test_lora_over_a_frozen_base_counts_as_the_loop_does(backend, device):
    inputs = with_factors(experts_inputs(device, torch.bfloat16, T=12), 8)
    frozen = {name: inputs.pop(name) for name in ("w_up", "w_down")}
    ours = flops(run, taking_factors(moe_gg.moe_experts, **frozen, backend=backend), inputs)
    assert ours == flops(run, taking_factors(reference.moe_experts, **frozen), inputs) > 0


def test_operators_count_as_plain_products(backend, device):
    x, w = torch.randn(2, 8, 32, device=device).bfloat16(), torch.randn(2, 16, 32, device=device).bfloat16()
    sizes, want = torch.tensor([8, 8], device=device), flops(torch.bmm, x, w.mT)
    assert flops(moe_gg.grouped_gemm_static, [*x], [*w], backend=backend) == want
    assert flops(moe_gg.grouped_gemm_dynamic, x, w, sizes, backend=backend) == want
    x, w_q = x.flatten(0, 1), moe_gg.quantize(w, "mxfp4")
    assert flops(moe_gg.grouped_gemm, x, w, sizes=sizes, backend=backend) == want
    assert flops(moe_gg.scaled_grouped_gemm, x, w_q, sizes=sizes, backend=backend) == want


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its split backward fails on any autograd Function")
@pytest.mark.slow_except("torch")
def test_a_split_backward_counts_once_and_repeats_one_product(backend, device):
    def step(split):
        routing = RoutingConfig(balance_loss=0.01, z_loss=0.001, capacity_factor=0.8)
        layer = make_layer("bf16", backend, device, torch.float32, routing=routing)
        moe_gg.set_aux_loss_scale(layer, 1)
        x = make_tokens(device, dtype=torch.float32)
        loss = layer(x).square().mean()

        def in_two():
            later = stage_backward_input([loss], None, [x], layer.parameters())[1]
            stage_backward_weight(layer.parameters(), later)

        work = flops(in_two if split else loss.backward)
        return work, [t.grad for t in (x, *layer.parameters())], moe_gg.routing_stats(layer)[""]

    (work, want, stats), (split_work, got, split_stats) = step(False), step(True)
    assert split_work == work + EXPERTS_FLOPS // 3  # the weights' pass needs dh again
    assert all(relative_error(a, b) < 1e-6 for a, b in zip(got, want, strict=True))
    assert stats.load.sum() > 0 and stats.dropped > 0 and repr(split_stats) == repr(stats)


def test_a_retained_graph_gives_each_gradient_that_is_asked_for(device):
    layer, x = make_layer("bf16", "auto", device, bias=True), make_tokens(device)
    loss, leaves = layer(x).square().sum(), [x, *layer.parameters()]
    alone = [torch.autograd.grad(loss, leaf, retain_graph=True)[0] for leaf in leaves]
    loss.backward()
    assert all(got.any() and torch.equal(got, leaf.grad) for got, leaf in zip(alone, leaves, strict=True))


@pytest.mark.parametrize("retained", [False, True])
def test_h_is_freed_before_the_weights_gradients_unless_the_graph_is_retained(retained, device, monkeypatch):
    inputs, saved, alive = experts_inputs(device, torch.float32, T=8, F=24), {}, []
    weights, wgrad = [inputs[name].requires_grad_() for name in ("w_up", "w_down")], projection.wgrad

    def watch(t):
        saved[t.shape] = weakref.ref(t)
        return t

    with torch.autograd.graph.saved_tensors_hooks(watch, lambda t: t):
        out = moe_gg.moe_experts(**inputs, backend="triton")
    monkeypatch.setattr(projection, "wgrad", lambda *args: alive.append(saved[16, 48]()) or wgrad(*args))
    torch.autograd.grad(out.sum(), weights, retain_graph=retained)
    assert [h is not None for h in alive] == [retained] * 2


def test_a_weights_cast_is_freed_before_the_activations_derivative(device, monkeypatch):
    made, alive, cast, finish = [], [], projection.cast_weight, grouped.finish

    def watched_cast(*args, **options):
        made.append(weakref.ref(q := cast(*args, **options)))
        return q

    def watched_finish(y, plan, epilogue, target):
        if epilogue.h is not None:
            alive.append(made[-1]())
        return finish(y, plan, epilogue, target)

    monkeypatch.setattr(projection, "cast_weight", watched_cast)
    monkeypatch.setattr(grouped, "finish", watched_finish)
    run(moe_gg.moe_experts, experts_inputs(device, torch.float32, T=8, F=24), recipe="fp8", backend="triton")
    assert alive == [None]


def test_a_recomputation_leaves_out_the_down_projection(backend, device):
    layer, x = make_layer("bf16", backend, device), make_tokens(device)
    checkpointed = partial(checkpoint, layer, use_reentrant=False)
    extra = flops(lambda: checkpointed(x).sum().backward()) - flops(lambda: layer(x).sum().backward())
    assert extra == EXPERTS_FLOPS * 2 // 3 + ROUTER_FLOPS


@pytest.mark.slow
def test_so_does_a_compiled_one(device):
    torch.compiler.reset()
    layer, x, graphs = make_layer("bf16", "triton", device), make_tokens(device), []

    def note(graph, inputs):
        graphs.append(re.findall(r"moe_gg\.experts_(\w+)", graph.code))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(
        lambda: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend=backend
    )
    compiled().sum().backward()
    assert graphs[0] == ["up", "down"] and "down" not in graphs[1] and graphs[1][-1] == "backward"
