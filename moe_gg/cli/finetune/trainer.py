"""Set up TRL's `SFTTrainer` so that it keeps the speed of `moe_gg.compile`."""

import math

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, PrinterCallback, Trainer
from trl import SFTConfig, SFTTrainer, pack_dataset

from moe_gg.cli.finetune.config import OPTIMIZERS, Config
from moe_gg.cli.finetune.progress import Progress
from moe_gg.cli.finetune.run_folder import RunFolder
from moe_gg.cli.train import ranks
from moe_gg.runtime.releases import require

require("trl", "1.21")
_MOST_BETWEEN_EVALUATIONS = 200


class _Arguments(SFTConfig):
    @property
    def n_gpu(self) -> int:
        """A process uses one GPU. `Trainer` would use all in sight, through `DataParallel`."""
        return min(super().n_gpu, 1)


class _Trainer(SFTTrainer):
    def compute_loss(self, model: nn.Module, inputs: dict[str, object], **options: object) -> Tensor:
        """Takes the model's own loss, which `moe_gg.compile` computes in chunks along with its gradient.

        TRL's also finds the entropy and the accuracy, and waits for them between forward and backward.
        It is used only to train routers, since it adds their balance loss.
        """
        inputs["use_cache"] = False
        if isinstance(positions := inputs.get("position_ids"), Tensor):
            # A short batch ends in long padding, whose positions would make dynamic RoPE rescale.
            inputs["position_ids"] = positions % self.args.max_length
        if self.aux_loss_enabled and self.model.training:
            return super().compute_loss(model, inputs, **options)
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False
        return Trainer.compute_loss(self, model, inputs, **options)

    def _send_telemetry(self) -> None:
        """TRL would tell Hugging Face the model's family and the GPU's name."""


def make_trainer(
    config: Config,
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    documents: tuple[Dataset, Dataset],
    packs: bool,
    folder: RunFolder,
    device: torch.device,
) -> SFTTrainer:
    """`documents` are those to train on and those held out. With `packs`, several share a sequence."""
    on_gpu, batch = device.type == "cuda", config.batch or 1
    tokens = sum(len(chunk.flatten()) for chunk in documents[0].data["input_ids"].chunks)
    train, held_out = (pack_dataset(d, config.length) if packs and len(d) else d for d in documents)
    epoch = max(len(train) / (batch * config.accumulate * ranks.world_size()), 1)  # in steps
    steps = config.steps or config.epochs * math.ceil(epoch)
    layout = f"packed into {len(train):,} sequences" if packs else "in padded batches: this model cannot pack"
    plan = f"{steps:,} step{'s' * (steps > 1)} of about {tokens / epoch:,.0f} tokens"
    ranks.say(f"{tokens:,} tokens, {layout}; {plan}")
    renamed = hasattr(SFTConfig, "activation_checkpointing")  # in transformers 5.27, not in 5.17
    arguments = _Arguments(
        str(folder.checkpoints),
        max_steps=steps,
        learning_rate=config.learning_rate,
        warmup_steps=steps // 20,
        optim=OPTIMIZERS[config.optimizer],
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch,
        gradient_accumulation_steps=config.accumulate,
        router_aux_loss_coef=0.0 if config.rank else None,  # LoRA leaves the routers frozen.
        seed=config.seed,
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=config.length,
        packing=packs,
        # Every packed batch is one row of the same length, so one compilation and one CUDA graph serve all.
        padding_free=packs,
        pad_to_multiple_of=batch * config.length if packs and on_gpu else None,
        **{"activation_checkpointing" if renamed else "gradient_checkpointing": False},  # `compile` decides.
        bf16=on_gpu,
        use_cpu=not on_gpu,
        dataloader_pin_memory=on_gpu,
        eval_strategy="steps" if len(held_out) else "no",
        eval_steps=config.eval_every or min(math.ceil(steps / 4), _MOST_BETWEEN_EVALUATIONS),
        eval_on_start=bool(len(held_out)) and not folder.checkpoint,
        logging_steps=1,
        logging_nan_inf_filter=False,  # It would hide a diverged run, and wait for the GPU to do so.
        save_strategy="no",  # `Progress` asks for checkpoints, by the clock.
        save_total_limit=1,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = _Trainer(
        model,
        arguments,
        train_dataset=train,
        eval_dataset=held_out if len(held_out) else None,
        processing_class=tokenizer,
        callbacks=[Progress(folder, model, tokens / epoch, config.save_minutes)],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
