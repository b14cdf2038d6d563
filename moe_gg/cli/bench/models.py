"""What the benchmarks of whole steps share: well-known models' shapes, and how a step is measured."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from moe_gg.cli.bench import timing
from moe_gg.cli.bench.floors import Kernel
from moe_gg.cli.bench.timing import Row

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

MODELS = {  # each model's type in transformers, and how the model differs from that type's default config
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


def config_of(name: str, device: torch.device, layers: int | None, **changes: int) -> "PreTrainedConfig":
    from transformers import AutoConfig

    kind, sizes = MODELS[name]
    sizes = sizes | changes | (_ON_A_CPU if device.type == "cpu" else {})
    return AutoConfig.for_model(kind, **sizes | ({"num_hidden_layers": layers} if layers else {}))


def random_ids(model: "PreTrainedModel", tokens: int, longest: int) -> Tensor:
    length = min(tokens, longest)
    return torch.randint(model.config.vocab_size, (tokens // length, length), device=model.device)


def backward(model: "PreTrainedModel", ids: Tensor, head: bool) -> Tensor:
    """Runs forward under autocast and then backward, and returns the loss."""
    with torch.autocast(ids.device.type, torch.bfloat16):
        if head:
            loss = model(ids, labels=ids, use_cache=False).loss
        else:
            loss = model(ids, use_cache=False).last_hidden_state.float().square().mean()
    loss.backward()
    return loss.detach()


def _busiest_kernels(step: timing.Workload, device: torch.device) -> list[Row]:
    total: dict[str, float] = defaultdict(float)
    for name, ms in timing.trace_kernels(step, device):
        total[name] += ms
    busiest = sorted(total.items(), key=lambda kernel: -kernel[1])[:_LISTED_KERNELS]
    return [Kernel(*kernel)._asdict() for kernel in [("all of them", sum(total.values())), *busiest]]


def measure(
    compute_gradients: Callable[[], Tensor],
    optimizer: Optimizer,
    fault: Callable[[], str | None],
    tokens: int,
    steps: int,
    args: argparse.Namespace,
) -> Row:
    """Times at least `steps` optimizer steps, unless the loss or `fault` shows that the first two failed."""

    def step() -> Tensor:
        loss = compute_gradients()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    row: Row = {}
    device = optimizer.param_groups[0]["params"][0].device
    try:
        row["first_call_s"] = timing.first_call(step, device)[1]
        if failed := fault() if step().isfinite() else "the loss is not finite after a step":
            return row | {"failed": failed}
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        row["ms"] = timing.median_ms(step, device, args.seconds, steps)
        row["tokens_s"] = 1e3 * tokens / row["ms"]
        if device.type == "cuda":
            row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        if args.kernels:
            row["kernels"] = _busiest_kernels(step, device)
    except torch.OutOfMemoryError:
        row["failed"] = f"out of memory at {tokens} tokens"
        optimizer.zero_grad()
    return row
