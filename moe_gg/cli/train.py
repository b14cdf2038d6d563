"""Train a small byte-level MoE transformer on your text; run it again to resume."""

import argparse
import importlib.util
import json
import math
import time
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from moe_gg.cli import checkpoint, ranks
from moe_gg.cli.config import Config, add_run_arguments, config_from, device_from
from moe_gg.cli.corpus import Corpus, read_text
from moe_gg.cli.trainer import WARM_STEPS, Trainer
from moe_gg.layers.balancing import routing_stats
from moe_gg.layers.explain import explain

# Reading a loss waits for the GPU, so it is not done at every step.
_READ_EVERY = 20
_MAY_CHANGE = ("steps", "eval_every", "eval_batches", "checkpoint", "cuda_graph", "expert_parallel")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--out", type=Path, help="the run's folder (default: runs/RECIPE-HASH)")
    parser.add_argument(
        "--freeze-experts", action="store_true", default=None, help="leave the routed experts as initialised"
    )


def run(args: argparse.Namespace) -> int:
    config, device = config_from(args), device_from(args)
    corpus = Corpus(read_text(args.data), config.train.sequence_length)
    identity = _identity(config, corpus)
    digest = zlib.crc32(json.dumps(identity).encode())
    folder = args.out or Path("runs", f"{config.precision.name.split()[0]}-{digest:08x}")
    with ranks.joined(device):
        trainer = Trainer(config, corpus, device, args.backend)
        paths = _describe(config, trainer, args.backend)
        record = _resume(trainer, folder, identity)
        _train(trainer, folder, record)
        if ranks.rank() == 0:
            _write_results(folder, {**record, "paths": paths})
    return 0


def _say(text: str) -> None:
    if ranks.rank() == 0:
        tqdm.write(text)


def _identity(config: Config, corpus: Corpus) -> dict[str, Any]:
    """The settings that a resumed run must share with its checkpoint, as JSON gives them back."""
    identity = {"precision": config.precision.spec, "data (CRC-32)": corpus.checksum}
    identity |= {f"model.{key}": value for key, value in asdict(config.model).items()}
    identity |= {f"train.{key}": v for key, v in asdict(config.train).items() if key not in _MAY_CHANGE}
    return json.loads(json.dumps(identity))


def _describe(config: Config, trainer: Trainer, backend: str) -> list[str]:
    """Prints the model and the kernels that its layers run, and returns the latter."""
    weights = sum(weight.numel() for weight in trainer.model.parameters())
    cuda = trainer.device.type == "cuda"
    where = f"{torch.cuda.get_device_name()} under bf16 autocast" if cuda else "the CPU in fp32"
    _say(f"{weights / 1e6:.1f}M weights, {trainer.corpus.size:,} bytes of text, on {where}")
    if config.train.cuda_graph and not cuda:
        _say("train.cuda_graph has no effect on a CPU")
    if ranks.world_size() > 1:
        _say(f"{ranks.world_size()} processes, experts split {config.train.expert_parallel} ways")
    recipes = [layer.experts.recipe for layer in trainer.model.moe_layers()]
    paths = []
    for recipe in dict.fromkeys(recipes):
        layers = ", ".join(str(index) for index, other in enumerate(recipes) if other == recipe)
        paths.append(f"layers {layers}: {explain(recipe, backend, trainer.device)}")
        _say(paths[-1])
    return paths


def _resume(trainer: Trainer, folder: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """Loads the folder's last whole checkpoint, if it has one, and returns the record of the run so far."""
    folder.mkdir(parents=True, exist_ok=True)
    path = checkpoint.latest(folder)
    if path is None:
        return {"settings": identity, "losses": [], "evaluations": []}
    record = checkpoint.read_record(path)
    if changed := [key for key, value in identity.items() if record["settings"].get(key) != value]:
        raise ValueError(f"{path} is from a run with another {', '.join(changed)}; choose another --out")
    checkpoint.load(path, trainer.state())
    _say(f"resumed from {path}")
    if len(record["losses"]) >= trainer.settings.steps:
        _say("it has already had its steps; raise --steps to go on, or choose another --out to start afresh")
        _say(_summary(record["evaluations"][-1]))
    return record


def _train(trainer: Trainer, folder: Path, record: dict[str, Any]) -> None:
    settings, losses = trainer.settings, record["losses"]
    first = len(losses)
    if first >= settings.steps:
        return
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
            _check_finite(losses[-1], done)
            rate = timed_steps * settings.batch_size * settings.sequence_length / seconds if seconds else None
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            bar.update(len(unread))
            unread = []
            if evaluate:
                record["evaluations"].append(_evaluate(trainer, done, rate))
                _say(_summary(record["evaluations"][-1]))
                if settings.checkpoint:
                    checkpoint.save(folder, done, trainer.state(), record)


def _check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"the loss is {loss} at step {step}; lower train.learning_rate. Earlier checkpoints are kept"
        )


def _evaluate(trainer: Trainer, step: int, rate: float | None) -> dict[str, Any]:
    stats = routing_stats(trainer.model, reset=True).values()
    loads = ranks.summed(torch.stack([layer.load for layer in stats]).to(trainer.device)).tolist()
    loss = trainer.held_out_loss()
    _check_finite(loss, step)
    return {"step": step, "held_out_loss": loss, "tokens_per_second": rate, "expert_load": loads}


def _summary(evaluation: dict[str, Any]) -> str:
    rate = evaluation["tokens_per_second"]
    shares = [count * len(load) / max(sum(load), 1) for load in evaluation["expert_load"] for count in load]
    return (
        f"step {evaluation['step']}: held-out loss {evaluation['held_out_loss']:.4f} nats a byte, "
        + (f"{rate:,.0f} tokens/s, " if rate else "")
        + f"expert load {min(shares):.2f} to {max(shares):.2f} times the mean"
    )


def _write_results(folder: Path, record: dict[str, Any]) -> None:
    (folder / "results.json").write_text(json.dumps(record))
    if importlib.util.find_spec("matplotlib") is None:
        _say(
            f"wrote {folder / 'results.json'}; for a plot of the loss, install matplotlib and run this again"
        )
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    evaluations = record["evaluations"]
    axes.plot(range(1, len(record["losses"]) + 1), record["losses"], linewidth=0.8, label="training")
    axes.plot(
        [e["step"] for e in evaluations], [e["held_out_loss"] for e in evaluations], "o", label="held out"
    )
    axes.set(xlabel="step", ylabel="loss, nats a byte")
    axes.legend()
    figure.savefig(folder / "loss.png", dpi=120)
    _say(f"wrote {folder / 'results.json'} and {folder / 'loss.png'}")
