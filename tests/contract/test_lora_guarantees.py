"""The layer's guarantees hold with a LoRA, over plain and packed weights."""

import pytest
import torch
from cases import experts_inputs, run
from lora_cases import taking_factors, with_factors
from support import relative_error

import moe_gg
from moe_gg import reference

BF16 = torch.bfloat16


@pytest.mark.gpu_except("False", "True-triton")
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton", "inductor"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(device, backend, dynamic):
    torch.compiler.reset()
    inputs = with_factors(experts_inputs(device, BF16, T=40), 8)
    function = taking_factors(moe_gg.moe_experts, backend=backend)
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    exact = run(taking_factors(reference.moe_experts), inputs, dtype=torch.float64)
    for name, got in run(function if backend == "inductor" and not dynamic else compiled, inputs).items():
        assert relative_error(got, exact[name]) < 0.02, name


@pytest.mark.gpu
@pytest.mark.parametrize(
    "recipe, format, rank",
    [
        ("bf16", None, 16),
        ("bf16", None, 96),
        ("fp8", None, 16),
        ("fp8", "fp8_128x128", 96),
        ("bf16", "nvfp4", 16),
    ],
)
def test_many_tiles_repeat_their_bits_with_no_sync_and_in_a_graph(recipe, format, rank):
    inputs = with_factors(experts_inputs("cuda", BF16, T=4000, D=512, F=384, E=64, K=4), rank)
    packed = {name: moe_gg.quantize(inputs.pop(name), format) for name in ("w_up", "w_down") if format}
    function = taking_factors(moe_gg.moe_experts, **packed, recipe=recipe)
    loop = taking_factors(reference.moe_experts, **{name: w.dequantize() for name, w in packed.items()})
    d_out = torch.randn_like(inputs["x"])
    first, exact = (
        run(function, inputs, d_out),
        run(loop, inputs, d_out, torch.float32),
    )
    assert all(relative_error(first[k], exact[k]) < (0.1 if recipe == "fp8" else 0.01) for k in exact)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [run(function, inputs, d_out) for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        later.append(run(function, inputs, d_out))
    graph.replay()
    assert all(torch.equal(each[name], first[name]) for each in later for name in first)
