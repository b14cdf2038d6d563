"""Text as windows of bytes. A step's batch depends only on the seed and the step, so a run can resume."""

import os
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_HELD_OUT_EVERY = 20
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def _files(folder: Path, skip: set[str]) -> Iterator[Path]:
    """The files below a folder in a fixed order, apart from hidden ones and the folders in `skip`."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name not in skip and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _read(file: Path) -> bytes:
    try:
        return file.read_text(encoding="utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error.reason} at byte {error.start}") from error


def read_text(path: Path | None) -> bytes:
    """A file, the files below a folder, or the source of Python's standard library."""
    if path is None:
        library = _files(Path(sysconfig.get_path("stdlib")), _NOT_THE_LIBRARY)
        return b"\n".join(file.read_bytes() for file in library if file.suffix == ".py")
    return b"\n".join(map(_read, _files(path, set()) if path.is_dir() else [path]))


class Corpus:
    """Windows of `sequence_length + 1` bytes that do not overlap. One in twenty is held out."""

    def __init__(self, text: bytes, sequence_length: int) -> None:
        width = sequence_length + 1
        count = len(text) // width
        if count < 2:
            raise ValueError(
                f"the data has {len(text)} bytes, but sequence_length {sequence_length} needs {2 * width}"
            )
        self.size = len(text)
        self.checksum = zlib.crc32(text)
        self._windows = np.frombuffer(text, np.uint8, count * width).reshape(count, width)
        self._training = np.flatnonzero(np.arange(count) % _HELD_OUT_EVERY)
        self._held_out = np.random.default_rng(0).permutation(np.arange(0, count, _HELD_OUT_EVERY))

    def batch(self, seed: int, step: int, size: int) -> Tensor:
        chosen = np.random.default_rng([seed, step]).choice(self._training, size)
        return torch.from_numpy(self._windows[chosen])

    def held_out(self, limit: int) -> Tensor:
        """The same windows whatever the seed, drawn from all parts of the text."""
        return torch.from_numpy(self._windows[self._held_out[:limit]])
