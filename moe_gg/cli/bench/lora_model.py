"""The benchmark of a whole LoRA step: a well-known model's shape under peft, with random weights."""

import argparse
import copy
import gc
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import torch

import moe_gg
from moe_gg.cli.bench import models
from moe_gg.cli.bench.timing import Row
from moe_gg.recipe import Recipe

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

SEQUENCE = 2048  # the most tokens in a sequence


def build(name: str, device: torch.device, experts: str, layers: int | None, head: bool) -> "PreTrainedModel":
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


def _with_lora(model: "PreTrainedModel", rank: int, device: torch.device) -> "PeftModel":
    from peft import LoraConfig, get_peft_model

    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    with device:  # peft would draw the LoRA factors on the host
        return get_peft_model(model, LoraConfig(r=rank, target_modules=attention, target_parameters=stacks))


def _contender_rows(
    args: argparse.Namespace, device: torch.device, experts: str, recipe: Recipe | None, backend: str
) -> Iterator[Row]:
    """Yields a row for each token count. Without a recipe, the model is left to stock peft."""
    model, name = build(args.model, device, experts, args.layers, args.head), "baseline"
    if recipe is not None:
        moe_gg.swap(model, recipe, backend=backend)
        name = f"{experts}, {recipe.name} {backend}" + ", compiled" * args.compile
    layers, model = model.base_model.layers, _with_lora(model, args.lora, device).train()
    if args.compile and recipe is not None:
        moe_gg.compile(model)
    else:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)

    def fault() -> str | None:
        trained = all(p.any() for key, p in model.named_parameters() if "lora_B" in key)
        return None if trained else "a step has left some of the LoRA factors at zero"

    case = {"model": args.model, "rank": args.lora, "head": args.head, "layers": len(layers)}
    for tokens in args.tokens or [SEQUENCE]:
        backward = partial(models.backward, model, models.random_ids(model, tokens, SEQUENCE), args.head)
        row = models.measure(backward, optimizer, fault, tokens, 4, args)
        yield case | {"contender": name, "experts_format": experts, "tokens": tokens} | row


def rows(args: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    """Times the baseline, which is stock peft on transformers' `grouped_mm` experts in bf16, then ours."""
    baseline = [("bf16", None, "auto")] if "baseline" in args.against else []
    for experts, recipe, backend in *baseline, *product(args.experts, args.recipe, args.backend):
        yield from _contender_rows(args, device, experts, recipe, backend)
        torch.compiler.reset()
        gc.collect()  # the next model needs this one's memory
