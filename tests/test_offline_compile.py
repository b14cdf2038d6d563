"""Every kernel compiles for the GPUs that it serves, under the installed Triton and under the newest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OFFLINE = Path(__file__).parent / "offline"
CASES = sorted(path.stem for path in OFFLINE.glob("cases_*.py"))


def compile_cases(cases, capability, **environment):
    command = [sys.executable, OFFLINE / "compile_kernels.py", cases, str(capability)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("cases", CASES)
def test_installed_triton(cases, capability):
    compile_cases(cases, capability)


@pytest.mark.parametrize("cases", CASES)
def test_newest_triton(cases):
    folder = os.environ.get("MOE_GG_NEWEST_TRITON")
    if not folder:
        pytest.skip("set MOE_GG_NEWEST_TRITON to a folder that holds the newest Triton, as .ci/run does")
    assert "registers" in compile_cases(cases, 90, PYTHONPATH=folder)
