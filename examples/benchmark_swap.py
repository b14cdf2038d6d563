"""Time a swapped Qwen3-MoE against transformers' own `grouped_mm` experts. Needs a GPU with 40 GiB.

Four decoder layers with the widths of Qwen3-30B-A3B and random bf16 weights. Training is forward plus
backward over 4 sequences of 4096 tokens, without the output head. Decoding is `generate()` at batch 1.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig

import moe_gg

STOCK, NEW_TOKENS, ROUNDS = "grouped_mm", 32, 24


def build() -> PreTrainedModel:
    config = Qwen3MoeConfig(
        num_hidden_layers=4, hidden_size=2048, num_attention_heads=32, num_key_value_heads=4, head_dim=128,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa", experts_implementation=STOCK
        )


def select(model: PreTrainedModel, variant: str) -> None:
    moe_gg.unswap(model)
    if variant != STOCK:
        moe_gg.swap(model, variant)


def train_step(model: PreTrainedModel, ids: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
    model.train().zero_grad()
    hidden = model.model(ids, use_cache=False).last_hidden_state
    hidden.backward(upstream)
    return hidden.detach()


def decode(model: PreTrainedModel, prompt: torch.Tensor) -> None:
    model.eval().generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)


def seconds(run: Callable[[], object], repeats: int) -> float:
    """The median of the later half of back-to-back runs."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[repeats // 2 :])


def token_seconds(
    model: PreTrainedModel, variants: list[str], prompt: torch.Tensor
) -> dict[str, list[float]]:
    """One time for each round. Decoding waits for the host, whose speed drifts, so variants take turns."""
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    for variant in variants * (2 + ROUNDS):
        select(model, variant)
        times[variant].append(seconds(lambda: decode(model, prompt), 1) / NEW_TOKENS)
    return {variant: each[2:] for variant, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["bf16", "fp8"])
    recipes = parser.parse_args().recipes
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    model = build()
    ids = torch.randint(model.config.vocab_size, (4, 4096), device="cuda")
    upstream = torch.randn(4, 4096, 2048, device="cuda", dtype=torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("variant     step ms  tokens/s  ratio  peak GiB  error  decode ms/token  ratio (quartiles)")
    token = token_seconds(model, [STOCK, *recipes], ids[:1, :16])
    for variant in STOCK, *recipes:
        select(model, variant)
        hidden = train_step(model, ids, upstream).float().cpu()
        torch.cuda.reset_peak_memory_stats()
        step = seconds(lambda: train_step(model, ids, upstream), 8)
        peak = torch.cuda.max_memory_allocated() / 2**30
        if variant == STOCK:
            stock_hidden, stock_step = hidden, step
        error = (hidden - stock_hidden).norm() / stock_hidden.norm()
        ratios = [stock / ours for stock, ours in zip(token[STOCK], token[variant], strict=True)]
        (low, middle, high), ms = statistics.quantiles(ratios), 1e3 * statistics.median(token[variant])
        print(
            f"{variant:<11}{step * 1e3:8.1f}{ids.numel() / step:10.0f}{stock_step / step:7.2f}{peak:10.1f}"
            f"{error:7.3f}{ms:17.2f}{middle:7.3f} ({low:.3f}, {high:.3f})"
        )


if __name__ == "__main__":
    main()
