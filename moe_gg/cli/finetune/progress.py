"""Show a run's progress, keep its results, and ask for a checkpoint when one is due."""

import math
import statistics
import time
from collections import deque
from typing import Any

import torch
from torch import nn
from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from moe_gg.cli.finetune.run_folder import Results, RunFolder
from moe_gg.cli.train import ranks


class Progress(TrainerCallback):
    """Needs a log after every step. The rate is that of the median recent step, so compiling is left out."""

    def __init__(self, folder: RunFolder, model: nn.Module, step_tokens: float, save_minutes: float) -> None:
        self.folder, self.model, self.step_tokens, self.save_minutes = (
            folder,
            model,
            step_tokens,
            save_minutes,
        )
        self.seconds: deque[float] = deque(maxlen=100)

    @property
    def rate(self) -> float | None:
        return self.step_tokens / statistics.median(self.seconds) if self.seconds else None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        quiet = ranks.rank() > 0 or None
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", disable=quiet)
        self.saved = self.logged = time.perf_counter()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        now, loss = time.perf_counter(), given["logs"].get("loss")
        if loss is not None:
            if not math.isfinite(loss + given["logs"].get("grad_norm", 0)):
                raise FloatingPointError(
                    f"training diverged at step {state.global_step}; lower --learning-rate"
                )
            self.seconds.append(now - self.logged)
            self.bar.set_postfix_str(f"loss {loss:.3f}, {self.rate:,.0f} tokens/s", refresh=False)
            self.bar.update()
            due = now - self.saved >= 60 * self.save_minutes and state.global_step < state.max_steps
            # The ranks' clocks differ, and all must save or none.
            control.should_save = bool(ranks.summed(torch.tensor(int(due), device=args.device)))
            if state.global_step % state.eval_steps == 0 or state.global_step == state.max_steps:
                if args.eval_strategy == "no":
                    self._report(args, state, None)
        if "eval_loss" in given["logs"]:
            self._report(args, state, given["logs"]["eval_loss"])
        self.logged = now if loss is not None else time.perf_counter()

    def on_save(self, *_: object, **__: object) -> None:
        self.saved = self.logged = time.perf_counter()

    def on_train_end(self, *_: object, **__: object) -> None:
        self.bar.close()

    def _report(self, args: TrainingArguments, state: TrainerState, held_out: float | None) -> None:
        losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
        figures = [f"loss {statistics.mean(losses[-state.eval_steps :]):.4f}"] if losses else []
        figures += [] if held_out is None else [f"held-out loss {held_out:.4f}"]
        figures += [f"{self.rate:,.0f} tokens/s"] if self.rate else []
        ranks.say(f"step {state.global_step} of {state.max_steps}: {', '.join(figures)}")
        if not losses:
            return
        loads: list[torch.Tensor] = []
        results = Results(
            losses=losses,
            held_out=[(each["step"], each["eval_loss"]) for each in state.log_history if "eval_loss" in each],
            tokens_per_second=self.rate,
            expert_load=[ranks.summed(load.to(args.device)).tolist() for load in loads],
        )
        if ranks.rank() == 0:
            self.folder.write_results(results)
