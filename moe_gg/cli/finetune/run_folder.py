"""A fine-tuning run's folder. The run resumes from what is there, and replaces nothing of another run."""

import contextlib
import json
import shutil
import zlib
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import TypedDict

from moe_gg.cli.train.record import read_json, write_json

_SETTINGS, _RESULTS, _PLOT, _CHECKPOINTS = "finetune.json", "results.json", "results.png", "checkpoints"
_LOCK, _DRAFT = ".moe-gg.lock", ".moe-gg.draft"


class Results(TypedDict):
    losses: list[float]  # of each step
    held_out: list[tuple[int, float]]  # steps and their losses
    tokens_per_second: float | None
    expert_load: list[list[int]]  # tokens by layer and expert, since the run last started


def default_path(model: str, settings: Mapping[str, object]) -> Path:
    return Path("runs", f"{Path(model).name}-{zlib.crc32(json.dumps(settings).encode()):08x}")


class RunFolder:
    """Finds how far the run in a folder has come. `trained` is its adapter or model, once finished."""

    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        self.path, self.settings = path, settings
        self.checkpoints = path / _CHECKPOINTS
        self.trained = path / ("adapter" if settings["rank"] else "model")
        self.checkpoint, self.started = self._latest_checkpoint(), date.today()
        names = {entry.name for entry in path.iterdir()} - {_LOCK, _DRAFT}
        if names and _SETTINGS not in names:
            raise ValueError(f"{path} holds {min(names)}, which is not this run's; choose another --out")
        if self.checkpoint or names - {_SETTINGS, _CHECKPOINTS}:  # Otherwise there is nothing to lose.
            recorded = read_json(path / _SETTINGS)
            if changed := [key for key, value in settings.items() if recorded.get(key) != value]:
                raise ValueError(
                    f"{path} holds a run with another {', '.join(changed)}; choose another --out"
                )
            self.started = date.fromisoformat(str(recorded.get("started")))

    def _latest_checkpoint(self) -> Path | None:
        """Passes over a checkpoint that a kill cut short. `Trainer` writes its state last."""
        steps = {}
        for file in self.checkpoints.glob("checkpoint-*/trainer_state.json"):
            with contextlib.suppress(ValueError):
                steps[int(str(read_json(file).get("global_step")))] = file.parent
        return steps[max(steps)] if steps else None

    def _replace(self, name: str, write: Callable[[Path], None]) -> None:
        write(self.path / _DRAFT)
        (self.path / _DRAFT).replace(self.path / name)

    def begin(self) -> None:
        recorded = {**self.settings, "started": self.started.isoformat()}
        self._replace(_SETTINGS, lambda draft: write_json(draft, recorded))

    def write_results(self, results: Results, plot: bool) -> None:
        self._replace(_RESULTS, lambda draft: write_json(draft, results))
        if plot:
            self._replace(_PLOT, lambda draft: _draw(results, draft))

    def finish(self, saved: Path) -> None:
        """Gives the saved weights their final name, and only then deletes the checkpoints."""
        saved.rename(self.trained)
        shutil.rmtree(self.checkpoints)

    def summary(self) -> str:
        return f"the losses and the experts' load are in {self.path / _RESULTS} and {self.path / _PLOT}"


def _draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    loss, load = figure.subplots(1, 2)
    loss.plot(range(1, len(results["losses"]) + 1), results["losses"], linewidth=0.8, label="training")
    if results["held_out"]:
        loss.plot(*zip(*results["held_out"], strict=True), "o-", label="held out")
    loss.set(xlabel="step", ylabel="loss, nats a token")
    loss.legend()
    if shares := [[n * len(row) / max(sum(row), 1) for n in row] for row in results["expert_load"]]:
        image = load.imshow(shares, aspect="auto", interpolation="nearest", vmin=0)
        figure.colorbar(image, label="load, over the layer's mean")
    load.set(xlabel="expert", ylabel="MoE layer")
    for axis in loss.xaxis, load.xaxis, load.yaxis:
        axis.get_major_locator().set_params(integer=True)
    figure.savefig(path, format="png", dpi=120)
