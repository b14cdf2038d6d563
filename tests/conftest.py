"""The same tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses
import importlib.util
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure():
    """Spare the interpreter two kinds of work that change no result, and took over a third of its time."""
    if HAS_GPU or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    builder, patched = interpreter.interpreter_builder, set()
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        """Triton patches its language anew for every function that a kernel calls."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    # It repeats each integer operation in 64 bits, for an assertion that it then leaves out.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """`slow_except("torch", "triton-fp8")` spares the cases whose id has torch, or both triton and fp8."""
    cases = yield
    for marker in "slow", "gpu":
        if isinstance(cases, list) and (mark := cases[0].get_closest_marker(f"{marker}_except")):
            marked = set(cases)
            for pattern in mark.args:
                spared = {case for case in cases if {*pattern.split("-")} <= {*case.callspec.id.split("-")}}
                assert spared, f"{cases[0].originalname} has no case {pattern}"
                marked -= spared
            for case in marked:
                case.add_marker(marker)
    return cases


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(scope="session", params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    from moe_gg.runtime import launch_cache

    launch_cache.entries.clear()  # a recorded pass would not see a test's own choice of tiles
    torch.manual_seed(0)


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fresh buffers hold NaN, or the largest integer, so that reading what was never written shows."""

    def dirty(allocate):
        def allocate_dirty(*args, **kwargs):
            fresh = allocate(*args, **kwargs)
            if fresh.dtype in (torch.int32, torch.int64):
                return fresh.fill_(torch.iinfo(fresh.dtype).max)
            fresh.untyped_storage().fill_(0xFF)
            return fresh

        return allocate_dirty

    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        monkeypatch.setattr(owner, name, dirty(getattr(owner, name)))
