"""The record of a run so far, as `results.json` and each checkpoint's `run.json` hold it."""

import json
import os
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON ({error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} is not the record of a run")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(content, file)
        file.flush()
        os.fsync(file.fileno())


def _all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _is_evaluation(value: Any) -> bool:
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
    """The record in a file's content. The first release's checkpoints have no `paths`."""
    record: Record = {key: content.get(key) for key in ("settings", "losses", "evaluations")}
    record["paths"] = content.get("paths", [])
    match record:
        case {"settings": dict(), "losses": list(losses), "evaluations": [*earlier, last]}:
            typed = _all(losses, float) and _all(record["paths"], str)
            if typed and all(map(_is_evaluation, [*earlier, last])) and last["step"] == len(losses):
                return record
    raise ValueError(f"{name} is not the record of a run")
