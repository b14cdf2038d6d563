"""Every kernel compiles for the GPUs that it serves, under the installed Triton and under later ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OFFLINE = Path(__file__).parent
CASES = sorted(path.stem.removeprefix("cases_") for path in OFFLINE.glob("cases_*.py"))
PORTABLE = [name for name in CASES if name != "sm90"]
# A process for each row, since starting one takes as long as several kernels. All on all would take too long.
ROWS = [
    (90, ["sm90"]),
    (90, ["operators"]),
    (90, [name for name in PORTABLE if name != "operators"]),
    (80, PORTABLE),
    (100, PORTABLE),
    (120, ["layer", "lora", "scaled"]),
    (89, ["lora", "scaled"]),
    (86, ["lora"]),  # it has sm_80's instructions, in the 99 KiB of sm_89 and sm_120
]
LATER_ROWS = [("3.7", ["sm90"]), ("3.8", ["sm90"]), ("3.9", [name for name in CASES if name != "lora"])]


def name_of(value):
    return "+".join(value) if isinstance(value, list) else None


def compile_cases(cases, capability, **environment):
    modules = [f"cases_{name}" for name in cases]
    command = [sys.executable, OFFLINE / "compile_kernels.py", *modules, str(capability)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow_except("90-operators")
@pytest.mark.parametrize(("capability", "cases"), ROWS, ids=name_of)
def test_installed_triton(cases, capability):
    compile_cases(cases, capability)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "cases"), LATER_ROWS, ids=name_of)
def test_other_tritons(release, cases):
    if "MOE_GG_TRITONS" not in os.environ:
        pytest.skip("set MOE_GG_TRITONS to a folder of Triton releases, as .ci/run does")
    folder = Path(os.environ["MOE_GG_TRITONS"], release)
    assert f"Triton {release}." in compile_cases(cases, 90, PYTHONPATH=str(folder))
