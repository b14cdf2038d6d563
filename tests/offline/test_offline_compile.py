"""Every kernel compiles for the GPUs that it serves, under the installed Triton and under later ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OFFLINE = Path(__file__).parent
CASES = sorted(path.stem for path in OFFLINE.glob("cases_*.py"))
# All on all would take too long. sm_86 has sm_80's instructions, in the 99 KiB of sm_89 and sm_120.
GPUS = dict.fromkeys(CASES, (80, 90, 100)) | {
    "cases_layer": (80, 90, 100, 120),
    "cases_lora": (80, 86, 89, 90, 100, 120),
    "cases_scaled": (80, 89, 90, 100, 120),
    "cases_sm90": (90,),
}


def compile_cases(cases, capability, **environment):
    command = [sys.executable, OFFLINE / "compile_kernels.py", cases, str(capability)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow_except("cases_operators-90")
@pytest.mark.parametrize(("cases", "capability"), [(cases, sm) for cases in CASES for sm in GPUS[cases]])
def test_installed_triton(cases, capability):
    compile_cases(cases, capability)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "cases"),
    [
        ("3.7", "cases_sm90"),
        ("3.8", "cases_sm90"),
        *(("3.9", cases) for cases in CASES if cases != "cases_lora"),
    ],
)
def test_other_tritons(release, cases):
    if "MOE_GG_TRITONS" not in os.environ:
        pytest.skip("set MOE_GG_TRITONS to a folder of Triton releases, as .ci/run does")
    folder = Path(os.environ["MOE_GG_TRITONS"], release)
    assert f"Triton {release}." in compile_cases(cases, 90, PYTHONPATH=str(folder))
