"""The record of a run so far, as `results.json` and each checkpoint's `run.json` hold it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict


class Evaluation(TypedDict):
    step: int
    held_out_loss: float
    tokens_per_second: float | None
    expert_load: list[list[int]]  # slots by layer and expert


class Record(TypedDict):
    settings: dict[str, object]
    losses: list[float]
    evaluations: list[Evaluation]
    paths: list[str]


def read_json(path: Path) -> dict[str, object]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON ({error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} is not the record of a run")
    return content


def write_json(path: Path, content: Mapping[str, object]) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(content, file)
        file.flush()
        os.fsync(file.fileno())


def _all(values: object, kind: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _is_evaluation(value: object) -> bool:
    match value:
        case {
            "step": int(),
            "held_out_loss": float(),
            "tokens_per_second": float() | None,
            "expert_load": [_, *_] as loads,
        }:
            return all(load and _all(load, int) for load in loads)
    return False


def as_record(content: dict[str, Any], name: str) -> Record:
    """Checks a file's content and returns its record. The first release's checkpoints have no `paths`."""
    paths = content.get("paths", [])
    match content:
        case {"settings": dict(settings), "losses": list(losses), "evaluations": [*_, last] as evaluations}:
            typed = _all(losses, float) and _all(paths, str) and all(map(_is_evaluation, evaluations))
            if typed and last["step"] == len(losses):
                return Record(settings=settings, losses=losses, evaluations=list(evaluations), paths=paths)
    raise ValueError(f"{name} is not the record of a run")
