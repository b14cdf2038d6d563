"""What `auto`, `explain` and the trainer make of GPUs that are not there."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from moe_gg import explain
from moe_gg.cli.train.trainer import graph_obstacle
from moe_gg.kernels.gemm import fallback
from moe_gg.recipe import PRESETS
from moe_gg.runtime import target, triton_private

GPU = torch.device("cuda", 0)
FP8 = ["fp8", "fp8_rowwise", "fp8_tensorwise"]


@pytest.fixture
def pretend(monkeypatch):
    def pretend(capability, hip=None):
        major, minor = divmod(capability, 10)
        gpu = SimpleNamespace(
            major=major, minor=minor, multi_processor_count=80, shared_memory_per_block_optin=99 * 1024
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a pretended GPU")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.version, "hip", hip)

    monkeypatch.setattr(target, "INTERPRETING", False)
    monkeypatch.setattr(target, "_kernels_on", target._kernels_on.__wrapped__)
    monkeypatch.setenv("MOE_GG_GLUON", "0")
    with FakeTensorMode():
        yield pretend


@pytest.mark.parametrize(
    ("capability", "hip", "reason"),
    [
        (75, None, "Ampere GPU or a later one, and this is sm_75"),
        (94, "7.1", "built for ROCm"),
        (190, None, "cannot compile for sm_190"),
    ],
)
def test_a_gpu_without_kernels_gets_the_fallbacks_and_no_graph(pretend, capability, hip, reason):
    pretend(capability, hip)
    found = explain("fp8", device=GPU)
    assert (found.backend, found.emulated) == ("torch", True)
    assert reason in found.reason and f"no kernels: {found.reason}" in str(found)
    assert explain("fp8", "torch", GPU).reason is None
    with pytest.raises(RuntimeError, match=reason):
        explain("fp8", "triton", GPU)
    assert "on the torch backend" in graph_obstacle(GPU, "auto")


def test_an_unknown_triton_gets_nothing_private_and_one_warning(pretend, monkeypatch):
    pretend(90)
    monkeypatch.delenv("MOE_GG_GLUON")
    assert target.target_of(GPU).gluon
    monkeypatch.setattr(triton_private, "KNOWN_INTERNALS", False)
    triton_private.warn_of_unknown_release.cache_clear()
    with pytest.warns(UserWarning, match="slows small batches, and Hopper gets the portable") as warned:
        found = [str(explain(name, device=GPU)) for name in PRESETS]
        assert not target.target_of(GPU).gluon
    assert len(warned) == 1 and all("Triton kernels" in each and "Gluon" not in each for each in found)
    only_indexed = {(2, 1, 1): lambda *args, stream: (args, stream)}
    assert triton_private.binder.__wrapped__(only_indexed)((2,), 7, (1, 2))() == ((1, 2), 7)


def test_sm_110_needs_triton_3_7(pretend):
    pretend(110)
    assert explain(device=GPU).backend == ("torch" if triton_private.VERSION.startswith("3.6") else "triton")


@pytest.mark.parametrize(
    ("capability", "native"),
    [
        (80, []),
        (86, []),
        (87, []),
        (89, FP8),
        (90, FP8),
        (100, [*PRESETS][1:]),
        (103, [*PRESETS][1:]),
        (120, [*PRESETS][1:]),
    ],
)
def test_a_gpu_with_kernels_gets_them_and_a_graph(pretend, capability, native):
    pretend(capability)
    found = {name: explain(name, device=GPU) for name in PRESETS}
    assert {(each.backend, each.reason) for each in found.values()} == {("triton", None)}
    assert [name for name in PRESETS if not found[name].emulated] == ["bf16", *native]
    assert graph_obstacle(GPU, "auto") is None and graph_obstacle(GPU, "inductor")


@pytest.mark.parametrize(
    ("capability", "hip", "loops"),
    [(80, None, True), (90, None, False), (90, "7.1", True), (120, None, True)],
)
def test_the_fallbacks_read_the_host_only_in_an_op_that_graphs_leave_out(pretend, capability, hip, loops):
    pretend(capability, hip)
    a = torch.empty(16, 16, dtype=torch.bfloat16, device=GPU)
    assert fallback._is_native(a, a, torch.empty(2)) != loops
    for op in torch.ops.moe_gg.looped_mm, torch.ops.moe_gg.widening_mm:
        assert torch.Tag.cudagraph_unsafe in op.default.tags
