"""`Trainer` and TRL's trainers give a compiled model the losses that they give an eager one."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
adapted = pytest.importorskip("adapted")
from batches import batch, pair  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COMMON = dict(
    max_steps=3, learning_rate=1e-2, logging_steps=1, report_to=[], use_cpu=not torch.cuda.is_available()
)


def losses(trainer, resume=None):
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_lora(model):
    return adapted.with_lora(model, target_modules=["q_proj"])


@pytest.mark.slow_except("untraced")
@pytest.mark.parametrize("how", ["untraced", "aot_eager"])
def test_trainer_accumulates_evaluates_and_resumes(how, tmp_path):
    options = {"disable": True} if how == "untraced" else {"backend": how}
    data = [batch("right", seed=seed, length=30 + 7 * seed) for seed in range(6)]

    def trainer(model, folder):
        arguments = transformers.TrainingArguments(
            tmp_path / folder, per_device_train_batch_size=1, per_device_eval_batch_size=1,
            gradient_accumulation_steps=2, save_steps=2, eval_strategy="steps", eval_steps=1,
            remove_unused_columns=False, **COMMON,
        )  # fmt: skip
        return transformers.Trainer(model, arguments, lambda one: one[0], data, data[:1])

    eager, ours, _ = pair(**options)
    want = losses(trainer(eager, "eager"))
    assert not torch.equal(eager.lm_head.weight, ours.lm_head.weight)
    assert losses(trainer(ours, "ours")) == pytest.approx(want, rel=1e-3)
    resumed = losses(trainer(pair(**options)[1], "ours"), str(tmp_path / "ours" / "checkpoint-2"))
    assert resumed == pytest.approx(want, rel=1e-3)


def test_trainer_leaves_a_loss_that_is_not_finite_out_of_its_log(tmp_path):
    found, kinds = [], set()

    class Spoiled(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return (
                super().compute_loss(*args, **kwargs) + (0, 0, torch.inf, torch.nan)[self.state.global_step]
            )

        def training_step(self, *args, **kwargs):
            kinds.add(type(loss := super().training_step(*args, **kwargs)))
            return loss

    settings = COMMON | {"max_steps": 4, "logging_steps": 4, "remove_unused_columns": False}
    for model in pair(disable=True)[:2]:
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", **settings)
        found += losses(Spoiled(model, arguments, lambda one: one[0], [batch("right")]))
    assert found[1] == pytest.approx(found[0], rel=1e-3) and 1 < found[0] < 10 and len(kinds) == 2


def tokenizer():
    import tokenizers

    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="\0", eos_token="\2")


TEXTS = ["experts take turns", "a router chooses two", "tokens go to them and come back", "rows"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "packed SFT", "DPO", "GRPO"])
def test_trl(method, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    columns, settings, extras = {
        "SFT": ({"text": TEXTS}, {}, {}),
        "packed SFT": ({"text": TEXTS * 4}, {"packing": True, "max_length": 48}, {}),
        "DPO": ({"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": [t.upper() for t in TEXTS]}, {}, {}),
        "GRPO": (
            {"prompt": TEXTS},
            {"num_generations": 2, "max_completion_length": 5, "beta": 0.5},
            {"reward_funcs": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]},
        ),
    }[method]
    name, found = method.split()[-1], []
    eager, ours, report = pair(adapt=with_lora, backend="aot_eager")
    for model in eager, ours:
        config = getattr(trl, f"{name}Config")(
            tmp_path, per_device_train_batch_size=4, bf16=False, **COMMON | settings
        )
        data = {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": tokenizer()}
        trainer = getattr(trl, f"{name}Trainer")(model=model, args=config, **data, **extras)
        found.append(losses(trainer) + [entry["grad_norm"] for entry in trainer.state.log_history[:3]])
    assert found[1] == pytest.approx(found[0], rel=5e-3, abs=1e-5) and min(found[0][3:]) > 1e-3
    assert "stock" not in str(report) and report.checkpointing.startswith("2 of 2")
