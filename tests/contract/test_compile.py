"""The layer under torch.compile. Only a few cases go through Inductor, which takes seconds for each."""

import re

import pytest
import torch
from layer_cases import ON_GPU, assert_identical, make_layer, make_tokens, pairs, step
from ops import opcheck
from support import relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import moe_gg


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def assert_close(got, want, allowed):
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert ours.dtype == theirs.dtype and relative_error(ours, theirs) < allowed, f"result {index}"


@pytest.mark.slow_except("bf16")
@pairs(0)
def test_traces_with_no_graph_break(recipe, backend, device):
    layer, x = make_layer(recipe, backend, device), make_tokens(device)
    compiler = (
        "aot_eager" if recipe == "bf16" or backend == "triton" else "eager"
    )  # the fallbacks' graphs are long
    assert_identical(step(layer, x, torch.compile(layer, fullgraph=True, backend=compiler)), step(layer, x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_biases_and_the_shared_expert_trace(dtype, backend, device):
    layer = make_layer("bf16", backend, device, dtype, activation="gelu", bias=True, shared_hidden_dim=24)
    x = make_tokens(device, dtype=dtype)
    got = step(layer, x, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    assert_close(got, step(layer, x), 4 * torch.finfo(dtype).eps)


@pytest.mark.slow
def test_one_graph_serves_every_token_count(backend, device):
    layer, counter = make_layer("bf16", backend, device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for tokens in 20, 21, 70, 128:
        x = make_tokens(device, tokens)
        torch._dynamo.mark_dynamic(x, 0)
        assert_identical(step(layer, x, compiled), step(layer, x))
    assert counter.frame_count == 1


@pytest.mark.slow_except("bf16")
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_grouped_gemm_traces(recipe, backend, device):
    w = make_layer(recipe, backend, device).experts.gate_up_proj
    x, sizes = make_tokens(device), torch.arange(len(w), device=device) * 3

    def product(x):
        return moe_gg.grouped_gemm(x, w, sizes=sizes, recipe=recipe, backend=backend)

    def results(forward):
        return [(y := forward(x)), *torch.autograd.grad(y.sum(), (x, w))]

    assert_identical(results(torch.compile(product, fullgraph=True, backend="aot_eager")), results(product))


@pytest.mark.slow
def test_reused_casts_work_in_a_compiled_layer(device):
    layer, x = make_layer("fp8", "auto", device), make_tokens(device)
    compiled, want = torch.compile(layer, fullgraph=True, backend="eager"), step(layer, x)
    for scale in 1, 2:
        with moe_gg.reuse_weight_casts(layer):
            for _ in range(2):
                assert_identical(step(layer, x, compiled)[:2], [scale * result for result in want[:2]])
        layer.experts.down_proj.data.mul_(2)


@pytest.mark.slow
def test_inductor_fuses_the_gather_the_activation_and_the_combine(device):
    layer, x = make_layer("bf16", "inductor", device), make_tokens(device)
    got, sources = run_and_get_code(step, layer, x)
    assert_close(got, step(make_layer("bf16", "torch", device), x), 0.02)
    kernels = [
        set(name.split("_")) for name in re.findall(r"(?:cpp|triton_\w+?)_fused_(\w+) =", "".join(sources))
    ]
    assert any("index" in kernel and "sum" not in kernel for kernel in kernels), kernels
    assert any({"mul"} <= kernel and kernel & {"silu", "sigmoid"} for kernel in kernels), kernels
    assert any({"index", "mul", "sum"} <= kernel for kernel in kernels), kernels
    assert not re.search(r"= torch\.ops\.(moe_gg|aten\.(index|silu|sigmoid|mul|sum)\.)", "".join(sources))
    # On a GPU, a contraction asserts that its ragged axis is not the contiguous one.
    transposed = re.findall(
        r"_grouped_mm[\w.]*\(reinterpret_tensor\(\w+, \((\d+), \d+\), \(1, \1\)", "".join(sources)
    )
    assert len(transposed) == 2


def test_no_op_takes_text_that_would_break_a_comment_of_inductors(device):
    texts = []

    def record(graph, inputs):
        nodes = [
            node for module in graph.modules() if hasattr(module, "graph") for node in module.graph.nodes
        ]
        texts.extend(arg for node in nodes for arg in node.args if isinstance(arg, str))
        return graph

    torch.compiler.reset()
    torch.compile(make_layer("fp8", "triton", device), fullgraph=True, backend=record)(make_tokens(device))
    assert any("Recipe" in text for text in texts)
    assert all(len(text.splitlines()) == 1 for text in texts)


@pytest.mark.slow
def test_inductor_reads_a_slice_from_its_own_start(device):
    x, w = (torch.randn(*shape, device=device).bfloat16() for shape in ((24, 16), (3, 8, 16)))

    def product(x, w):
        return moe_gg.grouped_gemm(x[8:], w[1:], sizes=torch.tensor([6, 10], device=device), backend="torch")

    assert_close([torch.compile(product, fullgraph=True)(x, w)], [product(x, w)], 0.01)


@pytest.mark.parametrize(
    "recipe, backend",
    [
        pytest.param("bf16", "triton", marks=pytest.mark.slow),
        pytest.param("fp8", "torch", marks=pytest.mark.gpu),
    ],
)
def test_inductor_compiles_the_layer(recipe, backend, device):
    layer, x = make_layer(recipe, backend, device), make_tokens(device)
    got = step(layer, x, torch.compile(layer, fullgraph=True))
    assert_close(got, step(layer, x), 0.01 if recipe == "bf16" else 0.08)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"] if ON_GPU else ["bf16", "fp8"])
def test_the_layers_ops_pass_opcheck(recipe, device):
    layer, x = make_layer(recipe, "triton", device, bias=recipe == "bf16"), make_tokens(device)
    # Each check runs the casts again, which the interpreter does slowly.
    options = {} if ON_GPU or recipe == "bf16" else {"test_utils": "test_faketensor"}
    checked = opcheck(lambda: step(layer, x), **options)
    assert checked == {
        "router_logits",
        "top_k",
        "top_k_backward",
        "experts_up",
        "experts_down",
        "experts_backward",
    }
