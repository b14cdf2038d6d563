"""Compare the fused layer with the looped reference, in a short training run or in your own model."""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from tqdm import trange

from moe_gg.cli import parity_model
from moe_gg.cli.arguments import device_from
from moe_gg.cli.text_files import read_text
from moe_gg.cli.train.config import Config, add_run_arguments, config_from
from moe_gg.cli.train.corpus import Corpus
from moe_gg.cli.train.trainer import Trainer, check_finite
from moe_gg.integrations.parity.bounds import MARGIN, Deviation, expected_noise
from moe_gg.integrations.parity.experts import on_reference
from moe_gg.integrations.parity.parity import Reference
from moe_gg.layers.explain import explain
from moe_gg.recipe import PRESETS

_STEPS = 20


class Parity(NamedTuple):
    losses: list[tuple[float, float]]  # A step's loss with the layer and with the reference.
    gradients: dict[str, Deviation]
    noise: float
    gradient_bound: float
    loss_bound: float

    @property
    def loss_error(self) -> float:
        """The relative difference between the curves, averaged over the steps."""
        return fmean(abs(ours - looped) / looped for ours, looped in self.losses)

    @property
    def passed(self) -> bool:
        shares = (each.share(self.gradient_bound) for each in self.gradients.values())
        return self.loss_error <= self.loss_bound and all(share <= 1 for share in shares)


def check(config: Config, corpus: Corpus, device: torch.device, backend: str) -> Parity:
    """Trains one model with the layer and one with the reference, and then compares the first's gradients."""
    settings = replace(config.train, cuda_graph=False, expert_parallel=1)
    ours, looped = (Trainer(replace(config, train=settings), corpus, device, b) for b in (backend, "torch"))
    steps = trange(settings.steps, unit="step", leave=False, disable=None)
    with on_reference(looped.model):
        losses = [(ours.step(step).item(), looped.step(step).item()) for step in steps]
    for step, (_, reference_loss) in enumerate(losses, 1):
        check_finite(reference_loss, step)  # Where the reference diverges, the layer is not to blame.
    windows = corpus.batch(settings.seed, settings.steps, settings.batch_size // settings.micro_batches)
    windows = windows.to(device)
    gradients, _ = Reference(ours.model, lambda model: model(windows) / windows[:, 1:].numel()).whole(None)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    noise = expected_noise(config.precision, dtype).gradient
    # Even exact runs drift apart once a top-k choice flips, hence the constant in the loss's bound.
    return Parity(losses, gradients, noise, gradient_bound=MARGIN * noise, loss_bound=0.005 + 0.05 * noise)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, nargs="+", action="extend", default=[])
    parity_model.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    recipes = list(args.recipe)
    if args.model is not None:
        return parity_model.run(args, recipes)
    if given := [flag for flag in parity_model.FLAGS if getattr(args, flag) is not None]:
        raise ValueError(f"--{given[0]} needs --model")
    if len(recipes) == 2 and args.config is None and recipes[1].lower() not in PRESETS:
        args.config = Path(recipes.pop())  # `--recipe fp8 run.toml`
    if len(recipes) > 1:
        raise ValueError(f"several recipes need --model; got {', '.join(recipes)}")
    args.recipe, args.steps = recipes[0] if recipes else None, _STEPS if args.steps is None else args.steps
    config, device = config_from(args), device_from(args)
    config.check_router_learns()
    corpus = Corpus(read_text(args.data), config.train.sequence_length)
    print(explain(config.precision, args.backend, device))
    print(f"{config.train.steps} steps (--steps, not train.steps), in one process and with no CUDA graph")
    result = check(config, corpus, device, args.backend)

    print(f"\n{'step':>5} {'moe_gg':>9} {'reference':>9}")
    for step, (ours, looped) in enumerate(result.losses, 1):
        print(f"{step:5} {ours:9.5f} {looped:9.5f}")
    difference = f"{result.loss_error:.2e}{_mark(result.loss_error / result.loss_bound)}"
    print(f"mean relative difference (at most {result.loss_bound:.2g}): {difference}")
    print(f"\n{'gradient':38} slope  relative error (at most {result.gradient_bound:.2g})")
    for name, each in result.gradients.items():
        print(f"{name:38} {each.slope:5.2f}  {each.error:.2e}{_mark(each.share(result.gradient_bound))}")
    print("\nparity holds" if result.passed else "\nparity FAILED")
    return 0 if result.passed else 1


def _mark(share: float) -> str:
    return "" if share <= 1 else "  MISS"
