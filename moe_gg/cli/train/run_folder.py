"""A run's folder. One run uses it at a time, and overwrites only its own earlier output."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from moe_gg.cli.train import checkpoint, ranks
from moe_gg.cli.train.record import Record, as_record, read_json, write_json
from moe_gg.cli.train.settings import Settings, differences

_RESULTS, _PLOT = "results.json", "loss.png"
_LOCK, _DRAFT = ".moe-gg.lock", ".moe-gg.draft"


def _read_results(folder: Path) -> Record:
    return as_record(read_json(folder / _RESULTS), _RESULTS)


def holds_run(folder: Path) -> bool:
    """Returns whether some run has left its output in the folder."""
    if any(folder.glob(f"step-*/{checkpoint.RECORD}")) or any(folder.glob(f"{checkpoint.PARTIAL}/*.distcp")):
        return True
    try:
        return (folder / _RESULTS).is_file() and bool(_read_results(folder))
    except ValueError:
        return False


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks the folder. The first rank holds the lock, and the system frees it however that process ends."""
    with contextlib.ExitStack() as held:
        with ranks.together():
            if ranks.rank() == 0:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    held.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
                except filelock.Timeout:
                    raise ValueError(
                        f"another run is using {folder}; wait, or choose another --out"
                    ) from None
                except OSError as error:
                    raise ValueError(f"{folder} cannot be the run's folder: {error}") from error
        yield


class RunFolder:
    """The progress of the run in a locked folder. Opening it fails if another file is in the run's way."""

    def __init__(self, path: Path, settings: Settings, steps: int) -> None:
        self.path, self._settings = path, settings
        self.record: Record = {"settings": settings, "losses": [], "evaluations": [], "paths": []}
        self.checkpoint = checkpoint.latest(path)
        if self.checkpoint:
            self.record = self._of_this_run(checkpoint.read_record(self.checkpoint), self.checkpoint)
        self._steps_in_results = 0
        with ranks.together():
            if os.path.lexists(path / _RESULTS):
                self._adopt_results(steps)
            else:
                self._check_free(_PLOT)
            if ranks.rank() == 0:
                checkpoint.discard(path / checkpoint.PARTIAL)
                self._check_free(checkpoint.PARTIAL)

    def _check_free(self, name: str) -> None:
        if os.path.lexists(self.path / name):
            raise ValueError(f"{self.path / name} is not this run's; move it away, or choose another --out")

    def _of_this_run(self, record: Record, source: Path) -> Record:
        if changed := differences(self._settings, record["settings"]):
            raise ValueError(
                f"{source} is from a run with another {', '.join(changed)}; choose another --out"
            )
        return record | {"settings": self._settings}

    def _adopt_results(self, steps: int) -> None:
        """Accepts earlier results if the checkpoint continues them, or if they are of the finished run."""
        try:
            results = _read_results(self.path)
        except ValueError as error:
            raise ValueError(f"in {self.path}, {error}; move it away, or choose another --out") from error
        results = self._of_this_run(results, self.path / _RESULTS)
        done = self._steps_in_results = len(results["losses"])
        if results["losses"] == self.record["losses"][:done]:
            self.add_paths(results["paths"])
        elif steps == done > len(self.record["losses"]):
            self.record = results
        else:
            raise ValueError(
                f"{self.path / _RESULTS} holds {done} steps that no checkpoint continues; "
                "move it away, or choose another --out"
            )

    def add_paths(self, paths: list[str]) -> None:
        """Records descriptions of the kernels that ran. A resumed run may add others."""
        self.record["paths"] = list(dict.fromkeys([*self.record["paths"], *paths]))

    def save(self, state: dict[str, object]) -> None:
        """Saves a checkpoint, and only then deletes the one before."""
        before, self.checkpoint = self.checkpoint, checkpoint.save(self.path, state, self.record)
        with ranks.together():
            if before and ranks.rank() == 0:
                checkpoint.discard(before)

    def write_results(self) -> str:
        """Brings the results and their plot up to date, and says where they are."""
        results, plot, draft = (self.path / name for name in (_RESULTS, _PLOT, _DRAFT))
        stale = self._steps_in_results < len(self.record["losses"])
        if stale:
            write_json(draft, self.record)
            draft.replace(results)
        if importlib.util.find_spec("matplotlib") is None:
            return f"results are in {results}; for a plot of the loss, install matplotlib and run this again"
        if stale or not plot.exists():
            _draw(self.record, draft)
            draft.replace(plot)
        return f"results are in {results} and {plot}"


def _draw(record: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    held_out = {each["step"]: each["held_out_loss"] for each in record["evaluations"]}
    axes.plot(range(1, len(record["losses"]) + 1), record["losses"], linewidth=0.8, label="training")
    axes.plot(list(held_out), list(held_out.values()), "o", label="held out")
    axes.set(xlabel="step", ylabel="loss, nats a byte")
    axes.legend()
    figure.savefig(path, format="png", dpi=120)
