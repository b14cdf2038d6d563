"""Text as windows of bytes. A step's batch depends only on the seed and the step, so a run can resume."""

import zlib

import numpy as np
import torch
from torch import Tensor

_HELD_OUT_EVERY = 20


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
        """Returns held-out windows from all parts of the text, the same for every seed."""
        return torch.from_numpy(self._windows[self._held_out[:limit]])
