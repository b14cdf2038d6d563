"""Tensors whose memory is not their values give the right result in any place, or are named."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from cases import experts_inputs
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_map_only

import moe_gg
from moe_gg import Quantized, quantize


class Arrival(torch.autograd.Function):
    """Wraps a tensor as a functional collective wraps its result."""

    @staticmethod
    def forward(ctx, t):
        return AsyncCollectiveTensor(t.detach())

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Opaque(torch.Tensor):
    """A wrapper that every op gives back."""

    @staticmethod
    def __new__(cls, t):
        return torch.Tensor._make_wrapper_subclass(cls, t.shape, dtype=t.dtype, device=t.device)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return cls(args[0])


def negated(t):
    return (-t)._neg_view() if t.element_size() > 1 else t


def freed(t):
    t = t.clone()
    t.untyped_storage().resize_(0)
    return t


def static(x, w, backend):
    return moe_gg.grouped_gemm_static([x[0], x[1]], [w[0], w[1]], backend=backend)[1]


def calls(device):
    routed = experts_inputs(device, torch.float32, T=9, D=32, F=16, E=2, bias=True)
    x, w, sizes = routed["x"], routed["w_up"], torch.tensor([3, 5], device=device)
    grouped = {name: t for name, t in routed.items() if not name.startswith("expert")} | {"sizes": sizes}
    w_q, x_q = quantize(w, "nvfp4", backend="torch"), quantize(x, "fp8", axis=0, sizes=sizes, backend="torch")
    offsets = torch.tensor([0, 3, 9], device=device)
    return {
        "moe_experts": (moe_gg.moe_experts, routed),
        "grouped_experts": (moe_gg.grouped_experts, grouped),
        "grouped_gemm": (moe_gg.grouped_gemm, {"x": x, "w": w, "bias": routed["b_up"], "ends": sizes}),
        "frozen": (moe_gg.grouped_gemm, {"x": x, "w": w_q, "sizes": sizes}),
        "static": (static, {"x": w.flip(0), "w": w}),
        "dynamic": (moe_gg.grouped_gemm_dynamic, {"x": w.flip(0), "w": w, "valid_rows": sizes}),
        "jagged": (moe_gg.batched_dense_vec_jagged_2d_mul, {"v": routed["b_up"], "a": x, "offsets": offsets}),
        "quantize": (lambda **given: quantize(format="fp8", **given).dequantize(), {"x": x, "sizes": sizes}),
        "scaled_gemm": (moe_gg.scaled_grouped_gemm, {"x_q": x, "w_q": w_q, "sizes": sizes}),
        "scaled_wgrad": (moe_gg.scaled_grouped_wgrad, {"dy_q": x, "x_q": x_q}),
    }


NAMES = list(calls("cpu"))


def wrapped(value, wrap):
    if isinstance(value, Quantized):
        return replace(value, **tree_map_only(torch.Tensor, wrap, value.parts))
    return wrap(value)


def results(function, arguments, backend, wrap=lambda t: t, names=()):
    """The result and the gradients. `names` are arguments to wrap, "gradient" or "saved"."""
    trains = function not in (moe_gg.scaled_grouped_gemm, moe_gg.scaled_grouped_wgrad)
    floats = {k: t for k, t in arguments.items() if isinstance(t, torch.Tensor) and t.is_floating_point()}
    leaves = {k: t.detach().requires_grad_(trains) for k, t in floats.items()}
    given = {k: wrapped(t, wrap) if k in names else t for k, t in (arguments | leaves).items()}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, wrap if "saved" in names else lambda t: t):
        out = function(**given, backend=backend)
    if not out.requires_grad:
        return [out]
    d_out = torch.arange(out.numel(), device=out.device).view_as(out).sin()
    return [out, *torch.autograd.grad(out, [*leaves.values()], wrap(d_out) if "gradient" in names else d_out)]


@pytest.mark.slow_except("grouped_gemm", "moe_experts-collective")
@pytest.mark.parametrize("wrap", [Arrival.apply, negated], ids=["collective", "negated"])
@pytest.mark.parametrize("name", NAMES)
def test_any_argument_gradient_or_saved_tensor(name, wrap, device):
    function, arguments = calls(device)[name]
    want = results(function, arguments, "triton")
    first, *others = arguments  # the first alone decides whether a call goes through the dispatcher
    for names in [first], others, ["gradient"], ["saved"]:
        got = results(function, arguments, "triton", wrap, names)
        assert want[0].any() and all(torch.equal(a, b) for a, b in zip(got, want, strict=True)), names


@torch.no_grad()
def test_decoding_with_wrapped_and_lazily_zero_arguments(device):
    arguments = calls(device)["moe_experts"][1]
    want = moe_gg.moe_experts(**arguments | {"b_up": arguments["b_up"] * 0}, backend="triton")
    arguments["b_up"] = torch._efficientzerotensor(arguments["b_up"].shape, device=device)
    for _ in range(3):
        arguments["expert_ids"] = AsyncCollectiveTensor(arguments["expert_ids"].clone())
        assert torch.equal(moe_gg.moe_experts(**arguments, backend="triton"), want)


def test_a_collectives_result_as_the_input_of_a_compiled_call(device):
    function, arguments = calls(device)["moe_experts"]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    got = compiled(**tree_map_only(torch.Tensor, AsyncCollectiveTensor, arguments), backend="triton")
    assert torch.equal(got, function(**arguments, backend="triton"))


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (Opaque, "w is a Opaque"),
        (torch.Tensor.to_sparse, "w must be a dense"),
        (freed, "of w has been freed"),
    ],
)
@pytest.mark.parametrize("name", ["grouped_gemm", "dynamic"])
def test_what_has_no_readable_values_is_named(name, wrap, message, backend, device):
    function, arguments = calls(device)[name]
    with pytest.raises((TypeError, ValueError), match=message):
        function(**arguments | {"w": wrap(arguments["w"])}, backend=backend)


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_dtensor_is_read_only_if_it_is_whole_and_frozen(mesh, device):
    function, arguments = calls("cpu")["grouped_gemm"]
    w, options = arguments.pop("w"), {"backend": "triton" if device == "cpu" else "torch"}
    whole = DTensor.from_local(w, mesh, [Replicate()])
    assert torch.equal(function(w=whole, **arguments, **options), function(w=w, **arguments, **options))
    for other in DTensor.from_local(w, mesh, [Shard(0)]), whole.requires_grad_():
        with pytest.raises(TypeError, match="w is a DTensor"):
            function(w=other, **arguments, **options)
