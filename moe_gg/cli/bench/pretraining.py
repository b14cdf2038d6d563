"""The benchmark of a whole pretraining step: fp32 weights, autocast, micro-batches and AdamW.

Each decoder layer is compiled, on both sides.
"""

import argparse
import contextlib
import gc
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import moe_gg
from moe_gg.cli.bench import models
from moe_gg.cli.bench.timing import Row
from moe_gg.recipe import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SEQUENCE, MICRO_BATCHES, STEPS = 4096, 4, 20
_MODEL, _TOKENS = "qwen3-30b-a3b", 16384
_SIZES = {"num_hidden_layers": 4, "vocab_size": 4096}  # the whole embedding would outweigh so few layers


class _ToBf16(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()


def _multiply_in_bf16(experts: nn.Module) -> None:
    """Casts stock experts' weights and tokens: they ignore autocast, and fp32 would be an unfair baseline."""
    for name, _ in list(experts.named_parameters()):
        parametrize.register_parametrization(experts, name, _ToBf16(), unsafe=True)
    experts.register_forward_pre_hook(lambda _, given: (given[0].bfloat16(), *given[1:]))


def _build(
    args: argparse.Namespace, device: torch.device, recipe: Recipe | None, backend: str
) -> "PreTrainedModel":
    """Without a recipe, the model keeps transformers' `grouped_mm` experts."""
    from transformers import AutoModel

    config = models.config_of(_MODEL, device, args.layers, **_SIZES)
    torch.manual_seed(0)
    with device:
        model = AutoModel.from_config(config, dtype=torch.float32, experts_implementation="grouped_mm")
    if recipe is not None:
        moe_gg.swap(model, recipe, backend=backend)
    for layer in model.layers:
        if recipe is None:
            _multiply_in_bf16(layer.mlp.experts)
        if args.compile:
            layer.compile(fullgraph=True, dynamic=False)
    return model.train()


def _measure(model: "PreTrainedModel", tokens: int, swapped: bool, args: argparse.Namespace) -> Row:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ids = models.random_ids(model, tokens, SEQUENCE)

    def backward() -> Tensor:
        with moe_gg.reuse_weight_casts(model, accumulate=True) if swapped else contextlib.nullcontext():
            losses = [models.backward(model, ids, head=False) for _ in range(MICRO_BATCHES)]
        return losses[-1]

    def fault() -> str | None:
        for name, weight in model.named_parameters():
            if weight not in optimizer.state or not optimizer.state[weight]["exp_avg"].any():
                return f"no gradient of {name} has reached the optimizer"
        return None

    row = models.measure(backward, optimizer, fault, MICRO_BATCHES * tokens, STEPS, args)
    return {"layers": len(model.layers), "tokens": tokens, "accumulate": MICRO_BATCHES} | row


def rows(args: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    """Times stock transformers, then ours."""
    baseline = [(None, "auto")] if "baseline" in args.against else []
    for tokens in args.tokens or [_TOKENS if device.type == "cuda" else 32]:
        for recipe, backend in *baseline, *product(args.recipe, args.backend):
            row = _measure(_build(args, device, recipe, backend), tokens, recipe is not None, args)
            yield {"model": _MODEL, "contender": f"{recipe.name} {backend}" if recipe else "baseline"} | row
            torch.compiler.reset()
            gc.collect()  # the next model needs this one's memory
