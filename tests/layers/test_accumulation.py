"""`reuse_weight_casts(accumulate=True)` gives the gradients that autograd sums, in fp32 for fp32 weights."""

import contextlib
from functools import partial

import pytest
import torch
from cases import experts_inputs, run
from layer_cases import DIM, EXPERTS, HIDDEN, make_layer, make_tokens, pairs
from support import relative_error
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import moe_gg
from moe_gg.kernels.gemm import select
from moe_gg.layers.experts import autograd, projection, weight_cache
from moe_gg.runtime import launch_cache


@pytest.fixture
def added(monkeypatch):
    """For each weight of each backward pass, whether its gradient went straight into `.grad`."""
    seen, find = [], autograd.running_sum

    def spy(node, w):
        found = find(node, w)
        if weight_cache.cached(w).accumulate:
            seen.append(found is not None)
        return found

    monkeypatch.setattr(autograd, "running_sum", spy)
    return seen


def summed(layer, xs, accumulate, forward=None, around=contextlib.nullcontext):
    layer.zero_grad()
    torch.manual_seed(1)
    with moe_gg.reuse_weight_casts(layer, accumulate=accumulate), around():
        for x in xs:
            with torch.autocast(x.device.type, torch.bfloat16):
                out = (layer if forward is None else forward)(x)
            out.backward(x.detach().flip(1).to(out.dtype))
    return [parameter.grad.clone() for parameter in layer.parameters()]


def assert_same_sums(layer, xs, tolerance=1e-6, **options):
    got, want = (summed(layer, xs, accumulate, **options) for accumulate in (True, False))
    assert all(each.any() for each in want)
    assert max(relative_error(*pair) for pair in zip(got, want, strict=True)) <= tolerance


@pairs(0)
def test_fp32_gradients_are_added_in_place(recipe, backend, device, added):
    layer = make_layer(recipe, backend, device, torch.float32)
    assert_same_sums(layer, [make_tokens(device) for _ in range(4 if device == "cuda" else 2)])
    assert added[:2] == [False] * 2 and all(added[2:]) and added[2:]


def test_so_are_bf16_ones(device, added):
    assert_same_sums(make_layer("bf16", "auto", device), [make_tokens(device) for _ in range(3)], 2**-8)
    assert sum(added) == 4


class Turned(nn.Module):
    """Holds its weights as GPT-OSS does."""

    weight_casts = None

    def __init__(self, recipe, device):
        super().__init__()
        shapes = (EXPERTS, DIM, 2 * HIDDEN), (EXPERTS, HIDDEN, DIM)
        self.weights = nn.ParameterList(torch.randn(shape, device=device) / 8 for shape in shapes)
        self.recipe = recipe

    def forward(self, x):
        p, ids = x[:, : EXPERTS - 1].sigmoid().topk(2)  # the last expert is idle
        up, down = (w.mT for w in self.weights)
        return moe_gg.moe_experts(x, ids, p, up, down, recipe=self.recipe, weight_casts=self.weight_casts)


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_and_those_of_transposed_weights(recipe, device, added):
    assert_same_sums(Turned(recipe, device), [make_tokens(device) for _ in range(3)])
    assert sum(added) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_used_twice_under_checkpointing(reentrant, device, added):
    layer = make_layer("bf16", "auto", device, torch.float32)

    def twice(x):
        return checkpoint(layer, checkpoint(layer, x, use_reentrant=reentrant), use_reentrant=reentrant)

    assert_same_sums(layer, [make_tokens(device) for _ in range(2)], forward=twice)
    assert all(added[4:]) and len(added) == 8


def test_whatever_else_awaits_a_gradient_gets_it(device, added):
    layer, x = make_layer("bf16", "auto", device), make_tokens(device)
    weights, heard = layer.experts.weights()[:2], []
    layer(x).sum().backward()
    first = [w.grad.clone() for w in weights]
    with moe_gg.reuse_weight_casts(layer, accumulate=True):
        returned = torch.autograd.grad(layer(x).sum(), weights)
        layer(x).sum().backward(inputs=[x])
        assert all(map(torch.equal, [*returned, *(w.grad for w in weights)], first * 2))
        weights[0].register_hook(lambda gradient: -gradient)
        weights[1].register_post_accumulate_grad_hook(lambda w: heard.append(w.grad.clone()))
        layer(x).sum().backward()
    assert first[0].any() and not weights[0].grad.any() and torch.equal(heard[0], 2 * first[1])
    assert added == [False] * 6


def test_a_gradient_that_kernels_cannot_write_is_added_by_autograd(device, added):
    layer, x = make_layer("bf16", "auto", device), make_tokens(device)
    up, down = layer.experts.weights()[:2]
    want = torch.autograd.grad(layer(x).sum(), (up, down))
    up.grad = up.new_zeros(up.numel() + 1)[1:].view_as(up)
    down.grad = down.new_zeros(*down.shape, 2)[..., 0]
    with (
        moe_gg.reuse_weight_casts(layer, accumulate=True),
        pytest.warns(UserWarning, match="layout contract"),
    ):
        layer(x).sum().backward()
    assert torch.equal(up.grad, want[0]) and torch.equal(down.grad, want[1]) and not any(added)


def test_under_a_dispatch_mode(device):
    layer = make_layer("bf16", "auto", device, torch.float32)
    xs = [make_tokens(device) for _ in range(2)]
    assert_same_sums(layer, xs, around=lambda: FlopCounterMode(display=False))


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_an_fp32_gradient_holds_fp32_sums(recipe, backend, device):
    if device == "cuda" and (backend, recipe) == ("torch", "bf16"):
        pytest.skip("torch's grouped product rounds its sums")
    inputs = experts_inputs(device, torch.float32, T=40, D=DIM, F=HIDDEN, E=2)
    with torch.autocast(device, torch.bfloat16):
        wide = run(moe_gg.moe_experts, inputs, recipe=recipe, backend=backend)
    narrow = run(moe_gg.moe_experts, inputs, dtype=torch.bfloat16, recipe=recipe, backend=backend)
    for name in "w_up", "w_down":
        assert 1e-3 < relative_error(wide[name].bfloat16(), wide[name]) < 3e-3
        assert relative_error(wide[name], narrow[name]) < (0.01 if recipe == "bf16" else 0.06)


@pytest.mark.parametrize("kind", ["register_prehook", "register_hook"])
def test_a_hook_on_the_accumulating_node_sees_every_gradient(kind, device):
    layer, seen = make_layer("bf16", "auto", device, torch.float32), []
    node = torch.autograd.graph.get_gradient_edge(layer.experts.down_proj).node
    getattr(node, kind)(lambda *given: seen.append(given[-1][0].clone()))
    summed(layer, [make_tokens(device) for _ in range(3)], accumulate=True)
    assert len(seen) == 3 and relative_error(sum(seen), layer.experts.down_proj.grad) < 1e-6


@pytest.mark.slow_except("torch", "bf16")
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_under_selective_checkpointing(recipe, backend, device):
    def save_gemms(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    layer, xs = make_layer(recipe, backend, device, torch.float32), [make_tokens(device) for _ in range(2)]
    contexts = partial(create_selective_checkpoint_contexts, save_gemms)
    got = summed(layer, xs, True, partial(checkpoint, layer, use_reentrant=False, context_fn=contexts))
    assert max(map(relative_error, got, summed(layer, xs, False))) < 1e-6


def test_a_layer_built_in_inference_mode_follows_a_load(device):
    with torch.inference_mode():
        layer, x = make_layer("fp8", "auto", device), make_tokens(device)
        with moe_gg.reuse_weight_casts(layer):
            before = layer(x)
            layer.load_state_dict({"experts.down_proj": 2 * layer.experts.down_proj}, strict=False)
            assert relative_error(layer(x), 2 * before) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_layer_holds_its_casts_and_adds_in_place(recipe, compiler, device, monkeypatch):
    torch.compiler.reset()
    layer, xs = make_layer(recipe, "triton", device, torch.float32), [make_tokens(device) for _ in range(3)]
    compiled, want = torch.compile(layer, fullgraph=True, backend=compiler), summed(layer, xs, False)
    places, made, cast = [], [], weight_cache._casts
    monkeypatch.setattr(weight_cache, "_casts", lambda *args: made.append(1) or cast(*args))
    add = projection.weight_gradient
    monkeypatch.setattr(
        projection,
        "weight_gradient",
        lambda *args: places.append(0 if args[3] is None else args[3].data_ptr()) or add(*args),
    )
    monkeypatch.setattr(launch_cache, "find", lambda *_: None)  # so as to see into the passes
    assert max(map(relative_error, summed(layer, xs, True, compiled), want)) < 1e-6
    assert len(made) == 2 * (recipe == "fp8") and [each == 0 for each in places[:4]] == [
        True,
        True,
        False,
        False,
    ]
    assert places[2] == layer.experts.down_proj.grad.data_ptr()
    with moe_gg.reuse_weight_casts(layer, accumulate=True), torch.autocast(device, torch.bfloat16):
        before, kept = compiled(xs[0]), layer.experts.down_proj.grad.clone()
        returned = torch.autograd.grad(before.sum(), layer.experts.down_proj)[0]
        assert torch.equal(layer.experts.down_proj.grad, kept) and relative_error(returned, kept) > 0.1
        layer.experts.down_proj.detach().mul_(2)
        assert relative_error(compiled(xs[0]), 2 * before) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("cast_before", [False, True])
def test_a_cuda_graph_casts_for_itself(cast_before):
    layer, x = make_layer("fp8", "triton", "cuda"), make_tokens("cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        want = layer(x)
        torch.cuda.synchronize()
        with moe_gg.reuse_weight_casts(layer), torch.cuda.stream(stream):
            if cast_before:
                layer(x)
            with torch.cuda.graph(graph, stream=stream):
                captured = layer(x)
            assert torch.equal(layer(x), want)
            layer.experts.down_proj.mul_(2)
            graph.replay()
            assert torch.equal(captured, 2 * want)


@pytest.mark.gpu
def test_micro_batches_on_two_streams():
    layer, xs = make_layer("bf16", "triton", "cuda", torch.float32), [make_tokens("cuda") for _ in range(4)]
    want, streams, outs = summed(layer, xs, False), [torch.cuda.Stream(), torch.cuda.Stream()], []
    layer.zero_grad()
    torch.cuda.synchronize()
    with moe_gg.reuse_weight_casts(layer, accumulate=True):
        for index, x in enumerate(xs):
            with torch.cuda.stream(streams[index % 2]):
                torch.cuda._sleep(10**8 * (index == 0))
                with torch.autocast("cuda", torch.bfloat16):
                    outs.append(layer(x))
                outs[-1].backward(x.detach().flip(1))
        torch.cuda.synchronize()
    assert max(map(relative_error, [each.grad for each in layer.parameters()], want)) < 1e-6


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_gradient_made_in_bands_is_the_same_and_adds_in_place(
    transposed, device, monkeypatch, dirty_memory
):
    inputs = experts_inputs(device, torch.bfloat16, T=40, D=528, F=16, E=3)
    if transposed:
        inputs["w_up"] = inputs["w_up"].mT.contiguous().mT
    whole, results, wgrad = run(moe_gg.moe_experts, inputs, backend="triton")["w_up"], [], projection.wgrad
    monkeypatch.setattr(select, "COPY_FROM_WIDTH", 0)
    monkeypatch.setattr(projection, "wgrad", lambda *args: results.append(args[4]) or wgrad(*args))
    launch_cache.entries.clear()
    banded = run(moe_gg.moe_experts, inputs, backend="triton")["w_up"]
    assert [part.shape[1 if transposed else 2] for part in results[1:]] == [256, 256, 16]
    assert banded.stride() == whole.stride() and relative_error(banded, whole) < 1e-3

    layer = moe_gg.MoE(528, 16, 3, 2, backend="triton", device=device)
    if transposed:
        layer.experts.gate_up_proj.data = layer.experts.gate_up_proj.mT.contiguous().mT
    assert_same_sums(layer, [inputs["x"], inputs["x"].flip(1)])


@pytest.mark.slow_except("bf16")
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_with_few_tokens_the_down_gradient_comes_last_and_is_the_same(recipe, device, monkeypatch):
    inputs = experts_inputs(device, torch.bfloat16, T=5, D=384, F=256, E=3)
    widths, wgrad = [], projection.wgrad
    monkeypatch.setattr(
        projection, "wgrad", lambda *args: widths.append(args[0].values.shape[1]) or wgrad(*args)
    )
    last = run(moe_gg.moe_experts, inputs, recipe=recipe, backend="triton")
    monkeypatch.setattr(projection, "can_wait", lambda *_: False)
    launch_cache.entries.clear()
    first = run(moe_gg.moe_experts, inputs, recipe=recipe, backend="triton")
    assert widths == [512, 384, 384, 512] and last["w_down"].any()
    assert all(torch.equal(last[name], first[name]) for name in first)
