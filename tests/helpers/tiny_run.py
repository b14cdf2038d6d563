"""A training run small enough for tests, driven through the command line."""

import argparse
import json
from pathlib import Path

import torch

from moe_gg.cli import main

TEXT = Path(argparse.__file__).read_text(encoding="utf-8")[:40_000]
TABLES = {
    "precision": {"preset": "bf16"},
    "model": {"dim": 32, "heads": 2, "hidden_dim": 32, "num_experts": 4},
    "train": {
        "steps": 6,
        "batch_size": 8,
        "sequence_length": 16,
        "warmup_steps": 2,
        "eval_every": 2,
        "eval_batches": 2,
    },
}


def arguments(folder, **changes):
    """Writes a config, with `changes` by table, and the text; returns the arguments that name them."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for name, table in TABLES.items():
        values = table | changes.get(name, {})
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in values.items())]
    (folder / "run.toml").write_text("\n".join(lines))
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return [str(folder / "run.toml"), "--data", str(folder / "text.txt")]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def train(folder, *flags, **changes):
    assert main(["train", *arguments(folder, **changes), "--out", str(folder), *flags]) == 0
    return results(folder)


def refusal(capsys, folder, *flags, **changes):
    """The one line with which the run is refused."""
    assert main(["train", *arguments(folder, **changes), "--out", str(folder), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def contents(folder):
    """Every file that the user would miss."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.name not in ("run.toml", ".moe-gg.lock")}


def saved(folder):
    """Every tensor of the folder's only checkpoint, by its flat name."""
    import torch.distributed.checkpoint as dcp

    (path,) = folder.glob("step-*")
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(state, checkpoint_id=path)
    return state
