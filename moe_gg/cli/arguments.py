"""The arguments that commands share, and their checks. A wrong argument is refused in one line."""

import argparse
import importlib.util
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import torch

from moe_gg.runtime.target import BACKENDS, resolve_backend


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def refuse_empty(self, argv: Sequence[str]) -> None:
        """Refuses an empty word, as from an unset shell variable. As a path it means the current folder."""
        for before, word in pairwise([self.prog, *argv]):
            if not word or re.fullmatch(r"--[\w-]+=", word):
                self.error(f"the argument after {word or before} is empty")


class Gather(argparse.Action):
    """A list that replaces its default, and grows each time that its flag is repeated."""

    def __call__(self, parser: object, args: argparse.Namespace, values: Any, flag: object = None) -> None:
        earlier = getattr(args, self.dest)
        setattr(args, self.dest, values if earlier is self.default else earlier + values)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", type=str.lower, choices=BACKENDS)
    parser.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], help="default: the GPU, if any")


def device_from(args: argparse.Namespace) -> torch.device:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was asked for, but PyTorch finds no GPU")
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    backend_on(device, args.backend)
    return device


def backend_on(device: torch.device, backend: str) -> str:
    """Resolves "auto". On the command line, a backend that cannot run is bad input."""
    try:
        return resolve_backend(backend, torch.empty(0, device=device))
    except RuntimeError as error:
        raise ValueError(error) from None


def check_installed(flag: str, module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"{flag} needs {module}: pip install 'moe-gg[{extra}]'")


def check_seed(seed: int | None) -> None:
    if not 0 <= (seed or 0) < 2**64:
        raise ValueError(f"--seed must be from 0 to 2^64 - 1, got {seed}")


def check_writable(flag: str, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{flag} must name a file in an existing directory, got {path}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"{flag} names {path}, which you have no permission to write")
