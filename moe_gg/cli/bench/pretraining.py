"""The benchmark of a whole pretraining step: fp32 weights, autocast, micro-batches and AdamW."""

import contextlib
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

import moe_gg
from moe_gg.cli.bench import models
from moe_gg.cli.bench.models import Row
from moe_gg.recipe import Recipe

SEQUENCE, MICRO_BATCHES, STEPS = 4096, 4, 20
_MODEL, _TOKENS = "qwen3-30b-a3b", 16384
_SIZES = {"num_hidden_layers": 4, "vocab_size": 4096}  # the whole embedding would outweigh so few layers


def _build(device: torch.device, layers: int | None) -> Any:
    from transformers import AutoModel

    config = models.config_of(_MODEL, device, layers, **_SIZES)
    torch.manual_seed(0)
    with device:
        return AutoModel.from_config(config, dtype=torch.float32, experts_implementation="grouped_mm").train()


def _measure(model: Any, tokens: int, swapped: bool, args: Any) -> Row:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ids = models.random_ids(model, tokens, SEQUENCE)

    def step() -> Tensor:
        with moe_gg.reuse_weight_casts(model, accumulate=True) if swapped else contextlib.nullcontext():
            losses = [models.backward(model, ids, head=False) for _ in range(MICRO_BATCHES)]
        optimizer.step()
        optimizer.zero_grad()
        return losses[-1]

    def fault() -> str | None:
        for name, weight in model.named_parameters():
            if weight not in optimizer.state or not optimizer.state[weight]["exp_avg"].any():
                return f"no gradient of {name} has reached the optimizer"
        return None

    row = models.measure(step, fault, model.device, MICRO_BATCHES * tokens, STEPS, args)
    optimizer.zero_grad()  # of a step that ran out of memory
    optimizer.state.clear()  # the next contender needs the room
    return row


def rows(args: Any, device: torch.device) -> Iterator[Row]:
    """The baseline is stock transformers, whose `grouped_mm` experts ignore autocast and multiply in fp32."""
    model = _build(device, args.layers)
    for tokens in args.tokens or [_TOKENS if device.type == "cuda" else 32]:
        case = {"model": _MODEL, "layers": len(model.layers), "tokens": tokens, "accumulate": MICRO_BATCHES}
        stock = {}
        if "baseline" in args.against:
            stock = _measure(model, tokens, False, args)
            yield case | {"contender": "baseline", "ratio": 1.0 if "ms" in stock else None} | stock
        for recipe, backend in product(args.recipe, args.backend):
            moe_gg.swap(model, recipe, backend=backend)
            row = {"contender": f"{Recipe.load(recipe).name} {backend}"} | _measure(model, tokens, True, args)
            moe_gg.unswap(model)
            if "ms" in row and "ms" in stock:
                row["ratio"] = stock["ms"] / row["ms"]
            yield case | row
