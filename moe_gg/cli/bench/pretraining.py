"""The benchmark of a whole pretraining step: fp32 weights, autocast, micro-batches and AdamW."""

import argparse
import contextlib
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import moe_gg
from moe_gg.cli.bench import models
from moe_gg.cli.bench.timing import Row

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SEQUENCE, MICRO_BATCHES, STEPS = 4096, 4, 20
_MODEL, _TOKENS = "qwen3-30b-a3b", 16384
_SIZES = {"num_hidden_layers": 4, "vocab_size": 4096}  # the whole embedding would outweigh so few layers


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
    optimizer.state.clear()  # the next contender needs the room
    return row


def rows(args: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    """Times stock transformers, whose `grouped_mm` experts ignore autocast and run in fp32, then ours."""
    from transformers import AutoModel

    config = models.config_of(_MODEL, device, args.layers, **_SIZES)
    torch.manual_seed(0)
    with device:
        model = AutoModel.from_config(config, dtype=torch.float32, experts_implementation="grouped_mm")
    model.train()
    for tokens in args.tokens or [_TOKENS if device.type == "cuda" else 32]:
        case = {"model": _MODEL, "layers": len(model.layers), "tokens": tokens, "accumulate": MICRO_BATCHES}
        if "baseline" in args.against:
            yield case | {"contender": "baseline"} | _measure(model, tokens, False, args)
        for recipe, backend in product(args.recipe, args.backend):
            moe_gg.swap(model, recipe, backend=backend)
            yield case | {"contender": f"{recipe.name} {backend}"} | _measure(model, tokens, True, args)
            moe_gg.unswap(model)
