"""The benchmark of a whole LoRA step: a well-known model's shape under peft, with random weights."""

import copy
import gc
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import moe_gg
from moe_gg.cli.bench import models
from moe_gg.recipe import Recipe

Row = dict[str, Any]

SEQUENCE = 2048  # tokens at most


def build(name: str, device: torch.device, experts: str, layers: int | None, head: bool) -> Any:
    """Every layer gets a copy of the same random experts, so that only one stack is ever held in bf16."""
    from transformers import AutoModel, AutoModelForCausalLM

    config = models.config_of(name, device, layers)
    with torch.device("meta"):
        auto_class = AutoModelForCausalLM if head else AutoModel
        model = auto_class.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    blocks = [layer.mlp for layer in model.base_model.layers]
    torch.manual_seed(0)
    stack = blocks[0].experts.to_empty(device=device).requires_grad_(False)
    for weight in stack.parameters():
        weight.normal_(std=config.initializer_range)
    if experts != "bf16":
        moe_gg.swap(stack, experts=experts)
    for block in blocks:
        block.experts = None
    model.to_empty(device=device)
    for block in blocks:
        block.experts = stack if block is blocks[0] else copy.deepcopy(stack)
        block.experts._is_hf_initialized = True
    model.initialize_weights()
    return model


def _with_lora(model: Any, rank: int, device: torch.device) -> Any:
    from peft import LoraConfig, get_peft_model

    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    with device:  # peft would draw the factors on the host
        return get_peft_model(model, LoraConfig(r=rank, target_modules=attention, target_parameters=stacks))


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor, head: bool) -> Tensor:
    loss = models.backward(model, ids, head)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def _measure(model: Any, optimizer: torch.optim.Optimizer, tokens: int, args: Any) -> Row:
    def fault() -> str | None:
        trained = all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
        return None if trained else "a step has left some of the factors at zero"

    step = partial(_step, model, optimizer, models.random_ids(model, tokens, SEQUENCE), args.head)
    return models.measure(step, fault, model.device, tokens, 4, args)


def _contender_rows(
    args: Any, device: torch.device, experts: str, ours: tuple[str, str] | None
) -> Iterator[Row]:
    """A row for each token count. `ours` is a recipe and a backend, or None for stock peft."""
    model, name = build(args.model, device, experts, args.layers, args.head), "baseline"
    if ours is not None:
        moe_gg.swap(model, ours[0], backend=ours[1])
        name = f"{experts}, {Recipe.load(ours[0]).name} {ours[1]}" + ", compiled" * args.compile
    layers, model = model.base_model.layers, _with_lora(model, args.lora, device).train()
    for layer in layers if args.compile and ours is not None else ():
        layer.compile(fullgraph=True, dynamic=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    for tokens in args.tokens or [SEQUENCE]:
        row = {"contender": name, "experts_format": experts, "layers": len(layers), "tokens": tokens}
        row |= _measure(model, optimizer, tokens, args)
        optimizer.zero_grad()  # of a step that ran out of memory
        yield row


def rows(args: Any, device: torch.device) -> Iterator[Row]:
    """The baseline is stock peft, on transformers' `grouped_mm` experts in bf16."""
    ours = [(experts, tuple(rest)) for experts, *rest in product(args.experts, args.recipe, args.backend)]
    baseline_ms = {}
    for experts, options in [("bf16", None)] * ("baseline" in args.against) + ours:  # type: ignore[operator]
        for row in _contender_rows(args, device, experts, options):
            if "ms" in row and options is None:
                baseline_ms[row["tokens"]] = row["ms"]
            if "ms" in row and row["tokens"] in baseline_ms:
                row["ratio"] = baseline_ms[row["tokens"]] / row["ms"]
            yield {"model": args.model, "rank": args.lora, "head": args.head} | row
        torch.compiler.reset()
        gc.collect()  # the next model needs this one's memory
