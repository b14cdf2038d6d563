"""What the layer promises besides its values: repeatability, memory, and living with the rest of PyTorch."""

import gc
import os
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from layer_cases import (
    DIM,
    EXPERTS,
    HIDDEN,
    TOKENS,
    TOP_K,
    assert_identical,
    make_layer,
    make_tokens,
    pairs,
    step,
)
from support import relative_error
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import moe_gg
from moe_gg.layers.experts.weight_cache import cached
from moe_gg.recipe import PRESETS

every_recipe = pytest.mark.parametrize("recipe", PRESETS)


class Watch(TorchDispatchMode):
    """Notes the storage of every operator's results, to see later which of them are still alive."""

    def __init__(self):
        super().__init__()
        self.storages, self.shapes = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not function.is_view:
                self.storages.append(weakref.ref(tensor.untyped_storage()))
                self.shapes.append(tensor.shape)
        return result

    def held_bytes(self, *besides):
        gc.collect(1)
        alive = {
            storage.data_ptr(): storage.nbytes() for ref in self.storages if (storage := ref()) is not None
        }
        known = {tensor.untyped_storage().data_ptr() for tensor in besides}
        return sum(nbytes for address, nbytes in alive.items() if address not in known)


@pairs(4)
def test_results_repeat_bit_for_bit(recipe, backend, device, dirty_memory):
    layer, x = make_layer(recipe, backend, device), make_tokens(device)
    first = step(layer, x)
    assert_identical(step(layer, x), first)
    if PRESETS[recipe].stochastic:
        unseeded = step(layer, x, seed=None)
        assert torch.equal(unseeded[0], first[0]) and not torch.equal(unseeded[1], first[1])


@pairs(1)
def test_autocast_computes_as_a_bf16_layer_does(recipe, backend, device):
    narrow, x = make_layer(recipe, backend, device), make_tokens(device)
    wide = make_layer(recipe, backend, device).float()
    got = step(wide, x.detach().float().requires_grad_(), torch.autocast(device, torch.bfloat16)(wide))
    assert [result.dtype for result in got] == [torch.bfloat16] + [torch.float32] * 4
    for ours, theirs in zip(got, step(narrow, x), strict=True):
        assert relative_error(ours, theirs) < 0.01


@pairs(3)
def test_frozen_experts_get_no_gradient_and_change_no_other(recipe, backend, device):
    layer, x = make_layer(recipe, backend, device), make_tokens(device)
    want = step(layer, x)[:3]
    layer.experts.requires_grad_(False)
    with Watch() as watch:
        got = step(layer, x)
    if not PRESETS[recipe].stochastic:
        assert_identical(got, want)
    assert all(relative_error(ours, theirs) < 0.7 for ours, theirs in zip(got, want, strict=True))
    if recipe == "bf16" and backend == "triton":  # elsewhere, casts of a weight have its shape
        assert not {weight.shape for weight in layer.experts.parameters()} & set(watch.shapes)


@pytest.mark.slow_except("torch")
def test_each_input_can_train_alone(backend, device):
    layer, x = make_layer("bf16", backend, device, bias=True), make_tokens(device)
    leaves, wanted = [x, *layer.parameters()], step(layer, x)[1:]
    for trained, want in zip(leaves, wanted, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is trained)
        assert_identical(step(layer, x)[1:], [want])


@pairs(0)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["plain", "autocast"])
def test_backward_holds_only_h_and_the_routing(recipe, backend, device, dtype):
    layer, x = make_layer(recipe, backend, device, dtype), make_tokens(device, dtype=dtype)
    with Watch() as watch, torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
        out = layer(x)
    h, routing = TOKENS * TOP_K * 2 * HIDDEN * 2, 32 * TOKENS * TOP_K + 8 * TOKENS * EXPERTS + 64 * EXPERTS
    narrowed_x = TOKENS * DIM * 2 * (dtype == torch.float32)
    assert routing < TOKENS * DIM * 2, "the allowance would hide a copy of x"
    assert h <= watch.held_bytes(out, x, *layer.parameters(), *layer.buffers()) <= h + routing + narrowed_x


@pytest.mark.slow_except("torch", "bf16")
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_saved(recipe, backend, device, mode):
    layer, x = make_layer(recipe, backend, device).eval(), make_tokens(device)
    with mode(), Watch() as watch:
        out = layer(x)
    assert not out.requires_grad and watch.held_bytes(out, x, *layer.parameters(), *layer.buffers()) == 0
    assert relative_error(out, layer(x)) < 0.01


@pairs(5)
def test_activation_checkpointing_changes_nothing(recipe, backend, device):
    layer, x = make_layer(recipe, backend, device), make_tokens(device)
    want = step(layer, x)
    assert_identical(step(layer, x, partial(checkpoint, layer, use_reentrant=False)), want)
    if backend == "torch":
        torch.manual_seed(1)
        checkpoint(layer, x, use_reentrant=True).backward(x.detach().flip(1))
        assert_identical([leaf.grad for leaf in (x, *layer.parameters())], want[1:])


def test_checkpointing_replays_noise_that_is_drawn_in_forward(device):
    noisy = PRESETS["nvfp4"].dgrad
    layer = make_layer(moe_gg.Recipe("noisy", noisy, noisy, None), "torch", device)
    x = make_tokens(device)
    want = step(layer, x)
    assert not torch.equal(step(layer, x, seed=2)[0], want[0])
    assert_identical(step(layer, x, partial(checkpoint, layer, use_reentrant=False)), want)


@pairs(2)
def test_a_weight_changed_behind_autograds_back_is_cast_again(recipe, backend, device):
    layer, x = make_layer(recipe, backend, device), make_tokens(device)
    with moe_gg.reuse_weight_casts(layer):
        out, dx, *_ = step(layer, x)
    layer.experts.down_proj.data.mul_(2)
    assert_identical(step(layer, x)[:2], [2 * out, 2 * dx])


@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "mxfp8"])
def test_reused_casts_last_exactly_as_long_as_their_scope(recipe, device):
    layer, x = make_layer(recipe, "auto", device, shared_hidden_dim=HIDDEN), make_tokens(device)
    want = step(layer, x)
    with moe_gg.reuse_weight_casts(layer):
        assert_identical(step(layer, x), want)
        for weight in layer.experts.down_proj, layer.shared.down_proj:
            weight.data.mul_(2)  # breaks the promise, to show that nothing is cast again
        assert_identical(step(layer, x), want)
        casts = [weakref.ref(cast.data) for cast in cached(layer.experts.down_proj).casts.values()]
    assert [cast() for cast in casts] == [None, None]
    with moe_gg.reuse_weight_casts(layer):
        assert torch.equal(layer(x), 2 * want[0])


def test_autocasts_copies_are_held_by_dtype_until_a_weight_changes(device):
    layer, x = make_layer("bf16", "auto", device, torch.float32), make_tokens(device, dtype=torch.float32)
    casting = [torch.autocast(device, dtype)(layer) for dtype in (torch.bfloat16, torch.float16)]
    wants = [step(layer, x, forward) for forward in (*casting, layer)]
    with moe_gg.reuse_weight_casts(layer):
        for forward, want in zip((*casting, layer), wants, strict=True):
            assert_identical(step(layer, x, forward), want)
        layer.experts.down_proj.data.mul_(2)  # breaks the promise, to show that nothing is copied again
        assert_identical(step(layer, x, casting[0]), wants[0])
        layer.experts.down_proj.detach().mul_(2)
        assert_identical(step(layer, x, casting[0])[:1], [4 * wants[0][0]])


def fused_step(layer):
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0, fused=True)
    layer.experts.down_proj.grad = -layer.experts.down_proj.detach()
    optimizer.step()


CHANGES = {
    "fused step": fused_step,
    "by hand": lambda layer: layer.experts.down_proj.detach().mul_(2),
    "new data": lambda layer: setattr(layer.experts.down_proj, "data", 2 * layer.experts.down_proj.data),
    "load": lambda layer: layer.load_state_dict({"experts.down_proj": 2 * layer.experts.down_proj}, False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_changed_inside_the_scope_is_cast_again(change, device):
    layer, x = make_layer("fp8", "auto", device, torch.float32), make_tokens(device, dtype=torch.float32)
    with moe_gg.reuse_weight_casts(layer):
        out, dx, *_ = step(layer, x)
        CHANGES[change](layer)
        assert_identical(step(layer, x)[:2], [2 * out, 2 * dx])
    assert not _global_optimizer_post_hooks


def test_a_change_of_adapter_inside_the_scope_is_seen(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    model, x = peft.get_peft_model(make_layer("fp8", "auto", device), config), make_tokens(device)

    def on_and_off():
        adapted = model(x)
        with model.disable_adapter():
            return adapted, model(x)

    want = on_and_off()
    with moe_gg.reuse_weight_casts(model):
        assert_identical(on_and_off(), want)
    assert relative_error(*want) > 0.1


def test_an_error_closes_the_scope(device):
    layer, x = make_layer("fp8", "auto", device), make_tokens(device)
    with pytest.raises(KeyError), moe_gg.reuse_weight_casts(layer):
        out = layer(x)
        raise KeyError
    layer.experts.down_proj.data.mul_(2)
    assert torch.equal(layer(x), 2 * out)


@pytest.mark.slow_except("torch", "bf16")
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_global_settings_neither_matter_nor_change(recipe, backend, device):
    def settings():
        generator = torch.cuda if device == "cuda" else torch
        flags = (
            torch.get_float32_matmul_precision(),
            torch.is_autocast_enabled(device),
            torch.is_grad_enabled(),
        )
        return flags, generator.get_rng_state().tolist()

    layer, x = make_layer(recipe, backend, device), make_tokens(device)
    before = settings()
    want = step(layer, x, seed=None)
    assert settings() == before
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert_identical(step(layer, x), want)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_runs_without_triton_transformers_or_torchao():
    script = """
import sys
sys.modules.update(triton=None, transformers=None, torchao=None, matplotlib=None)
import torch, moe_gg
from moe_gg import *
for recipe in "bf16", "fp8", "nvfp4":
    layer, x = moe_gg.MoE(32, 16, 4, 2, recipe=recipe), torch.randn(9, 32, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.any()
assert moe_gg.grouped_gemm_static([x], [x])[0].shape == (9, 9)
moe_gg.MoE(32, 16, 4, 2, backend="triton")(x)
"""
    root = os.path.dirname(os.path.dirname(moe_gg.__file__))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert "Triton is not installed" in done.stderr.splitlines()[-1], done.stderr


@pytest.mark.gpu
@every_recipe
def test_no_host_synchronisation(recipe):
    layer, x = make_layer(recipe, "triton", "cuda"), make_tokens("cuda")
    want = step(layer, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(got, want)


@pytest.mark.gpu
@every_recipe
def test_new_token_counts_compile_nothing(recipe, monkeypatch):
    from triton import knobs

    layer, compiled = make_layer(recipe, "triton", "cuda"), []
    step(layer, make_tokens("cuda"))
    monkeypatch.setattr(
        knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    for tokens in 1000, 1001, 1024, 1, 16, 40000:
        assert step(layer, make_tokens("cuda", tokens))[1].any()
    assert not compiled


@pytest.mark.gpu
@every_recipe
def test_a_cuda_graph_replays_with_new_routing(recipe):
    layer, x = make_layer(recipe, "triton", "cuda"), make_tokens("cuda")
    step(layer, x)
    graph, ids = torch.cuda.CUDAGraph(), layer.router(x)[0]
    with torch.cuda.graph(graph):
        captured = step(layer, x, seed=None)
    x.data.normal_().abs_()
    layer.router.weight.data[0] = -1  # expert 0 now gets no token
    assert not torch.equal(layer.router(x)[0], ids)
    want = step(layer, x)
    torch.manual_seed(1)
    graph.replay()
    assert_identical(captured, want)
    assert not captured[-1][0].any()
    graph.replay()
    assert torch.equal(captured[1], want[1]) != PRESETS[recipe].stochastic


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"])
def test_a_side_stream_gives_the_same(recipe):
    layer, x = make_layer(recipe, "triton", "cuda"), make_tokens("cuda")
    want, late = step(layer, x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would now read zeros
        got = step(layer, late.copy_(x.detach()).requires_grad_())
    torch.cuda.synchronize()
    assert_identical(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_tritons_scratch_allocator_is_left_alone(recipe):
    from triton.runtime._allocation import _allocator

    before = _allocator.get()
    assert step(make_layer(recipe, "triton", "cuda"), make_tokens("cuda"))[1].any()
    assert _allocator.get() is before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    layer, x = make_layer("bf16", "triton", "cuda:0"), make_tokens("cuda:0")
    want = step(layer, x)
    got = step(layer.to("cuda:1"), x.detach().to("cuda:1").requires_grad_())
    assert_identical([result.to("cuda:0") for result in got], want)
