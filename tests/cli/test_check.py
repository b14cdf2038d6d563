"""`moe-gg check` passes right results, and fails small faults that a norm of the whole would hide."""

import pytest
import torch

from moe_gg.cli import main
from moe_gg.cli.check import cases
from moe_gg.recipe import PRESETS


def check(capsys, *arguments):
    return main(["check", *arguments]), capsys.readouterr().out


def test_it_prints_the_versions_and_the_kernels(capsys):
    status, printed = check(capsys, "--only", "layer", "--only", "FP8")
    assert status == 0 and "2 of 2 within bounds" in printed
    assert f"torch {torch.__version__}" in printed and "recipe fp8, backend" in printed


@pytest.mark.slow
def test_every_case_passes_in_two_processes(capsys):
    status, printed = check(capsys, "--jobs", "2")
    assert status == 0 and printed.count(" ok ") == len(cases.CASES), printed


def test_no_jobs_is_bad_input(capsys):
    assert main(["check", "--jobs", "0"]) == 2 and "--jobs must be at least 1" in capsys.readouterr().err


@pytest.mark.slow_except("mxfp4-0.5", "nvfp4-0.5")
@pytest.mark.parametrize("factor", [0, -1, 0.5])
@pytest.mark.parametrize("recipe", PRESETS)
def test_a_scaled_gradient_of_one_expert_is_a_miss(recipe, factor, capsys, monkeypatch):
    def scaled(w_up, right=cases.moe_experts, **given):
        w_up.register_hook(lambda gradient: torch.cat([factor * gradient[:1], gradient[1:]]))
        return right(w_up=w_up, **given)

    monkeypatch.setattr(cases, "moe_experts", scaled)
    status, printed = check(capsys, "--only", recipe, "--jobs", "1")
    assert status == 1 and "in the gradient of w_up" in printed, printed


def one_token_is_a_tenth_off(out, w_up):
    return torch.cat([out[:-1], 1.1 * out[-1:]])


def one_value_is_nan(out, w_up):
    return out.flatten().index_fill(0, torch.tensor(7, device=out.device), torch.nan).view_as(out)


def an_idle_expert_gets_a_gradient(out, w_up):
    w_up.register_hook(lambda gradient: gradient + 1e-6)
    return out


def a_kernel_does_not_compile(out, w_up):
    raise RuntimeError("PTXAS error\nno such instruction")


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (one_token_is_a_tenth_off, "MISS  0.10"),
        (one_value_is_nan, "MISS  nan"),
        (an_idle_expert_gets_a_gradient, "in the gradient of w_up"),
        (a_kernel_does_not_compile, "MISS  RuntimeError: no such instruction"),
    ],
)
def test_a_fault_is_a_miss_and_later_cases_still_run(capsys, monkeypatch, fault, report):
    right = cases.moe_experts
    monkeypatch.setattr(cases, "moe_experts", lambda **given: fault(right(**given), given["w_up"]))
    status, printed = check(capsys, "--only", "bf16", "layer", "--jobs", "1")
    assert status == 1 and report in printed
    assert "1 of 2 within bounds" in printed and printed.endswith("FAILED: bf16\n")
