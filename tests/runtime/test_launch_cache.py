"""The launch cache launches what the pass itself would."""

import weakref
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from cases import experts_inputs, run
from support import relative_error

import moe_gg
from moe_gg.kernels.router import logits
from moe_gg.layers.experts import functions
from moe_gg.recipe import PRESETS
from moe_gg.runtime import launch_cache, triton_private
from moe_gg.runtime.launch import launch, launch_if
from moe_gg.runtime.op import Op
from moe_gg.runtime.tensors import Handover, is_traced

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def ordinary_launches(request, monkeypatch):
    """The stand-in kernel has none of Triton's internals."""
    if not request.node.get_closest_marker("gpu") and "device" not in request.fixturenames:
        monkeypatch.setattr(triton_private, "KNOWN_INTERNALS", False)


class Descriptor:
    def __init__(self, base):
        self.base, self.box = base, [8, 8]


class Pair(NamedTuple):
    tensor: torch.Tensor
    number: int


def addresses(value):
    if isinstance(value, Descriptor):
        return value.base.data_ptr(), value.box
    if isinstance(value, tuple):
        return tuple(map(addresses, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


class Kernel:
    """Stands in for a Triton kernel and its compiled form, and notes each launch's arguments."""

    arg_names = ("first", "second", "CONSTANT")
    params = tuple(SimpleNamespace(is_constexpr=name.isupper()) for name in arg_names)

    def __init__(self):
        self.direct, self.cached, self.compiled = [], [], []

    def warmup(self, *args, **options):
        self.compiled.append(args)

    def run(self, *args, grid, CONSTANT, **options):
        self.direct.append(addresses((*args, CONSTANT)))
        return self

    def __getitem__(self, grid):
        return lambda *args, stream: self.cached.append((grid[:3], *addresses(args)))


def a_pass(kernel, x, extra, other):
    scratch = x.new_empty(4, 6)
    launch(kernel, (2,), CPU, Pair(extra(x)[1], 7), Descriptor(scratch), CONSTANT="a")
    out = x.new_empty(6, 4, dtype=torch.float32)
    launch(kernel, (3, 5), CPU, scratch[2], out, CONSTANT="b")
    return None, out.T.view(torch.int32)


def call(kernel, x, extra=lambda x: x, other=None):
    return Op(a_pass)("triton", kernel, x, extra, other)


def test_the_third_call_is_cached_on_its_own_tensors():
    kernel, xs = Kernel(), torch.zeros(3, 2, 8)
    for x in xs:
        nothing, out = call(kernel, x)
    first, second = kernel.cached
    scratch = first[2][0]
    assert len(kernel.direct) == 4 and nothing is None and (out.stride(), out.dtype) == ((1, 4), torch.int32)
    assert first == ((2, 1, 1), (xs[2, 1].data_ptr(), 7), (scratch, [8, 8]), "a")
    assert second == ((3, 5, 1), scratch + 2 * 6 * 4, out.data_ptr(), "b")


@pytest.mark.parametrize("size", [100, 2**20], ids=["in one allocation", "apart"])
def test_temporaries_that_a_launch_uses_together_are_aligned_and_do_not_overlap(size):
    def two_temporaries(kernel, x):
        first, second = x.new_empty(size), x.new_empty(size)
        launch(kernel, (1,), CPU, first, second, CONSTANT="a")
        launch(kernel, (1,), CPU, first, out := x.new_empty(size), CONSTANT="b")
        return out

    kernel = Kernel()
    for _ in range(3):
        out = Op(two_temporaries)("triton", kernel, torch.zeros(1))
    (_, first, second, _), (_, again, last, _) = kernel.cached
    assert (again, last) == (first, out.data_ptr()) and first % 16 == second % 16 == 0
    assert abs(first - second) >= 4 * size and abs(first - last) >= 4 * size


def test_a_tensor_that_is_handed_over_is_freed_after_its_last_launch():
    def two_launches(kernel, x, handed):
        launch(kernel, (1,), CPU, x, handed.pop(), CONSTANT="a")
        launch(kernel, (1,), CPU, x, out := x.new_empty(4), CONSTANT="b")
        return out

    kernel, alive = Kernel(), []
    kernel.direct = SimpleNamespace(append=lambda _: alive.append(("direct", watched() is not None)))
    kernel.cached = SimpleNamespace(append=lambda _: alive.append(("cached", watched() is not None)))
    for _ in range(3):
        watched = weakref.ref((handed := Handover([torch.zeros(4)]))[0])
        Op(two_launches)("triton", kernel, torch.zeros(4), handed)
    assert alive == [(how, held) for how in ("direct", "direct", "cached") for held in (True, False)]


def test_an_idle_kernel_is_compiled_once_for_each_dtype_and_not_launched(monkeypatch):
    monkeypatch.setattr("moe_gg.runtime.launch.INTERPRETING", False)
    kernel = Kernel()
    for dtype in [torch.float16, torch.float32] * 2:
        launch_if(False, kernel, (1,), CPU, torch.zeros(4, dtype=dtype), 7, CONSTANT="a")
    assert kernel.compiled == [(torch.float16, 7), (torch.float32, 7)] and not kernel.direct


def test_only_a_variants_first_launch_goes_through_triton(monkeypatch):
    kernel, x = Kernel(), torch.zeros(32)
    monkeypatch.setattr("moe_gg.runtime.launch.INTERPRETING", False)
    monkeypatch.setattr(triton_private, "KNOWN_INTERNALS", True)
    monkeypatch.setattr(triton_private, "binder", lambda _: lambda *call: lambda: kernel.cached.append(call))
    variants = [
        (x, 7),
        (x, 1),
        (x, 16),
        (x, 2**31),
        (x, 7.0),
        (x, None),
        (x[1:], 7),
        (x.half(), 7),
        (x, (7,)),
    ]
    for arguments in variants:
        launch(kernel, (1,), CPU, *arguments, CONSTANT=3)
    launch(kernel, (1,), CPU, x, 7, CONSTANT=5)
    assert len(kernel.direct) == len(variants) + 1 and not kernel.cached
    launch(kernel, (9,), CPU, other := x[4:], 11, CONSTANT=3)
    assert kernel.cached == [((9,), 0, (other, 11, 3))] and len(kernel.direct) == len(variants) + 1


def test_a_recording_holds_no_tensor():
    kernel, x = Kernel(), torch.zeros(2, 8)
    references = [weakref.ref(call(kernel, x)[1].untyped_storage()) for _ in range(3)] + [weakref.ref(x)]
    del x
    assert kernel.cached and not any(reference() is not None for reference in references)


@pytest.mark.parametrize(
    "other",
    [torch.zeros(2, 9), torch.zeros(8, 2).T, torch.zeros(2, 8).half(), torch.zeros(17)[1:].view(2, 8)],
)
def test_another_shape_stride_dtype_or_alignment_is_not_cached(other):
    kernel = Kernel()
    for x in torch.zeros(2, 8), torch.zeros(2, 8), other:
        call(kernel, x)
    assert not kernel.cached


def test_an_entry_in_use_outlasts_any_number_of_passing_kinds(monkeypatch):
    monkeypatch.setattr(launch_cache, "_MOST_ENTRIES", 8)
    kernel, passing = Kernel(), Kernel()
    for _ in range(2):
        call(kernel, torch.zeros(2, 8))
    for width in range(1, 41):
        for _ in range(1 + width % 3):
            call(passing, torch.zeros(2, width))
        call(kernel, torch.zeros(2, 8))
    assert len(kernel.cached) == 2 * 40 and len(launch_cache.entries) <= 8


def test_torch_kernels_and_overlapping_inputs_prevent_caching():
    x = torch.zeros(2, 8)
    for options in {"extra": lambda x: x + 1}, {"other": x[1]}, {"extra": lambda _: torch.zeros(2, 8)}:
        kernel = Kernel()
        launch_cache.entries.clear()
        for _ in range(3):
            call(kernel, x, **options)
        assert len(kernel.direct) == 6 and not kernel.cached


@pytest.mark.parametrize("torch_kernel", [False, True])
def test_a_call_inside_a_call_is_cached_with_it_or_else_alone(torch_kernel):
    checks = []

    def outer(kernel, x):
        checks.append(is_traced(x))
        return call(kernel, x + 1 if torch_kernel else x, torch.Tensor.detach)

    kernel = Kernel()
    for x in torch.zeros(4, 2, 8):
        out = Op(outer)("triton", kernel, x)[1]
    assert checks == [False] * (4 if torch_kernel else 2)
    assert len(kernel.cached) == (2 if torch_kernel else 4) and kernel.cached[-1][2] == out.data_ptr()


@pytest.mark.slow_except("bf16-no_grad")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_decoding_gives_what_training_does(recipe, mode, device):
    for _ in range(4):
        inputs = experts_inputs(device, torch.bfloat16, T=1, D=128, F=128, E=8)
        inputs["x"], inputs["expert_ids"] = inputs["x"][None], inputs["expert_ids"][None]
        inputs["expert_weights"] = inputs["expert_weights"][None]
        with mode():
            decoded = moe_gg.moe_experts(**inputs, recipe=recipe, backend="triton")
    if device == "cuda":
        assert [each.complete for each in launch_cache.entries.values() if each] == [True]
    trained = run(moe_gg.moe_experts, inputs, recipe=recipe, backend="triton")["out"]
    assert decoded.shape == (1, 1, 128) and relative_error(decoded, trained) < 0.01


@pytest.mark.parametrize("name, cached", [("TRITON", True), ("Auto", None), ("torch", False)])
@torch.no_grad()
def test_decoding_is_cached_whenever_the_kernels_run(name, cached, device):
    """None: only on a GPU."""
    moe_gg.moe_experts(**experts_inputs(device, torch.bfloat16, T=1), backend=name)
    wanted = device == "cuda" if cached is None else cached
    assert any(functions._decode in key for key in launch_cache.entries) == wanted


@torch.no_grad()
def test_decoding_still_checks_its_arguments_and_follows_autocast(device):
    inputs = experts_inputs(device, torch.bfloat16, T=1)

    def decode(**changes):
        return [moe_gg.moe_experts(**inputs | changes, backend="triton") for _ in range(3)][-1]

    assert decode().dtype == torch.bfloat16
    with torch.autocast(device, torch.float16):
        assert decode().dtype == torch.float16
    for name, bad, message in (
        ("w_up", inputs["w_up"].to("meta"), "w_up is on meta"),
        ("w_down", inputs["w_down"].float(), "w_down is torch.float32"),
        ("expert_ids", [[0, 1]], "expert_ids must be an int32 or int64 tensor"),
    ):
        for _ in range(3):
            with pytest.raises((TypeError, ValueError), match=message):
                decode(**{name: bad})


@torch.inference_mode()
def test_a_copy_is_noticed_in_inference_mode():
    """There `contiguous` and `to` reach the recorder under their own names, copying or not."""
    x = torch.zeros(2, 8)
    for extra, complete in (
        (lambda x: (x.T.contiguous(), x)[1], False),
        (lambda x: x.contiguous().float(), True),
    ):
        kernel = Kernel()
        launch_cache.entries.clear()
        for _ in range(2):
            call(kernel, x, extra)
        assert [each.complete for each in launch_cache.entries.values() if each] == [complete]


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("recipe", PRESETS)
def test_cached_passes_give_the_same_bits(recipe, bias):
    def step(inputs):
        torch.manual_seed(0)  # for stochastic rounding
        return run(moe_gg.moe_experts, inputs, recipe=recipe)

    inputs = [experts_inputs("cuda", torch.bfloat16, T=300, D=256, F=128, bias=bias) for _ in range(3)]
    cached = [step(each) for each in inputs][-1]
    assert [each.complete for each in launch_cache.entries.values() if each] == [True] * 3
    launch_cache.entries.clear()
    direct = step(inputs[-1])
    assert all(torch.equal(cached[name], direct[name]) for name in direct)


@pytest.mark.gpu
@pytest.mark.parametrize("small", [True, False])
def test_a_layer_is_cached_but_for_a_large_routers_gradients(small, monkeypatch):
    monkeypatch.setattr(logits, "_MOST_TERMS", logits._MOST_TERMS if small else 0)
    layer = moe_gg.MoE(256, 128, 4, 2, device="cuda", dtype=torch.bfloat16)
    xs = torch.randn(3, 300, 256, device="cuda", dtype=torch.bfloat16)

    def step(x):
        out = layer(x := x.clone().requires_grad_())
        return out, *torch.autograd.grad(out, [x, *layer.parameters()], xs[0])

    cached = [step(x) for x in (*xs[:2], *xs[1:])][-1]
    recorded = sorted(each.complete for each in launch_cache.entries.values() if each)
    assert recorded == ([True] * 5 if small else [False] * 3 + [True] * 5)
    launch_cache.entries.clear()
    assert all(torch.equal(ours, direct) for ours, direct in zip(cached, step(xs[-1]), strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp8_rowwise", "mxfp8", "mxfp4", "nvfp4"])
def test_cached_casts_give_the_same_bits(format):
    for x in torch.randn(3, 200, 160, device="cuda", dtype=torch.bfloat16):
        cached = moe_gg.quantize_both(x, format)
    assert [each.complete for each in launch_cache.entries.values() if each] == [True]
    for ours, fallback in zip(cached, moe_gg.quantize_both(x, format, backend="torch"), strict=True):
        assert torch.equal(ours.dequantize(), fallback.dequantize())
