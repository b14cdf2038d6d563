"""The benchmark of a whole LoRA step: a well-known model's shape under peft, with random weights."""

import copy
import gc
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

import moe_gg
from moe_gg.cli.bench import timing
from moe_gg.cli.bench.floors import Kernel
from moe_gg.recipe import Recipe

Row = dict[str, Any]

SEQUENCE = 2048  # tokens at most
MODELS = {  # transformers' model type, whose default config has these models' widths, and the rest
    "qwen3-30b-a3b": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "gpt-oss-120b": ("gpt_oss", {"num_hidden_layers": 36, "num_local_experts": 128}),
}
_ON_A_CPU = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "head_dim": 8,
}
_LISTED_KERNELS = 24


def build(name: str, device: torch.device, experts: str, layers: int | None, head: bool) -> Any:
    """Every layer gets a copy of the same random experts, so that only one stack is ever held in bf16."""
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    kind, sizes = MODELS[name]
    sizes = sizes | (_ON_A_CPU if device.type == "cpu" else {})
    config = AutoConfig.for_model(kind, **sizes | ({"num_hidden_layers": layers} if layers else {}))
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


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor, head: bool) -> Tensor:
    with torch.autocast(ids.device.type, torch.bfloat16):
        if head:
            loss = model(ids, labels=ids, use_cache=False).loss
        else:
            loss = model(ids, use_cache=False).last_hidden_state.float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def _measure(model: Any, optimizer: torch.optim.Optimizer, tokens: int, args: Any) -> Row:
    device, length = model.device, min(tokens, SEQUENCE)
    ids = torch.randint(model.config.vocab_size, (tokens // length, length), device=device)
    step = partial(_step, model, optimizer, ids, args.head)
    row: Row = {"first_call_s": timing.first_call(step, device)[1]}
    if not step().isfinite():
        return row | {"failed": "the loss is not finite after a step"}
    if not all(p.any() for name, p in model.named_parameters() if "lora_B" in name):
        return row | {"failed": "a step has left some of the factors at zero"}
    if ids.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    row["ms"] = timing.median_ms(step, device, args.seconds, calls=4)
    row["tokens_s"] = 1e3 * tokens / row["ms"]
    if ids.is_cuda:
        row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    if args.kernels:
        total: Counter[str] = Counter()
        for name, ms in timing.trace(step, device):
            total[name] += ms  # type: ignore[assignment]
        listed = [("all of them", total.total()), *total.most_common(_LISTED_KERNELS)]
        row["kernels"] = [Kernel(*each)._asdict() for each in listed]
    return row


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
    for tokens in args.tokens:
        row = {"contender": name, "experts_format": experts, "layers": len(layers), "tokens": tokens}
        try:
            row |= _measure(model, optimizer, tokens, args)
        except torch.OutOfMemoryError:
            row["failed"] = f"out of memory at {tokens} tokens"
            optimizer.zero_grad()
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
