"""Sharded checkpoints, each a folder `step-N` that gets that name only once it is whole."""

import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_gg.cli import ranks

_FORMAT = 1
_RECORD = "run.json"


def _whole(folder: Path) -> list[Path]:
    steps = [path for path in folder.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted(steps, key=lambda path: int(path.name.removeprefix("step-")))


def _transfer(move: Callable[..., Any], state: dict[str, Any], path: Path) -> None:
    from torch.distributed.checkpoint import CheckpointException

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # One process is intended.
        try:
            move(state, checkpoint_id=path)
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise OSError(f"could not {move.__name__} the checkpoint {path}: {cause!r}") from error


def save(folder: Path, step: int, state: dict[str, Any], record: dict[str, Any]) -> None:
    """Every rank writes its shards of `state`. Older checkpoints go only once this one is in place."""
    import torch.distributed.checkpoint as dcp

    partial = folder / "partial-checkpoint"
    if ranks.rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        with open(partial / _RECORD, "w") as file:
            json.dump({"format": _FORMAT, **record}, file)
            file.flush()
            os.fsync(file.fileno())
    ranks.barrier()
    _transfer(dcp.save, state, partial)
    if ranks.rank() == 0:
        partial.rename(folder / f"step-{step}")
        for older in _whole(folder)[:-1]:
            shutil.rmtree(older)
    ranks.barrier()


def latest(folder: Path) -> Path | None:
    return next(reversed(_whole(folder)), None)


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads((path / _RECORD).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path / _RECORD} is damaged: {error}") from error
    if (found := record.pop("format", None)) != _FORMAT:
        raise ValueError(f"{path} has checkpoint format {found}, but this release reads format {_FORMAT}")
    return record


def load(path: Path, state: dict[str, Any]) -> None:
    """Fills `state` in place, however many ranks wrote the checkpoint."""
    import torch.distributed.checkpoint as dcp

    _transfer(dcp.load, state, path)
