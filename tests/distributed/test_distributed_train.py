"""`moe-gg train` on several processes, and its sharded checkpoints."""

import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from processes import LIMIT_SECONDS, LOOPBACK, on_ranks
from support import relative_error
from tiny_run import arguments, results, saved, train

from moe_gg.cli import main
from moe_gg.cli.train.run_folder import locked

# The balancing loss is computed on each rank's own tokens, so it would differ from one process's.
MODEL = {"routing.balance_loss": 0, "routing.z_loss": 0}
SETTINGS = {"batch_size": 7}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def command(folder, degree):
    named = arguments(folder, model=MODEL, train=SETTINGS | {"expert_parallel": degree})
    return ["train", *named, "--out", str(folder), "--device", "cpu"]


def run(argv):
    assert main(argv) == 0


def run_until_killed(argv):
    """Rank 1 dies halfway through writing its shards of the second checkpoint."""
    finish = dcp.FileSystemWriter.write_data

    def write_data(self, *args):
        written = finish(self, *args)
        if dist.get_rank() == 1 and list(self.path.parent.glob("step-*")):
            os.truncate(next(self.path.glob("__1_*")), 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    dcp.FileSystemWriter.write_data = write_data
    main(argv)


def assert_same_run(folder, other):
    got, want = results(folder), results(other)
    assert got["losses"] == pytest.approx(want["losses"], rel=1e-5)
    last, wanted = got["evaluations"][-1], want["evaluations"][-1]
    assert last["held_out_loss"] == pytest.approx(wanted["held_out_loss"], rel=1e-5)
    assert last["expert_load"] == wanted["expert_load"]
    state, wanted_state = saved(folder), saved(other)
    assert state.keys() == wanted_state.keys()
    assert max(relative_error(state[name], wanted_state[name]) for name in state) < 1e-3


@pytest.fixture
def one_process(tmp_path):
    train(tmp_path / "one", "--device", "cpu", model=MODEL, train=SETTINGS)
    return tmp_path / "one"


@pytest.mark.slow
def test_torchrun_trains_as_one_process_does(tmp_path, one_process):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "moe_gg"]
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [*torchrun, *command(tmp_path, 2)], cwd=root, env=os.environ | LOOPBACK
    ) as launcher:
        try:
            assert launcher.wait(LIMIT_SECONDS) == 0
        finally:
            launcher.terminate()  # Unlike a kill, this lets it stop its ranks.
    assert len(list(tmp_path.glob("step-6/*.distcp"))) == 2
    assert_same_run(tmp_path, one_process)


@pytest.mark.slow
def test_a_run_killed_while_saving_on_two_ranks_resumes_on_one_two_or_four(tmp_path, one_process):
    killed = tmp_path / "killed"
    with pytest.raises((mp.ProcessExitedException, mp.ProcessRaisedException)):
        on_ranks(2, run_until_killed, command(killed, 2))
    assert [path.name for path in killed.glob("step-*")] == ["step-2"]
    assert next(killed.glob("partial-checkpoint/__1_*")).stat().st_size == 1000
    for size, degree in [(1, 1), (2, 1), (4, 2), (4, 4)]:
        folder = shutil.copytree(killed, tmp_path / f"{size}-{degree}")
        if size == 1:
            run(command(folder, degree))
        else:
            on_ranks(size, run, command(folder, degree))
        assert (
            results(folder)["evaluations"][0]
            == json.loads((killed / "step-2/run.json").read_text())["evaluations"][0]
        )
        assert_same_run(folder, one_process)


@pytest.mark.slow
def test_shards_and_held_out_batches_that_do_not_divide(tmp_path):
    """Two replicas share each three experts, and the 14th held-out window leaves three ranks with none."""
    changes = {
        "model": MODEL | {"num_experts": 6},
        "train": {"batch_size": 13, "sequence_length": 149, "steps": 2},
    }
    train(tmp_path / "one", "--device", "cpu", **changes)
    changes["train"]["expert_parallel"] = 2
    on_ranks(4, run, ["train", *arguments(tmp_path, **changes), "--out", str(tmp_path), "--device", "cpu"])
    assert_same_run(tmp_path, tmp_path / "one")


def refused(argv, words):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert main(argv) == 2
    (line,) = said.getvalue().splitlines()
    assert words in line, line


def test_what_one_rank_finds_stops_them_all(one_process):
    """The first rank alone meets the lock, and one rank alone reads the damaged tensor."""
    argv = [*command(one_process, 1), "--steps", "7"]
    with locked(one_process):
        on_ranks(2, refused, argv, "another run is using")
    with (one_process / "step-6/__0_0.distcp").open("r+b") as file:
        file.seek(4096)
        file.write(bytes(8))
    on_ranks(2, refused, argv, "is not intact")
