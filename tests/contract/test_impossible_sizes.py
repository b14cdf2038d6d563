"""Impossible sizes are an error even where nothing may read them on the host."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import moe_gg


def ones(*shape, like):
    return like.new_ones(shape, dtype=torch.bfloat16)


def gemm(given, backend, name="sizes", stack=(2,)):
    x, w = ones(10, 16, like=given), ones(*stack, 16, 16, like=given)
    return moe_gg.grouped_gemm(x, w, **{name: given}, backend=backend)


def experts(sizes, backend):
    x, w = ones(10, 16, like=sizes), ones(2, 32, 16, like=sizes)
    return moe_gg.grouped_experts(x, w, w[:, :16], sizes=sizes, backend=backend)


def cast(sizes, backend, axis=-1):
    return moe_gg.quantize(ones(10, 32, like=sizes), "mxfp8", axis=axis, sizes=sizes, backend=backend)


def scaled(sizes, backend):
    w_q = moe_gg.quantize(ones(2, 16, 32, like=sizes), "mxfp8", backend=backend)
    return moe_gg.scaled_grouped_gemm(ones(10, 32, like=sizes), w_q, sizes=sizes, backend=backend)


def other_groups(sizes, backend):
    x_q, w = cast(torch.full_like(sizes, 5), backend), ones(2, 16, 32, like=sizes)
    return moe_gg.scaled_grouped_gemm(x_q, w, sizes=sizes, backend=backend)


def different_groups(sizes, backend):
    casts = cast(torch.full_like(sizes, 5), backend, 0), cast(sizes, backend, 0)
    return moe_gg.scaled_grouped_wgrad(*casts, backend=backend)


def dynamic(counts, backend, width=16):
    x = ones(2, 5, width, like=counts)
    return moe_gg.grouped_gemm_dynamic(x, x, counts, backend=backend)


def jagged(offsets, backend, width=16):
    v, a = ones(2, 4, like=offsets), ones(10, width, like=offsets)
    return moe_gg.batched_dense_vec_jagged_2d_mul(v, a, offsets, backend=backend)


SIZES = [4, 6], [[8, 8], [-3, 8], [8, -3], [2**32, 1]], "sizes must not be negative"
COUNTS = [0, 5], [[-1, 2], [2, 6], [2**32, 1]], "valid_rows must be"
OFFSETS = [0, 7, 10], [[1, 2, 3], [0, 7, 3], [0, 2, 11], [0, 11, 10], [-1, 2, 3]], "offsets must rise"
# A call, values that it takes, values that it cannot, and what it says.
CASES = {
    "sizes": (gemm, *SIZES),
    "ends": (partial(gemm, name="ends"), [10, 10], [[6, 2], [4, 11], [-1, 5]], "ends must not decrease"),
    "shared": (partial(gemm, stack=()), *SIZES),
    "experts": (experts, *SIZES),
    "quantize": (lambda sizes, backend: cast(sizes, backend).data, *SIZES),
    "scaled": (scaled, *SIZES),
    "other_groups": (other_groups, [5, 5], [[4, 6]], "cast with other groups"),
    "different_groups": (different_groups, [5, 5], [[4, 6]], "cast with different groups"),
    "dynamic": (dynamic, *COUNTS),
    "empty_dynamic": (partial(dynamic, width=0), *COUNTS),
    "jagged": (jagged, *OFFSETS),
    "empty_jagged": (partial(jagged, width=0), *OFFSETS),
}


@pytest.mark.slow_except("sizes", "jagged")
@pytest.mark.parametrize("name", CASES)
def test_compiled_on_a_cpu(name, backend, device):
    if backend == "triton" and device == "cuda":
        pytest.skip("the kernels would fail on the GPU, and end its use by this process")
    call, good, bad, message = CASES[name]
    torch.compiler.reset()
    compiled = torch.compile(lambda given: call(given, backend), backend="aot_eager", fullgraph=True)
    compiled(torch.tensor(good))
    for values in bad:
        with pytest.raises(Exception, match=message):  # the interpreter has an error of its own
            compiled(torch.tensor(values))


@pytest.mark.slow
def test_inductor_keeps_the_assertion():
    x, w = torch.ones(10, 16), torch.ones(2, 16, 16, requires_grad=True)
    compiled = torch.compile(lambda sizes: moe_gg.grouped_gemm(x, w, sizes=sizes), fullgraph=True)
    assert compiled(torch.tensor([4, 6])).unique().tolist() == [16]
    with pytest.raises(RuntimeError, match="sizes must not be negative"):
        compiled(torch.tensor([8, 8]))


def fail_on_the_gpu(name, backend, how):
    call, good, bad, _ = CASES[name]
    given = torch.tensor(good, device="cuda")
    run = partial(call, given, backend)
    if how == "compiled":
        run = torch.compile(lambda: call(given, backend), fullgraph=True)
    for _ in range(3):  # direct, recorded and replayed
        run()
    if how == "graph":  # whose capture would fail on any wait for the device
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay
        run()
    torch.cuda.synchronize()
    print("possible values passed", flush=True)
    given.copy_(torch.tensor(bad[0]))
    run()
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "backend", "how"),
    [
        ("sizes", "triton", "eager"),
        ("shared", "triton", "graph"),
        ("dynamic", "triton", "compiled"),
        ("jagged", "triton", "graph"),
        ("different_groups", "triton", "graph"),
        ("dynamic", "torch", "compiled"),
    ],
)
def test_on_a_gpu(name, backend, how):
    """In a process of its own, since a failed assertion ends the CUDA context."""
    command = [sys.executable, __file__, name, backend, how]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    output = done.stdout + done.stderr
    assert done.returncode and "possible values passed" in output, output[-3000:]
    assert "device-side assert" in output and CASES[name][-1] in output, output[-3000:]


if __name__ == "__main__":
    fail_on_the_gpu(*sys.argv[1:])
