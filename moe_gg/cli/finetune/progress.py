"""Show a run's progress, keep its results, and ask for a checkpoint when one is due."""

import contextlib
import math
import statistics
import time
from collections import deque

import torch
from torch import nn
from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from moe_gg.cli.finetune.run_folder import Results, RunFolder
from moe_gg.cli.train import ranks
from moe_gg.layers.router.balancing import routing_stats


class Progress(TrainerCallback):
    """Needs a log after every step. The rate is that of the median recent step, so compiling is left out."""

    def __init__(self, folder: RunFolder, model: nn.Module, step_tokens: float, save_minutes: float) -> None:
        self.folder, self.model = folder, model
        self.step_tokens, self.save_minutes = step_tokens, save_minutes
        self.seconds: deque[float] = deque(maxlen=100)

    @property
    def rate(self) -> float | None:
        return self.step_tokens / statistics.median(self.seconds) if self.seconds else None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        quiet = ranks.rank() > 0 or None
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", disable=quiet)
        self.saved = self.logged = time.perf_counter()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float],
        **_: object,
    ) -> None:  # fmt: skip
        step, last = state.global_step, state.global_step == state.max_steps
        if "loss" in logs:
            if not math.isfinite(logs["loss"] + logs["grad_norm"]):
                raise FloatingPointError(f"training diverged at step {step}; lower --learning-rate")
            before, self.logged = self.logged, time.perf_counter()
            self.seconds.append(self.logged - before)
            self.bar.set_postfix_str(f"loss {logs['loss']:.3f}, {self.rate:,.0f} tokens/s", refresh=False)
            self.bar.update()
            due = self.logged - self.saved >= 60 * self.save_minutes and not last
            # The ranks' clocks differ, and all must save or none.
            control.should_save = bool(ranks.summed(torch.tensor(int(due), device=args.device)))
        no_held_out = "loss" in logs and args.eval_strategy == "no"
        if "eval_loss" in logs or (no_held_out and (last or step % state.eval_steps == 0)):
            self._report(state, logs.get("eval_loss"), args.device)
            self.logged = time.perf_counter()

    def on_save(self, *_: object, **__: object) -> None:
        self.saved = self.logged = time.perf_counter()

    def on_train_end(self, *_: object, **__: object) -> None:
        self.bar.close()

    def _report(self, state: TrainerState, held_out: float | None, device: torch.device) -> None:
        losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
        figures = [f"loss {statistics.mean(losses[-state.eval_steps :]):.4f}"] if losses else []
        figures += [] if held_out is None else [f"held-out loss {held_out:.4f}"]
        figures += [f"{self.rate:,.0f} tokens/s"] if self.rate else []
        ranks.say(f"step {state.global_step} of {state.max_steps}: {', '.join(figures)}")
        if not losses:
            return
        loads = []
        with contextlib.suppress(ValueError):  # The experts of Aria and JetMoE keep no count.
            loads = [stats.load for stats in routing_stats(self.model).values()]
        results = Results(
            losses=losses,
            held_out=[(each["step"], each["eval_loss"]) for each in state.log_history if "eval_loss" in each],
            tokens_per_second=self.rate,
            expert_load=[ranks.summed(load.to(device)).tolist() for load in loads],
        )
        if ranks.rank() == 0:
            self.folder.write_results(results, plot=state.global_step == state.max_steps)
