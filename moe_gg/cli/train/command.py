"""Train a small byte-level MoE transformer on your text; run it again to resume."""

import argparse
import time
from pathlib import Path

import torch
from tqdm import tqdm

from moe_gg.cli.arguments import device_from
from moe_gg.cli.text_files import read_text
from moe_gg.cli.train import checkpoint, ranks
from moe_gg.cli.train.config import Config, add_run_arguments, config_from
from moe_gg.cli.train.corpus import Corpus
from moe_gg.cli.train.record import Evaluation
from moe_gg.cli.train.run_folder import RunFolder, holds_run, locked
from moe_gg.cli.train.settings import digest, settings_of
from moe_gg.cli.train.trainer import WARM_STEPS, Trainer, check_finite, graph_obstacle
from moe_gg.layers.explain import explain
from moe_gg.layers.router.balancing import routing_stats

# Reading a loss waits for the GPU, so it is not done at every step.
_READ_EVERY = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, help="the run's folder (default: runs/RECIPE-HASH)")
    add("--freeze-experts", action="store_true", default=None, help="leave the routed experts as initialised")


def run(args: argparse.Namespace) -> int:
    config, device = config_from(args), device_from(args)
    with ranks.joined(device):
        with ranks.together():
            corpus = Corpus(read_text(args.data, args.out), config.train.sequence_length)
            settings = settings_of(config, corpus.checksum)
            path = args.out or Path("runs", f"{config.precision.name.split()[0]}-{digest(settings)}")
            if not holds_run(path):  # A run that has begun goes on as it began.
                config.check_router_learns()
        with locked(path):
            folder = RunFolder(path, settings, config.train.steps)
            if len(folder.record["losses"]) < config.train.steps:
                trainer = Trainer(config.renormalize_resolved(), corpus, device, args.backend)
                folder.add_paths(_describe(config, trainer, args.backend))
                if folder.checkpoint:
                    checkpoint.load(folder.checkpoint, trainer.state())
                    ranks.say(f"resumed from {folder.checkpoint}")
                _train(trainer, folder)
            else:
                if folder.checkpoint:
                    checkpoint.verify(folder.checkpoint)
                go_on = "raise --steps to go on, or " if folder.checkpoint else ""
                ranks.say(f"the run has already had its steps; {go_on}choose another --out to start afresh")
                ranks.say(_summary(folder.record["evaluations"][-1]))
            with ranks.together():
                if ranks.rank() == 0:
                    ranks.say(folder.write_results())
    return 0


def _describe(config: Config, trainer: Trainer, backend: str) -> list[str]:
    """Prints the model and the kernels that its layers run, and returns the latter."""
    weights = sum(weight.numel() for weight in trainer.model.parameters())
    cuda = trainer.device.type == "cuda"
    where = f"{torch.cuda.get_device_name()} under bf16 autocast" if cuda else "the CPU in fp32"
    ranks.say(f"{weights / 1e6:.1f}M weights, {trainer.corpus.size:,} bytes of text, on {where}")
    if config.train.cuda_graph and (place := graph_obstacle(trainer.device, backend)):
        ranks.say(f"train.cuda_graph has no effect {place}")
    if ranks.world_size() > 1:
        ranks.say(f"{ranks.world_size()} processes, experts split {config.train.expert_parallel} ways")
    recipes = [layer.experts.recipe for layer in trainer.model.moe_layers()]
    paths = []
    for recipe in dict.fromkeys(recipes):
        layers = ", ".join(str(index) for index, other in enumerate(recipes) if other == recipe)
        paths.append(f"layers {layers}: {explain(recipe, backend, trainer.device)}")
        ranks.say(paths[-1])
    return paths


def _train(trainer: Trainer, folder: RunFolder) -> None:
    settings, record = trainer.settings, folder.record
    losses = record["losses"]
    first = len(losses)
    unread: list[torch.Tensor] = []
    timed_steps, seconds = 0, 0.0
    with tqdm(total=settings.steps, initial=first, unit="step", disable=ranks.rank() > 0 or None) as bar:
        for done in range(first + 1, settings.steps + 1):
            if not unread:
                started = time.perf_counter()
            unread.append(trainer.step(done - 1))
            evaluate = done % settings.eval_every == 0 or done == settings.steps
            warming = done - first <= WARM_STEPS
            if not (evaluate or warming or done % _READ_EVERY == 0):
                continue
            losses += torch.stack(unread).tolist()
            if not warming:
                timed_steps += len(unread)
                seconds += time.perf_counter() - started
            check_finite(losses[-1], done)
            rate = timed_steps * settings.batch_size * settings.sequence_length / seconds if seconds else None
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            bar.update(len(unread))
            unread = []
            if evaluate:
                record["evaluations"].append(_evaluate(trainer, done, rate))
                ranks.say(_summary(record["evaluations"][-1]))
                if settings.checkpoint:
                    folder.save(trainer.state())


def _evaluate(trainer: Trainer, step: int, rate: float | None) -> Evaluation:
    stats = routing_stats(trainer.model, reset=True).values()
    loads = ranks.summed(torch.stack([layer.load for layer in stats]).to(trainer.device)).tolist()
    loss = trainer.held_out_loss()
    check_finite(loss, step)
    return {"step": step, "held_out_loss": loss, "tokens_per_second": rate, "expert_load": loads}


def _summary(evaluation: Evaluation) -> str:
    rate = evaluation["tokens_per_second"]
    shares = [count * len(load) / max(sum(load), 1) for load in evaluation["expert_load"] for count in load]
    return (
        f"step {evaluation['step']}: held-out loss {evaluation['held_out_loss']:.4f} nats a byte, "
        + (f"{rate:,.0f} tokens/s, " if rate else "")
        + f"expert load {min(shares):.2f} to {max(shares):.2f} times the mean"
    )
