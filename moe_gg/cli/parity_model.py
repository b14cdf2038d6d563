"""`moe-gg parity --model`: what each recipe does to a pretrained model, on one sequence of text."""

import argparse
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gg.cli.arguments import check_installed, check_seed, check_writable, device_from
from moe_gg.cli.text_files import read_text
from moe_gg.cli.tokens import check_vocabulary, load_tokenizer
from moe_gg.integrations.checkpoints.loading import from_pretrained
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.parity.experts import find_experts, on_reference, with_recipe
from moe_gg.integrations.parity.parity import Reference
from moe_gg.integrations.parity.report import ParityReport, largest
from moe_gg.integrations.replay.record import record_routing
from moe_gg.integrations.swap.swap import swap
from moe_gg.recipe import PRESETS, Recipe

FLAGS = ("experts", "tokens", "dtype", "plot")  # these need --model
_TOKENS = 512
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_BYTES_A_TOKEN = 64  # more than any tokenizer averages


class Prediction(NamedTuple):
    """The results of a forward pass in which the routers choose freely."""

    loss: float
    log_probs: Tensor  # [length, vocabulary]
    expert_ids: Tensor


class Drift(NamedTuple):
    loss: float  # ours less the reference's
    median_kl: float
    mean_kl: float
    rerouted: float  # the share of slots with an expert that the reference did not choose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a pretrained model, in place of the one that is trained here")
    group.add_argument("--model", metavar="NAME_OR_FOLDER", help="a transformers model, with its tokenizer")
    group.add_argument("--experts", metavar="FORMAT", help="pack the experts: nvfp4, mxfp4 or fp8_128x128")
    group.add_argument("--tokens", type=int, help=f"how much of the text to use (default: {_TOKENS})")
    group.add_argument("--dtype", choices=_DTYPES, help="the model's (default: bf16 on a GPU, else fp32)")
    group.add_argument("--plot", type=Path, metavar="PNG", help="also draw the error by layer")


@torch.no_grad()
def predict(model: nn.Module, tokens: Tensor) -> Prediction:
    with record_routing(model) as routing:
        log_probs = model(tokens, use_cache=False).logits[0].float().log_softmax(-1)
    return Prediction(F.nll_loss(log_probs[:-1], tokens[0, 1:]).item(), log_probs, routing.expert_ids)


def drift(ours: Prediction, reference: Prediction) -> Drift:
    kl = (reference.log_probs.exp() * (reference.log_probs - ours.log_probs)).sum(-1).clamp(min=0)
    kept = (ours.expert_ids[..., None] == reference.expert_ids[..., None, :]).any(-1)
    rerouted = (~kept).float().mean().item()
    return Drift(ours.loss - reference.loss, kl.median().item(), kl.mean().item(), rerouted)


def _check(args: argparse.Namespace) -> None:
    """Refuses bad arguments before loading, which takes minutes."""
    if args.config is not None or args.steps is not None:
        raise ValueError("--model trains nothing, so it takes neither a config file nor --steps")
    if args.tokens is not None and args.tokens < 2:
        raise ValueError(f"--tokens must be at least 2, got {args.tokens}")
    check_seed(args.seed)
    Request.load(args.experts)
    if args.plot is not None:
        check_writable("--plot", args.plot)
        check_installed("--plot", "matplotlib", "plots")
    check_installed("--model", "transformers", "transformers")


def _tokens(args: argparse.Namespace) -> Tensor:
    count = args.tokens or _TOKENS
    text = read_text(args.data)[: count * _BYTES_A_TOKEN].decode(errors="ignore")
    ids = load_tokenizer(args.model)(text, verbose=False)["input_ids"][:count]
    if len(ids) < 2:
        raise ValueError(
            f"--data has {len(ids)} tokens for the tokenizer of {args.model}, and a loss needs 2"
        )
    return torch.tensor([ids])


def run(args: argparse.Namespace, names: list[str]) -> int:
    _check(args)
    recipes, device = {name: Recipe.load(name) for name in names or PRESETS}, device_from(args)
    dtype = args.dtype or ("bf16" if device.type == "cuda" else "fp32")
    tokens = _tokens(args).to(device)
    model = from_pretrained(args.model, backend=args.backend, dtype=_DTYPES[dtype]).to(device).eval()
    check_vocabulary(tokens, model.get_input_embeddings(), args.model)
    print(f"{args.model} in {dtype} on {device}, {tokens.numel()} tokens")
    with on_reference(model):
        stock = predict(model, tokens)
    if args.experts is not None:
        swap(model, experts=args.experts, backend=args.backend)

    reference = Reference(model, lambda model: model(tokens, labels=tokens, use_cache=False).loss)
    rows = []
    for name, recipe in recipes.items():
        torch.manual_seed(args.seed or 0)
        report = reference.compare(recipe)
        with with_recipe(find_experts(model), recipe):
            rows.append((name, report, drift(predict(model, tokens), stock)))
        print(f"\n{report}", flush=True)
    print(f"\n{_table(rows, stock.loss)}")
    if args.plot is not None:
        _draw({name: report for name, report, _ in rows}, args.plot)
        print(f"the error by layer is in {args.plot}")
    return 0 if all(report.holds for _, report, _ in rows) else 1


def _table(rows: list[tuple[str, ParityReport, Drift]], loss: float) -> str:
    width = max(len("recipe"), *(len(name) for name, _, _ in rows))
    lines = [
        f"{'':{width}}  {'worst layer alone':>25}  {'whole model':>15}  free routing, from loss {loss:.4f}",
        f"{'recipe':{width}}  parity   output  gradient  median gradient  "
        "    loss  median KL  mean KL  rerouted",
    ]
    for name, report, free in rows:
        output = largest({layer.name: layer.output for layer in report.layers})[1]
        gradient = largest({layer.name: largest(layer.gradients)[1] for layer in report.layers})[1]
        lines.append(
            f"{name:{width}}  {'holds' if report.holds else 'FAILED':6} {output:8.1e}  {gradient:8.1e}  "
            f"{median(report.errors.values()):15.1e}  {free.loss:+8.4f}  {free.median_kl:9.1e}  "
            f"{free.mean_kl:7.1e}  {free.rerouted:8.1%}"
        )
    return "\n".join(lines)


def _draw(reports: dict[str, ParityReport], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    outputs, gradients = figure.subplots(1, 2, sharey=True)
    for name, report in reports.items():
        outputs.plot([layer.output for layer in report.layers], ".-", label=name)
        gradients.plot([largest(layer.gradients)[1] for layer in report.layers], ".-")
    outputs.set(title="output", xlabel="MoE layer", ylabel="relative error, alone", ylim=(0, None))
    gradients.set(title="worst gradient", xlabel="MoE layer")
    figure.legend(loc="outside right upper")
    figure.savefig(path, format="png", dpi=120)
