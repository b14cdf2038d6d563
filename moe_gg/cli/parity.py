"""Train one model with the fused layer and with the looped reference, and fail if they differ."""

import argparse
import functools
import math
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor
from tqdm import trange

from moe_gg import reference
from moe_gg.cli.train.config import Config, add_run_arguments, config_from, device_from
from moe_gg.cli.train.corpus import Corpus
from moe_gg.cli.train.model import ByteModel
from moe_gg.cli.train.text_files import read_text
from moe_gg.cli.train.trainer import Trainer, check_finite
from moe_gg.layers.explain import explain
from moe_gg.layers.moe import Experts
from moe_gg.recipe import Cast, Product

# Signal to noise, in dB, of Gaussian data rounded to nearest. A product of two such operands has 3 dB less.
_SQNR = {"fp32": 110.0, "bf16": 46.0, "e4m3": 31.5, "e5m2": 25.5, "e2m1": 18.8}


@dataclass(frozen=True)
class Parity:
    losses: list[tuple[float, float]]  # A step's loss with the layer and with the reference.
    gradient_errors: dict[str, float]
    noise: float

    @property
    def gradient_bound(self) -> float:
        return 1.5 * self.noise

    @property
    def loss_bound(self) -> float:
        """Even exact runs drift apart once a top-k choice flips, hence the constant."""
        return 0.005 + 0.05 * self.noise

    @property
    def loss_error(self) -> float:
        """The relative difference between the curves, averaged over the steps."""
        return fmean(abs(ours - looped) / looped for ours, looped in self.losses)

    @property
    def passed(self) -> bool:
        errors = self.gradient_errors.values()
        return self.loss_error <= self.loss_bound and all(error <= self.gradient_bound for error in errors)


def expected_noise(config: Config, device: torch.device) -> float:
    """The relative error of a gradient, from the SQNR of the products on its longest path."""

    def power(cast: Cast) -> float:
        return 10 ** (-_SQNR[cast.format.element] / 10) * (2 if cast.stochastic else 1)

    def product(casts: Product | None) -> float:
        rounding = 2 * 10 ** (-_SQNR["bf16" if device.type == "cuda" else "fp32"] / 10)
        return rounding + (power(casts.left) + power(casts.right) if casts else 0)

    recipe = config.precision
    # The gate, up and down projections; the two products back through them; the weight gradient.
    return math.sqrt(3 * product(recipe.forward) + 2 * product(recipe.dgrad) + product(recipe.wgrad))


def _loop(experts: Experts, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    w_up, w_down, b_up, b_down = experts.weights()
    return reference.moe_experts(
        x, expert_ids, expert_weights, w_up, w_down, b_up=b_up, b_down=b_down, activation=experts.activation
    )


def _gradient_errors(ours: ByteModel, looped: ByteModel, windows: Tensor) -> dict[str, float]:
    """Each gradient's relative error, once `looped` has the weights and the expert ids of `ours`."""
    looped.load_state_dict(ours.state_dict())
    chosen: list[Tensor] = []
    for layer, copy in zip(ours.moe_layers(), looped.moe_layers(), strict=True):
        layer.router.register_forward_hook(lambda _, args, routing: chosen.append(routing[0]))
        copy.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {"expert_ids": chosen.pop(0)}), with_kwargs=True
        )
    for model in (ours, looped):
        (model(windows) / windows[:, 1:].numel()).backward()
    errors = {}
    for (name, weight), twin in zip(ours.named_parameters(), looped.parameters(), strict=True):
        if twin.grad is not None:
            difference = twin.grad if weight.grad is None else weight.grad - twin.grad
            errors[name] = (difference.norm() / twin.grad.norm().clamp(min=1e-30)).item()
    return errors


def check(config: Config, corpus: Corpus, device: torch.device, backend: str) -> Parity:
    settings = replace(config.train, cuda_graph=False, expert_parallel=1)
    ours = Trainer(replace(config, train=settings), corpus, device, backend)
    looped = Trainer(replace(config, train=settings), corpus, device, "torch")
    for layer in looped.model.moe_layers():
        layer.experts.forward = functools.partial(_loop, layer.experts)  # type: ignore[method-assign]
    steps = trange(settings.steps, unit="step", leave=False, disable=None)
    losses = [(ours.step(step).item(), looped.step(step).item()) for step in steps]
    for step, (_, reference_loss) in enumerate(losses, 1):
        check_finite(reference_loss, step)  # Where the reference diverges, the layer is not to blame.
    windows = corpus.batch(settings.seed, settings.steps, settings.batch_size // settings.micro_batches)
    errors = _gradient_errors(ours.model, looped.model, windows.to(device))
    return Parity(losses, errors, expected_noise(config, device))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.set_defaults(steps=20)


def run(args: argparse.Namespace) -> int:
    config, device = config_from(args), device_from(args)
    config.check_router_learns()
    corpus = Corpus(read_text(args.data), config.train.sequence_length)
    print(explain(config.precision, args.backend, device))
    print(f"{config.train.steps} steps (--steps, not train.steps), in one process and with no CUDA graph")
    result = check(config, corpus, device, args.backend)

    print(f"\n{'step':>5} {'moe_gg':>9} {'reference':>9}")
    for step, (ours, looped) in enumerate(result.losses, 1):
        print(f"{step:5} {ours:9.5f} {looped:9.5f}")
    difference = _marked(result.loss_error, result.loss_bound)
    print(f"mean relative difference (at most {result.loss_bound:.2g}): {difference}")
    print(f"\n{'gradient':38} relative error (at most {result.gradient_bound:.2g})")
    for name, error in result.gradient_errors.items():
        print(f"{name:38} {_marked(error, result.gradient_bound)}")
    print("\nparity holds" if result.passed else "\nparity FAILED")
    return 0 if result.passed else 1


def _marked(error: float, bound: float) -> str:
    return f"{error:.2e}" + ("" if error <= bound else "  MISS")
