"""`Trainer` with `MoECallback` against a loop that makes the calls itself."""

import copy

import pytest
import torch
from support import relative_error
from torch import nn

import moe_gg

transformers = pytest.importorskip("transformers")
from moe_gg.integrations.transformers import MoECallback  # noqa: E402


class Model(nn.Module):
    def __init__(self, recipe="bf16"):
        super().__init__()
        routing = moe_gg.RoutingConfig(balance_loss=1.0, bias_rate=0.01)
        self.moe = moe_gg.MoE(16, 16, 4, 2, routing=routing, recipe=recipe)

    def forward(self, x):
        return {"loss": self.moe(x).float().square().mean()}


def trainer(model, batches, folder, *callbacks):
    """Two epochs of three batches, in steps of two batches and of one."""
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    return transformers.Trainer(
        model, arguments, train_dataset=[{"x": x} for x in batches], callbacks=[*callbacks]
    )


@pytest.mark.parametrize(("recipe", "scaler"), [("bf16", False), ("bf16", True), ("fp8", False)])
def test_trainer_trains_as_the_documented_loop_does(recipe, scaler, tmp_path):
    model, batches, held = Model(recipe), torch.randn(3, 32, 16) + 1, []
    want, start = copy.deepcopy(model), model.moe.router.weight.detach().clone()
    optimizer, loads = torch.optim.SGD(want.parameters(), lr=0.1), []
    for micro_batches in 2 * batches.split(2):
        moe_gg.set_aux_loss_scale(want, 1 / len(micro_batches))
        for x in micro_batches:
            (want(x[None])["loss"] / len(micro_batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        moe_gg.update_balance(want)
        loads.append(moe_gg.routing_stats(want, reset=True)["moe"].load.double())

    model.moe.experts.register_forward_pre_hook(
        lambda experts, _: held.append(experts.weight_casts is not None)
    )
    run = trainer(model, batches, tmp_path, MoECallback(reuse_casts=recipe == "fp8"))
    if scaler:  # as fp16=True gives on a GPU
        run.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=1)
    run.train()
    assert relative_error(model.moe.router.weight - start, want.moe.router.weight - start) < 1e-4
    assert want.moe.router.selection_bias.any()
    assert torch.equal(model.moe.router.selection_bias, want.moe.router.selection_bias)
    logged = [entry["moe_max_load"] for entry in run.state.log_history if "loss" in entry]
    assert logged == pytest.approx([float(load.max() / load.mean()) for load in loads])
    assert held == [recipe == "fp8"] * 6 and model.moe.experts.weight_casts is None


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": x} for x in torch.randn(5, 8, 16))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ignore_data_skip", [False, True])
def test_the_scale_is_the_main_losss_in_short_steps_and_after_a_resume(stream, ignore_data_skip, tmp_path):
    def factors(resume):
        model, found = Model(), []

        def note(module, args, out):
            scale = float(model.moe.router.tally.aux_scale)
            out["loss"].register_hook(lambda factor: found.append((scale, float(factor))))

        model.register_forward_hook(note)
        run = trainer(model, torch.randn(5, 8, 16), tmp_path, MoECallback(reuse_casts=True))
        vars(run.args).update(save_strategy="steps", save_steps=1, ignore_data_skip=ignore_data_skip)
        if stream:
            run.train_dataset, run.args.max_steps = Stream(), 4
        run.train(resume)
        return set(found)

    assert factors(None) == factors(str(tmp_path / "checkpoint-1")) == {(0.5, 0.5), (1, 1)}


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("where", ["forward", "backward", "between"])
def test_a_run_that_fails_inside_a_step_leaves_no_casts_held(failure, where, tmp_path):
    def fail(*_, **__):
        raise failure

    model, x, between = Model("fp8"), torch.randn(32, 16), transformers.TrainerCallback()
    if where == "between":
        between.on_substep_end = fail
    elif where == "forward":
        model.register_forward_hook(fail)
    else:
        model.moe.router.weight.register_hook(fail)
    with pytest.raises(failure):
        trainer(model, torch.randn(3, 32, 16), tmp_path, MoECallback(reuse_casts=True), between).train()
    before = model.moe(x)
    model.moe.experts.down_proj.data.mul_(2)
    assert relative_error(model.moe(x), 2 * before) < 1e-5


def test_trainer_without_the_callback_is_told_of_it(tmp_path):
    with pytest.raises(RuntimeError, match="MoECallback"):
        trainer(Model(), torch.randn(3, 32, 16), tmp_path).train()


def test_a_swapped_model_reuses_its_casts(tmp_path):
    from tiny_models import build

    models, tokens = [build("qwen3_moe").cpu() for _ in range(2)], torch.randint(3, 100, (3, 8))
    start = models[0].model.layers[0].mlp.experts.down_proj.detach().clone()
    for model, callbacks in zip(models, ([], [MoECallback(reuse_casts=True)]), strict=True):
        moe_gg.swap(model, "fp8")
        run = trainer(model, [], tmp_path, *callbacks)
        run.train_dataset = [{"input_ids": ids, "labels": ids} for ids in tokens]
        run.train()
    want, got = (model.model.layers[0].mlp.experts.down_proj - start for model in models)
    assert relative_error(got, want) < 1e-5
