"""A run's folder: nothing in it is lost, and a damaged checkpoint is never resumed."""

import enum
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from tiny_run import contents, refusal, results, train

from moe_gg.cli.train.run_folder import locked

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

UNSAVED = {"checkpoint": False}


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_steps")
    train(folder, "--steps", "2", "--backend", "torch")
    return folder


@pytest.fixture
def run(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "run")


@pytest.fixture
def refused_unharmed(run, capsys):
    def refused(*flags, **changes):
        before = contents(run)
        line = refusal(capsys, run, *flags, **changes)
        assert contents(run) == before
        return line

    return refused


def edit_record(path, change):
    record = json.loads((path / "run.json").read_text())
    change(record)
    (path / "run.json").write_text(json.dumps(record))


def test_other_settings_are_refused_by_name(run, refused_unharmed):
    changes = {"top_k": 3, "routing.z_loss": 0}
    assert "another precision, model.top_k, model.routing.z_loss;" in refused_unharmed(
        "--recipe", "FP8", model=changes
    )
    edit_record(run / "step-2", lambda record: record["settings"].update({"train.newer": 1}))
    assert "another train.newer" in refused_unharmed()


def test_a_folder_in_use_is_refused(run, refused_unharmed):
    with locked(run):
        assert "another run is using" in refused_unharmed()
    assert len(train(run, "--steps", "3")["losses"]) == 3


def test_results_that_no_checkpoint_continues_are_kept(run, refused_unharmed):
    longer = train(run, "--steps", "4", train=UNSAVED)
    for steps in "3", "6":
        assert "holds 4 steps that no checkpoint continues" in refused_unharmed("--steps", steps)
    shutil.rmtree(run / "step-2")
    assert "another precision" in refused_unharmed("--steps", "4", "--recipe", "fp8", train=UNSAVED)
    assert train(run, "--steps", "4", train=UNSAVED) == longer


def test_a_finished_run_changes_nothing_and_restores_what_is_missing(run):
    before = contents(run)
    train(run, "--steps", "2", "--backend", "inductor")
    assert contents(run) == before
    (run / "results.json").unlink(), (run / "loss.png").unlink()
    train(run, "--steps", "2", "--backend", "inductor")
    assert contents(run) == before


@pytest.mark.parametrize("name", ["results.json", "loss.png", "partial-checkpoint/notes", "step-4/notes"])
def test_a_users_file_in_the_way_is_named(run, refused_unharmed, name):
    (run / "results.json").unlink(), (run / "loss.png").unlink()
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_text('{"mine": 1}')
    assert Path(name).parts[0] in refused_unharmed()


def test_only_the_checkpoint_before_is_deleted_and_only_if_untouched(run):
    shutil.copytree(run / "step-2", run / "step-1")
    (run / "step-2/notes").write_text("mine")
    kept = contents(run / "step-1") | contents(run / "step-2")
    train(run)
    assert sorted(path.name for path in run.glob("step-*")) == ["step-1", "step-2", "step-6"]
    assert kept.items() <= contents(run).items()


def test_a_linked_checkpoint_is_resumed_and_kept(run, tmp_path):
    moved = Path(shutil.move(run / "step-2", tmp_path / "archive"))
    (run / "step-2").symlink_to(moved)
    before = contents(moved)
    assert len(train(run)["losses"]) == 6 and contents(moved) == before


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def zero_part_of_the_embedding(path):
    stored = pickle.loads((path / ".metadata").read_bytes()).storage_data
    (start,) = [place.offset for key, place in stored.items() if key.fqn == "model.embedding.weight"]
    overwrite(path / "__0_0.distcp", start + 4096, bytes(4))


def without_checksum(damage):
    """The first release's checkpoints have no checksum of their index."""
    return lambda path: (edit_record(path, lambda record: record.pop("index (CRC-32)")), damage(path))


DAMAGES = {
    "model.embedding.weight in __0_0.distcp": zero_part_of_the_embedding,
    "__0_0.distcp is not intact": lambda path: os.truncate(path / "__0_0.distcp", 50_000),
    "No such file": lambda path: (path / ".metadata").unlink(),
    ".metadata is not intact": lambda path: overwrite(path / ".metadata", 500, b"?"),
    ".metadata cannot be read": without_checksum(lambda path: os.truncate(path / ".metadata", 200)),
    "run.json is not JSON": lambda path: (path / "run.json").write_text("[" * 10**5),
    "not the record": lambda path: (path / "run.json").write_text("[]"),
    "the record of a run": lambda path: edit_record(path, lambda r: r["evaluations"][0].pop("expert_load")),
    "format 99": lambda path: edit_record(path, lambda record: record.update(format=99)),
    "saved as step-2": lambda path: path.rename(path.with_name("step-100")),
}


@pytest.mark.parametrize("words", DAMAGES)
def test_damage_is_named(run, refused_unharmed, words):
    DAMAGES[words](run / "step-2")
    assert words in refused_unharmed()


@pytest.mark.parametrize("hidden_in", ["index", "attribute", "entry"])
def test_no_code_runs_from_a_checkpoint(run, refused_unharmed, hidden_in):
    class Call:
        def __reduce__(self):
            if hidden_in == "attribute":
                return getattr, (dcp.Metadata, "__init__")
            return os.mkdir, (str(run / "called"),)

    def plant(path):
        if hidden_in == "entry":
            (path / ".metadata").unlink()
            dcp.save({"model": {"head.weight": Call()}}, checkpoint_id=path)
        else:
            (path / ".metadata").write_bytes(pickle.dumps(Call()))

    without_checksum(plant)(run / "step-2")
    assert "no part of an index" in refused_unharmed()
    assert not (run / "called").exists()


@pytest.mark.parametrize("by", ["name", "value"])
def test_an_index_opens_however_its_python_pickled_enums(run, by):
    class Pickler(pickle.Pickler):
        def reducer_override(self, each):
            if not isinstance(each, enum.Enum):
                return NotImplemented
            return (getattr, (type(each), each.name)) if by == "name" else (type(each), (each.value,))

    def rewrite(path):
        index = pickle.loads((path / ".metadata").read_bytes())
        with (path / ".metadata").open("wb") as file:
            Pickler(file).dump(index)
        assert (b"getattr" in (path / ".metadata").read_bytes()) == (by == "name")

    first = results(run)
    without_checksum(rewrite)(run / "step-2")
    assert train(run)["losses"][:2] == first["losses"]


def test_a_failed_write_gives_the_systems_reason_and_the_run_goes_on_later(run, capsys):
    resource = pytest.importorskip("resource")
    first, limits = results(run), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        line = refusal(capsys, run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in line
    assert train(run)["losses"][:2] == first["losses"]
