"""Installed outside the checkout, from a wheel or from a git URL, `moe-gg train` and `moe-gg check` run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_run import arguments, results

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def wheel(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source], check=True)
    (built,) = source.parent.glob("moe_gg-*-py3-none-any.whl")
    return built


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Copy the package"]):
        subprocess.run([*git, *command], cwd=source, check=True)
    return f"git+{source.as_uri()}"


def modules(folder):
    return {path.relative_to(folder) for path in (folder / "moe_gg").rglob("*.py")}


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("package", [wheel, git_url])
def test_train_and_check_run_once_installed(tmp_path, package):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "moe_gg", source / "moe_gg")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, package(source)], check=True)
    assert modules(site) == modules(ROOT)

    command = [site / "bin/moe-gg", "train", *arguments(tmp_path), "--recipe", "fp8", "--steps", "2"]
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    subprocess.run(command, check=True, **outside)
    (folder,) = tmp_path.glob("runs/fp8-*")
    assert len(results(folder)["losses"]) == 2

    command = [site / "bin/moe-gg", "check", "--only", "fp8", "lora-on-nvfp4"]
    assert "2 of 2 within bounds" in subprocess.check_output(command, text=True, **outside)
