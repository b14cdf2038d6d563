"""What the commands' arguments have in common: none is dropped, and a wrong one is refused in one line."""

import argparse
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def refuse_empty(self, argv: Sequence[str]) -> None:
        """An unset shell variable leaves an empty word, which as a path would mean the current folder."""
        for before, word in pairwise([self.prog, *argv]):
            if not word or re.fullmatch(r"--[\w-]+=", word):
                self.error(f"the argument after {word or before} is empty")


class Gather(argparse.Action):
    """A list that replaces its default, and grows each time that its flag is repeated."""

    def __call__(
        self, parser: object, args: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        earlier = getattr(args, self.dest)
        setattr(args, self.dest, values if earlier is self.default else earlier + values)


def check_seed(seed: int | None) -> None:
    if not 0 <= (seed or 0) < 2**64:
        raise ValueError(f"--seed must be from 0 to 2^64 - 1, got {seed}")


def check_writable(flag: str, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{flag} must name a file in an existing directory, got {path}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"{flag} names {path}, which you have no permission to write")
