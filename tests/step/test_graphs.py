"""Steps in CUDA graphs give the results of steps without them, whatever happens between steps."""

import pytest
import torch
from support import relative_error

import moe_gg

adapted = pytest.importorskip("adapted")
from batches import assert_same, assert_same_load, batch, pair  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def captured(layout="packed", checkpointing="auto", **lora):
    """A model compiled without graphs, and the same with them, once it has captured."""
    backend = "inductor" if layout == "packed" or checkpointing is True else "aot_eager"  # flex needs it
    eager, ours, report = pair(
        "qwen3_moe", "cuda", lambda m: adapted.with_lora(m, target_modules=["q_proj"], **lora),
        backend=backend, checkpointing=checkpointing,
    )  # fmt: skip
    moe_gg.compile(eager, backend=backend, cuda_graphs=False)
    for seed in range(4):
        assert_same(ours, eager, batch(layout, "cuda", seed))
    assert report.cuda_graphs.startswith("captured") and "stock" not in report.layers, report
    return eager, ours


def replays(model):
    return model.get_base_model().moe_gg_step.graphs.by_key


def gradients(model):
    return [p.grad for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("checkpointing", ["auto", True])
def test_accumulation_and_gradients_that_are_kept(checkpointing):
    sums = []
    for model in captured("rows", checkpointing):
        model.zero_grad()
        for seed in range(3):
            model(**batch("rows", "cuda", seed)).loss.backward()
        sums.append(gradients(model))
        model.zero_grad()
        model(**batch("rows", "cuda", 9)).loss.backward()
    assert max(map(relative_error, *sums)) < 1e-4


def test_two_forward_passes_before_one_backward_and_two_shapes():
    eager, ours = captured()
    for length in 230, 330, 450, 180, 500, 40:
        assert_same(ours, eager, batch("right", "cuda", length=length))
    assert len(replays(ours)) > 2
    assert_same_load(ours, eager)
    for model in eager, ours:
        model.zero_grad()
        sum(model(**batch(layout, "cuda", 5)).loss for layout in ("packed", "right", "packed")).backward()
    assert max(map(relative_error, gradients(ours), gradients(eager))) < 1e-4
    assert_same(ours, eager, batch("packed", "cuda", 6))


def test_evaluation_generation_and_a_load_between_steps_keep_the_graph():
    eager, ours = captured()
    other = {key: t.roll(1, 0) for key, t in eager.state_dict().items()}
    for model in eager, ours:
        model.eval().generate(batch("rows", "cuda")["input_ids"], max_new_tokens=2, use_cache=True)
        with torch.no_grad(), model.disable_adapter():
            model(**batch("packed", "cuda"))
        model.train().load_state_dict(other)
    assert_same(ours, eager, batch("packed", "cuda", 7))
    assert replays(ours)


def second_adapter(model):
    torch.manual_seed(3)
    model.add_adapter("second", adapted.config(target_modules=["q_proj"]))
    model.set_adapter("second")


def rescale(model):
    model.model.model.layers[1].mlp.experts.scaling["default"] *= 3


CHANGES = {
    "adapter": second_adapter,
    "scale": rescale,
    "new memory": lambda model: model.load_state_dict(
        {k: 1.1 * t for k, t in model.state_dict().items()}, assign=True
    ),
    "unfrozen": lambda model: model.model.model.norm.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_followed(change):
    eager, ours = captured("rows")
    for model in eager, ours:
        CHANGES[change](model)
    for seed in range(8):
        assert_same(ours, eager, batch("rows", "cuda", seed))
    assert replays(ours)


def test_dropout_draws_anew_in_each_replay():
    def adapt(model):
        return adapted.with_lora(
            model, target_modules=["q_proj", "o_proj"], target_parameters=None, lora_dropout=0.5
        )

    runs = []
    for graphs in False, True:
        ours, report = pair("qwen3_moe", "cuda", adapt, backend="aot_eager", cuda_graphs=graphs)[1:]
        torch.manual_seed(0)
        runs.append([])
        for _ in range(6):
            ours.zero_grad()
            ours(**batch("rows", "cuda")).loss.backward()
            runs[-1].append(gradients(ours)[0])
    assert report.cuda_graphs.startswith("captured") and relative_error(runs[1][4], runs[1][5]) > 0.1
    assert max(map(relative_error, *runs)) < 1e-4


def test_a_hook_or_a_wait_for_the_device_means_no_graph():
    for family, reason in ("qwen3_moe", "skip a hook"), ("jetmoe", "cannot be captured"):
        eager, ours, report = pair(family, "cuda", disable=True)
        calls = []
        if family == "qwen3_moe":
            ours.model.norm.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        for seed in range(5):
            assert_same(ours, eager, batch("rows", "cuda", seed))
        assert reason in report.cuda_graphs and len(calls) == 5 * (family == "qwen3_moe")
