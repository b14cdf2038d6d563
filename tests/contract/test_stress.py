"""The layer among streams, threads, graphs, odd values and a shortage of memory."""

import copy
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from layer_cases import DIM, EXPERTS, TOKENS, TOP_K, assert_identical, make_layer, make_tokens, step
from support import relative_error
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moe_gg
from moe_gg.kernels.gemm import thin
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.plan import plan_groups
from moe_gg.runtime.target import target_of

pytestmark = pytest.mark.gpu
both = pytest.mark.parametrize("recipe", ["bf16", "fp8"])


def on_gpu(recipe):
    return make_layer(recipe, "triton", "cuda")


@both
def test_passes_interleave_as_in_a_pipeline(recipe):
    layer, xs = on_gpu(recipe), [make_tokens("cuda") for _ in range(4)]
    wants, outs, gots = [step(layer, x) for x in xs], [layer(x) for x in xs], []
    for i in 2, 0, 2, 3, 1, 0:
        leaves, dy = [xs[i], *layer.parameters()], xs[i].detach().flip(1)
        gots.append((i, torch.autograd.grad(outs[i], leaves, dy, retain_graph=True)))
    for i, got in gots:  # only now, so that a later call has had the chance to overwrite them
        assert_identical([outs[i], *got], wants[i])


@both
@pytest.mark.parametrize("call", [1, 3], ids=["recorded", "cached"])
def test_weights_may_move_into_one_flat_buffer(recipe, call):
    layer, x = on_gpu(recipe), make_tokens("cuda")
    flat = copy.deepcopy(layer)
    values = torch.cat([x.new_zeros(8), *(w.detach().flatten() for w in layer.parameters())])
    for w, part in zip(
        flat.parameters(), values[8:].split([w.numel() for w in layer.parameters()]), strict=True
    ):
        w.data = part.view_as(w)
    first, *later = (step(flat if i == call else layer, x) for i in range(5))
    for got in later:
        assert_identical(got, first)


@both
@pytest.mark.parametrize("saved", ["nothing", "moe_gg", "aten.mm"])
def test_selective_checkpointing_changes_nothing_and_counts_once(recipe, saved):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saved in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    layer, x = on_gpu(recipe), make_tokens("cuda")
    contexts = partial(create_selective_checkpoint_contexts, policy)
    gots = [
        step(layer, x, partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)) for _ in range(3)
    ]
    assert moe_gg.routing_stats(layer)[""].load.sum() == 3 * TOKENS * TOP_K
    assert max(map(relative_error, gots[-1], step(layer, x))) < 0.01


@both
def test_four_streams_at_once(recipe):
    layer, xs = on_gpu(recipe), [make_tokens("cuda", 4000) for _ in range(4)]
    wants, gots, streams = [step(layer, x) for x in xs], [], [torch.cuda.Stream() for _ in xs]
    torch.cuda.synchronize()
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 4]):
            late = torch.zeros_like(xs[0])
            torch.cuda._sleep(10**6)  # a kernel on another stream would read zeros
            gots.append(step(layer, late.copy_(xs[turn % 3].detach()).requires_grad_()))
    torch.cuda.synchronize()
    for turn, got in enumerate(gots):
        assert_identical(got, wants[turn % 3])


@both
def test_two_threads_record_and_reuse_the_same_shapes(recipe):
    layer, barrier = on_gpu(recipe), threading.Barrier(2)
    xs = [make_tokens("cuda", TOKENS + 1 + i // 4) for i in range(24)]
    step(layer, make_tokens("cuda"))

    def work(own):
        barrier.wait()
        return [step(own, x.detach().requires_grad_(), seed=None) for x in xs]

    with ThreadPoolExecutor(2) as pool:
        results = [*pool.map(work, [layer, copy.deepcopy(layer)])]
    for x, *gots in zip(xs, *results, strict=True):
        for got in gots:
            assert_identical(got, step(layer, x))


FRESH_THREADS = """
import torch, moe_gg
from concurrent.futures import ThreadPoolExecutor
x, w = (torch.randn(*shape, device="cuda", dtype=torch.bfloat16) for shape in [(300, 512), (2, 256, 512)])
ends, dy = torch.tensor([100, 300], device="cuda"), torch.randn_like(x[:, :256])
spare = [x.new_empty(n) for n in [2**18] * 8 + [2**22] * 4]
del spare  # so that no thread needs cudaMalloc, which would give it a context
def both(function):
    leaves = [t.detach().requires_grad_() for t in (x, w)]
    return [out := function(*leaves, ends=ends), *torch.autograd.grad(out, leaves, dy)]
gots = [both(moe_gg.grouped_gemm)]
gots += [ThreadPoolExecutor(1).submit(both, moe_gg.grouped_gemm).result() for _ in range(3)]
want = both(moe_gg.reference.grouped_gemm)
print(max(((a - b).float().norm() / b.float().norm()).item() for got in gots for a, b in zip(got, want)))
"""


def test_a_thread_whose_first_cuda_call_is_ours():
    """Encoding a TMA descriptor is a call of the driver, and a new thread has no current context."""
    printed = subprocess.check_output([sys.executable, "-c", FRESH_THREADS], cwd=Path(__file__).parents[2])
    assert float(printed) < 0.02


@both
@pytest.mark.parametrize("earlier", [0, 1, 2], ids=["direct", "recorded", "cached"])
def test_a_graph_captures_each_kind_of_call(recipe, earlier):
    layer, x = on_gpu(recipe), make_tokens("cuda", TOKENS + 1)
    for each in make_tokens("cuda"), *[x] * earlier:
        step(layer, each)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(layer, x, seed=None)
    for _ in range(3):
        x.data.normal_()
        graph.replay()
        assert_identical(captured, step(layer, x))


@both
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_bad_token_stays_alone_and_is_seen(recipe, value):
    layer, x = on_gpu(recipe), make_tokens("cuda")
    clean, others = step(layer, x), torch.arange(TOKENS, device="cuda") != 7
    x.data[7, 3] = value
    got = step(layer, x)
    assert_identical([t[others] for t in got[:2]], [t[others] for t in clean[:2]])
    assert not got[1][7].isfinite().all() and not got[3].isfinite().all()


@both
def test_new_token_counts_leak_nothing(recipe, monkeypatch):
    monkeypatch.setattr("moe_gg.runtime.launch_cache._MOST_ENTRIES", 256)
    layer, marks = on_gpu(recipe), []
    for tokens in range(1, 2000, 10):  # more kinds of call than the launch cache holds
        x = make_tokens("cuda", tokens)
        first, _, third = (step(layer, x) for _ in range(3))
        assert_identical(third, first)
        del x, first, _, third
        marks.append(torch.cuda.memory_allocated())
    assert min(marks[-10:]) - min(marks[50:60]) < 2**20


@both
def test_a_step_after_running_out_of_memory_is_right(recipe):
    layer, x, failures = on_gpu(recipe), make_tokens("cuda", 100_000), 0
    want, total = step(layer, x), torch.cuda.get_device_properties(0).total_memory
    for room in range(0, 600, 100):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room * 2**20) / total)
        try:
            step(layer, x)
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert_identical(step(layer, x), want)
    assert failures


@both
def test_rows_past_2_to_the_31_elements(recipe):
    """The last tokens give what they give alone."""
    experts, tokens = on_gpu(recipe).experts.requires_grad_(False), 2**31 // (DIM * TOP_K) + 1000
    x, p = make_tokens("cuda", tokens), torch.rand(tokens, TOP_K, device="cuda")
    ids = torch.randint(EXPERTS, p.shape, device="cuda")
    got = step(experts, x, lambda x: experts(x, ids, p))
    want = step(experts, x.detach()[-500:].requires_grad_(), lambda x: experts(x, ids[-500:], p[-500:]))
    assert_identical([t[-500:] for t in got], want)
    del got, x
    torch.cuda.empty_cache()


def test_the_gradient_of_a_lora_factor_whose_ranks_lie_past_2_to_the_31_elements():
    """The factor is stored with its rank outermost, and its gradient takes the same strides."""
    rank, width, options = 256, 2**22 + 2**16, {"device": "cuda", "dtype": torch.bfloat16}
    like = torch.empty(rank, 2, width, **options).permute(1, 2, 0)
    x, u = torch.randn(8, width, **options), torch.randn(8, rank, **options)
    plan = plan_groups(torch.tensor([3, 8], device="cuda"), 8)
    got = thin.gradient(Operand(x), u, like, plan, target_of(x.device))
    assert got.stride() == like.stride() and (rank - 1) * got.stride(2) > 2**31
    for group, rows in enumerate([slice(3), slice(3, 8)]):
        for r in 0, rank - 1:
            assert relative_error(got[group, :, r], u[rows, r].float() @ x[rows].float()) < 0.005
    del got, like
    torch.cuda.empty_cache()
