import contextlib
import functools
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_gg
from moe_gg import moe_experts
from moe_gg.cli import main
from moe_gg.cli.bench import conditions, layers, lora_layer, models, operators, pretraining
from moe_gg.cli.bench.floors import launches, name_steps
from moe_gg.cli.bench.timing import Ceilings, judge
from moe_gg.cli.shapes import SHAPES, Shape
from moe_gg.integrations.packed import packing, storage
from moe_gg.layers.moe import Experts

TINY = "96,64,32,8,2"


def bench(tmp_path, arguments, status=0, shapes=(TINY,)):
    path = tmp_path / "results.json"
    assert main(["bench", *shapes, "--seconds", "0", "--json", str(path), *arguments.split()]) == status
    return json.loads(path.read_text())["results"]


@pytest.mark.slow
def test_layer_beside_the_baseline_and_the_loop(tmp_path, capsys):
    rows = bench(tmp_path, "--recipe bf16 fp8 --routing skewed --accumulate 2 --kernels")
    baseline, loop, bf16, fp8 = rows
    assert [row["contender"].split()[0] for row in rows] == ["baseline", "loop", "bf16", "fp8"]
    for row in rows:
        assert row["ratio"] == pytest.approx(baseline["ms"] / row["ms"])
        assert row["tflops"] == pytest.approx(18 * 96 * 2 * 64 * 32 / row["ms"] / 1e9)
    assert loop["error"] < 0.01 and 0 < bf16["error"] < 0.02 < fp8["error"]
    assert sum(kernel["ms"] for kernel in bf16["kernels"]) > 0
    assert f"{fp8['ms']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [lambda out: 0 * out, lambda out: out.roll(1, 0), lambda out: out / 0])
def test_a_wrong_result_is_not_timed(tmp_path, monkeypatch, fault):
    forward = Experts.forward
    monkeypatch.setattr(Experts, "forward", lambda *args: fault(forward(*args)))
    (row,) = bench(tmp_path, "--recipe nvfp4 --against", status=1)
    assert "is off by" in row["failed"] and "ms" not in row


def test_nan_is_the_worst_error():
    assert judge({"a": 0.0, "b": float("nan"), "c": 0.001}, 0.01)["failed"].startswith("b ")


def test_skewed_routing_reaches_the_experts(device):
    inputs = layers.make_inputs(Shape(96, 16, 8, 8, 6), torch.device(device), "skewed")
    counts = inputs.forced_ids.flatten().bincount(minlength=8)
    assert counts[0] == 96 * 6 // 4 and (counts > 0).tolist() == [True] * 6 + [False] * 2
    for make in layers.ours, layers.loop:
        _, _, dw_router, dw_up, _ = layers.step(make(inputs), inputs)
        assert dw_router.any() and torch.equal(dw_up.flatten(1).any(1), counts > 0)


@pytest.mark.parametrize("name", operators.OPERATORS)
def test_operators(tmp_path, name):
    rows = bench(tmp_path, f"--operators {name}", shapes=[TINY] if operators.OPERATORS[name][1] else [])
    assert len(rows) == 1 + (name == "mxfp4_weights" and torch.cuda.is_available())
    for row in rows:
        assert row["error"] < 0.01 and row["ratio"] == pytest.approx(row["against_ms"] / row["ms"])


def test_the_lora_layer_beside_the_frozen_one(tmp_path):
    frozen, lora, packed_frozen, packed = rows = bench(tmp_path, "--lora 3 --experts nvfp4 bf16 --kernels")
    assert [row["experts_format"] for row in rows] == ["bf16", "bf16", "nvfp4", "nvfp4"]
    assert all(0 < row["error"] < 0.02 and row["kernels"] for row in rows)
    assert lora["over_frozen"] == pytest.approx(lora["ms"] / frozen["ms"])
    assert packed["over_frozen"] == pytest.approx(packed["ms"] / packed_frozen["ms"])
    assert packed["over_bf16"] == pytest.approx(packed["ms"] / lora["ms"])


def test_a_layer_that_weakens_the_update_is_not_timed(tmp_path, monkeypatch):
    def halved(*args, lora_down=None, **options):
        return moe_experts(*args, lora_down=lora_down and lora_down._replace(scale=1.0), **options)

    monkeypatch.setattr("moe_gg.moe_experts", halved)
    frozen, lora = bench(tmp_path, "--lora 3", status=1)
    assert frozen["ms"] > 0 and "is off by" in lora["failed"] and "ms" not in lora


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "options", ["qwen3-30b-a3b --experts nvfp4", "gpt-oss-120b --experts mxfp4 --no-head --no-compile"]
)
def test_a_models_lora_step_beside_stock_peft(tmp_path, options, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr("moe_gg.compile", functools.partial(moe_gg.compile, disable=True))  # Inductor is slow
    stock, ours = bench(tmp_path, f"--lora 2 --tokens 16 --layers 1 --model {options}", shapes=[])
    assert (stock["contender"], ours["experts_format"]) == ("baseline", options.split()[2])
    assert ours["contender"].endswith("compiled") == ("--no-compile" not in options)
    assert ours["ratio"] == pytest.approx(stock["ms"] / ours["ms"])
    assert ours["tokens_s"] == pytest.approx(16e3 / ours["ms"])


def test_the_lora_layers_experts_are_stored_as_a_loaded_models(tmp_path):
    with mock.patch.object(lora_layer, "_measure", return_value={"failed": "not timed"}) as measure:
        bench(tmp_path, "--lora 3 --experts nvfp4", status=1)
    for w in measure.call_args.args[0].weights:
        loaded = storage.view(w.format, *packing.packed(w.dequantize(), w.format))
        assert w.global_scale.shape == w.shape[:2]
        for ours, theirs in zip(w.parts.values(), loaded.parts.values(), strict=True):
            assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)


def under(tmp_path, condition):
    """Runs one condition, and returns the tokens and weight of each call of the plain experts."""
    with mock.patch("moe_gg.layers.moe.moe_experts", wraps=moe_experts) as experts:
        (row,) = bench(tmp_path, f"--under {condition}")
    assert row["under"] == condition and 0 < row["error"] < 0.02
    assert row["over_plain"] == pytest.approx(row["ms"] / row["plain_ms"])
    return [(len(call.args[0]), call.args[3].dtype) for call in experts.call_args_list]


def test_accumulation_is_of_fp32_weights_in_groups_of_four(tmp_path):
    with mock.patch("moe_gg.reuse_weight_casts", wraps=moe_gg.reuse_weight_casts) as scopes:
        dtypes = [dtype for _, dtype in under(tmp_path, "accumulation")]
    assert dtypes.count(torch.float32) == 4 * scopes.call_count
    assert all(call.kwargs == {"accumulate": True} for call in scopes.call_args_list)
    assert all(w.grad is None for w in scopes.call_args.args[0].parameters())


def test_no_new_count_comes_twice(tmp_path):
    counts = [count for count, _ in under(tmp_path, "new-counts")]
    new = [count for count in counts[1:] if count != 96]
    assert len(set(new)) == len(new) == counts.count(96) and sum(new) == 96 * len(new)


def test_the_sms_are_held_in_every_other_turn(tmp_path, monkeypatch, device):
    turns, median_ms = [], conditions.timing.median_ms
    holding = conditions.held_sms.holding if device == "cuda" else lambda *_: contextlib.nullcontext()

    @contextlib.contextmanager
    def noted(*args):
        with holding(*args):
            turns.append("(")
            yield
        turns.append(")")

    monkeypatch.setattr(conditions.held_sms, "holding", noted)
    monkeypatch.setattr(conditions, "obstacle", lambda *_: None)
    monkeypatch.setattr(
        conditions.timing, "median_ms", lambda *a, **k: turns.append("t") or median_ms(*a, **k)
    )
    under(tmp_path, "shared-gpu")
    assert "".join(turns) == "()" + "t(t)" * 3


def test_expert_parallelism_goes_through_the_exchange(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges:
        plain_steps = len(under(tmp_path, "expert-parallel"))
    assert exchanges.call_count == 6 * (plain_steps + 1) and not dist.is_initialized()


@pytest.mark.parametrize("condition", ["accumulation", "new-counts"])
def test_a_wrong_result_under_a_condition_is_not_timed(tmp_path, monkeypatch, condition):
    forward = Experts.forward
    monkeypatch.setattr(Experts, "forward", lambda *args: forward(*args).roll(1, 0))
    (row,) = bench(tmp_path, f"--under {condition}", status=1)
    assert "is off by" in row["failed"] and "ms" not in row


def test_a_cpu_has_no_sms_to_hold():
    assert conditions.obstacle("shared-gpu", torch.device("cpu")) == "it needs a GPU"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")  # in transformers
def test_a_pretraining_step_beside_stock_transformers(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(pretraining, "STEPS", 2)
    options, operands = "--pretrain --tokens 16 --layers 1", []

    def record(graph, inputs):
        calls = [node for node in graph.graph.nodes if "grouped_mm" in str(node.target)]
        operands.append({arg.meta["example_value"].dtype for node in calls for arg in node.args[:2]})
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record))
    with mock.patch("moe_gg.reuse_weight_casts", wraps=moe_gg.reuse_weight_casts) as scopes:
        stock, ours = bench(tmp_path, options, shapes=[])
    assert len(operands) == 2 and operands[0] == {torch.bfloat16}
    assert scopes.call_count == 2 + 2 and scopes.call_args.kwargs == {"accumulate": True}
    assert ours["ratio"] == pytest.approx(stock["ms"] / ours["ms"])
    assert ours["tokens_s"] == pytest.approx(4 * 16e3 / ours["ms"])

    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)
    (row,) = bench(tmp_path, f"{options} --no-compile --against", status=1, shapes=[])
    assert "has reached the optimizer" in row["failed"] and "ms" not in row


def test_the_models_have_their_published_sizes():
    transformers = pytest.importorskip("transformers")
    billions = []
    for kind, sizes in models.MODELS.values():
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(kind, **sizes)
            billions.append(
                round(transformers.AutoModelForCausalLM.from_config(config).num_parameters() / 1e9, 1)
            )
    assert billions == [30.5, 20.9, 116.8]


def test_floors_are_given_only_to_kernels_that_are_recognised():
    trace = [("top_k", 0.1)] + [("cutlass GroupProblemShape", 1.0)] * 6
    ceilings = Ceilings(600, 1200, 3)
    kernels = name_steps(trace, [], SHAPES["mixtral"], 8, ceilings, False)
    assert kernels[0].floor_ms is None and kernels[1].step == "up: torch"
    assert sum(kernel.floor_ms for kernel in kernels[1:]) == pytest.approx(SHAPES["mixtral"].flops / 600e9)
    weight_bytes = 128 * 1536 * 2048 * 2
    assert name_steps(trace, [], SHAPES["small"], 128, ceilings, False)[1].floor_ms == pytest.approx(
        weight_bytes / 3e9, 0.02
    )
    assert not any(
        kernel.step for kernel in name_steps(trace[:-1], [], SHAPES["mixtral"], 8, ceilings, False)
    )


@pytest.mark.slow_except("bf16")
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_the_layers_own_launches_are_named_by_their_step_and_kernel(recipe, device):
    inputs = layers.make_inputs(Shape(8, 128, 128, 2, 1), torch.device(device))
    contender = layers.ours(inputs, recipe, "triton")
    ours = launches(lambda: layers.step(contender, inputs))
    trace = [("a torch kernel", 1.0), *((launch.name, 1.0) for launch in ours)]
    other, *kernels = name_steps(trace, ours, inputs.shape, 2, Ceilings(600, 1200, 3), recipe == "fp8")
    named = [kernel.step.split(": ") for kernel in kernels]
    gemms = ["up", "down", "down dgrad", "down wgrad", "up dgrad", "up wgrad"]
    assert [step for step, *chosen in named if chosen] == gemms and ["combine"] in named
    assert other.floor_ms is None and all(kernel.floor_ms for kernel in kernels)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("8,12,8,2,1", "widths that 8 divides"),
        ("--recipe fp6", "fp6"),
        ("--accumulate 0", "--accumulate"),
        ("--seconds inf", "--seconds"),
        ("--json missing/results.json", "existing directory"),
        ("--recipe fp8 --operators", "do not apply"),
        ("--against loop --operators", "do not apply"),
        ("qwen3 --operators static", "a shape does not apply to static"),
        ("--lora 0", "--lora must be"),
        ("--experts nvfp4", "need --lora"),
        ("--lora 4 --no-head", "needs --model"),
        ("qwen3 --lora 4 --model gpt-oss-20b", "do not apply to --model"),
        ("--lora 4 --model gpt-oss-20b --tokens 3000", "--tokens must be"),
        ("--tokens 64", "need --model or --pretrain"),
        ("--pretrain --tokens 6144", "--tokens must be 2 to 4096"),
        ("qwen3 --pretrain", "do not apply to --pretrain"),
        ("--pretrain --against loop", "does not apply to --pretrain"),
        ("--lora 4 --against", "do not apply to --lora"),
        ("--lora 4 --model gpt-oss-20b --accumulate 2", "do not apply to --model"),
        ("--pretrain --layers 0", "--layers must be"),
        ("--pretrain --lora 4", "separate benchmarks"),
        ("--under --operators", "separate benchmarks"),
        ("--under --kernels", "do not apply to --under"),
        ("--recipe fp6 --recipe fp8", "fp6"),
        ("16777216,16777216,8,2,1", "out of memory"),
    ],
)
def test_bad_options_are_refused_before_any_timing(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("shape", ["qwen4", "1,2,3", "8,8,8,2,3", "0,8,8,2,1", f"{10**30},8,8,2,1"])
def test_bad_shapes(capsys, shape):
    with pytest.raises(SystemExit):
        main(["bench", shape])
    assert repr(shape) in capsys.readouterr().err
