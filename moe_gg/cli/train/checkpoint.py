"""Sharded checkpoints, each a folder `step-N` that gets that name only once it is whole."""

import contextlib
import functools
import re
import shutil
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp

from moe_gg.cli.train import ranks
from moe_gg.cli.train.checkpoint_storage import INDEX, SHARD, Reader, Writer
from moe_gg.cli.train.record import Record, as_record, read_json, write_json

RECORD = "run.json"
PARTIAL = "partial-checkpoint"
TO_RESUME = "restore it, move it away, or choose another --out"
_FORMAT = 1
_NUMBERED = re.compile(r"step-\d+")
_INDEX_CHECKSUM = "index (CRC-32)"


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def latest(folder: Path) -> Path | None:
    numbered = (path for path in folder.glob("step-*") if _NUMBERED.fullmatch(path.name))
    return max(numbered, key=_step, default=None)


def discard(path: Path) -> None:
    """Deletes a checkpoint, unless it is a link or holds anything that saving does not write."""
    if path.is_dir() and not path.is_symlink():
        names = {file.name for file in path.iterdir()} - {RECORD, INDEX, f"{INDEX}.tmp"}
        if all(map(SHARD.fullmatch, names)):
            shutil.rmtree(path)


@contextlib.contextmanager
def _explained(action: str, remedy: str, path: Path) -> Iterator[None]:
    """Turns a failure on any rank into an error on every rank, which names the checkpoint and a remedy."""
    with ranks.together(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # One process is intended.
        try:
            yield
        except (ValueError, OSError, dcp.CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if hasattr(error, "failures") else error
            raise ValueError(f"could not {action} the checkpoint {path}: {cause}; {remedy}") from error


_loading = functools.partial(_explained, "load", TO_RESUME)
_saving = functools.partial(_explained, "save", "earlier checkpoints are kept")


def save(folder: Path, state: dict[str, object], record: Record) -> Path:
    """Writes this rank's shards of `state`, and returns the checkpoint's folder. Every rank must call it."""
    partial, path = folder / PARTIAL, folder / f"step-{len(record['losses'])}"
    with _saving(path):
        if ranks.rank() == 0:
            partial.mkdir()
    with _saving(path):
        dcp.save(state, storage_writer=Writer(partial))
        if ranks.rank() == 0:
            checksum = zlib.crc32((partial / INDEX).read_bytes())
            write_json(partial / RECORD, {"format": _FORMAT, _INDEX_CHECKSUM: checksum, **record})
            partial.rename(path)
    return path


def read_record(path: Path) -> Record:
    with _loading(path):
        content = read_json(path / RECORD)
        if (found := content.get("format")) != _FORMAT:
            raise ValueError(f"it has format {found}, but this release reads format {_FORMAT}")
        record = as_record(content, RECORD)
        if _NUMBERED.fullmatch(path.name) and (steps := len(record["losses"])) != _step(path):
            raise ValueError(f"it was saved as step-{steps}")
        # The first release wrote no checksum of the index.
        if content.get(_INDEX_CHECKSUM) not in (None, zlib.crc32((path / INDEX).read_bytes())):
            raise ValueError(f"{INDEX} is not intact")
    return record


def verify(path: Path) -> Reader:
    """Compares every tensor with its checksum, sharing the work among the ranks, and returns a reader."""
    with _loading(path):
        reader = Reader(path)
        reader.verify(slice(ranks.rank(), None, ranks.world_size()))
    return reader


def load(path: Path, state: dict[str, object]) -> None:
    """Fills `state` in place, however many ranks wrote the checkpoint."""
    reader = verify(path)
    with _loading(path):
        dcp.load(state, storage_reader=reader)
