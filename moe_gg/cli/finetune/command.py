"""Fine-tune a transformers MoE model on your conversations or text; run it again to resume."""

import argparse
from dataclasses import replace

import torch

from moe_gg.cli.arguments import check_installed, device_from
from moe_gg.cli.finetune.config import add_options, config_from
from moe_gg.cli.train import ranks

_NEEDS = ("transformers", "accelerate", "peft", "datasets", "trl", "matplotlib")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser)
    parser.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.set_defaults(backend="auto")


def run(args: argparse.Namespace) -> int:
    config, device = config_from(args), device_from(args)
    for module in _NEEDS:
        check_installed("fine-tuning", module, "finetune")
    if config.batch is None:
        config = replace(config, batch=4 if device.type == "cuda" else 1)
    if config.learning_rate is None:
        config = replace(config, learning_rate=2e-4 if config.rank else 2e-5)
    from moe_gg.cli.finetune.job import finetune  # The command's help needs none of those libraries.

    with ranks.joined(device):
        if device.type == "cuda":  # Under torchrun, each process has just been given its own GPU.
            device = torch.device("cuda", torch.cuda.current_device())
        finetune(config, device)
    return 0
