"""A frozen weight is never whole in fp32, and grouped casts take memory in proportion to their groups."""

import pytest
import torch
from cases import run, uneven
from support import relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_gg import grouped_gemm, quantize, reference, scaled_grouped_wgrad
from moe_gg.formats import FORMATS

BF16 = torch.bfloat16


class Largest(TorchDispatchMode):
    """The most bytes in any tensor that an op gives."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [t.untyped_storage().nbytes() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.bytes = max([self.bytes, *sizes])
        return result


@pytest.mark.slow_except("torch", "fp8_128x128-bf16")
@pytest.mark.parametrize(
    ("format", "recipe", "stack", "dtype"),
    [
        ("fp8_128x128", "fp8", (2,), BF16),
        ("fp8_128x128", "bf16", (), BF16),
        ("fp8_rowwise", "fp8_rowwise", (), BF16),
        ("mxfp4", "bf16", (), torch.float32),
        ("mxfp4", "mxfp4", (2,), BF16),
        ("nvfp4", "nvfp4", (), torch.float32),
        (None, "fp8", (), BF16),
        (None, "bf16", (2,), BF16),
    ],
)
def test_no_step_makes_an_fp32_copy(format, recipe, stack, dtype, backend, device, monkeypatch):
    monkeypatch.setattr("moe_gg.runtime.op.is_tracing", lambda: False)  # so as to see into the passes
    values = uneven(*stack, 256, 256, device=device, dtype=BF16, std=1 / 16)
    w = values if format is None else quantize(values, format, backend="torch")
    values = values if format is None else w.dequantize()
    inputs = {name: uneven(n, 256, device=device, dtype=dtype) for name, n in (("x", 8), ("bias", 2))}
    inputs["sizes"] = torch.tensor([3, 4], device=device)
    with Largest() as largest:
        got = run(grouped_gemm, inputs, w=w, recipe=recipe, out_dtype=torch.float32, backend=backend)
    assert values.numel() / 8 < largest.bytes < 4 * values.numel()
    for name, want in run(reference.grouped_gemm, inputs, dtype=torch.float64, w=values.double()).items():
        bound = 5e-3 if recipe == "bf16" or name == "bias" else 0.3 if "fp4" in recipe else 0.05
        assert relative_error(got[name], want) < bound, name


def test_dgrad_multiplies_by_the_very_values_of_square_fp8_blocks(backend, device):
    w = quantize(uneven(2, 130, 140, device=device, dtype=BF16), "fp8_128x128", backend="torch")
    inputs = {"x": torch.ones(130, 140, device=device), "sizes": torch.tensor([0, 130], device=device)}
    got = run(grouped_gemm, inputs, torch.eye(130), w=w, recipe="fp8", backend=backend)
    assert relative_error(got["x"], w.dequantize()[1]) < 2e-4


@pytest.mark.parametrize("name", FORMATS)
def test_decoding_in_pieces_equals_decoding_whole(name, device, monkeypatch):
    q = quantize(uneven(2, 135, 141, device=device, dtype=BF16), name, backend="torch")
    with Largest() as largest:
        pieces = q.dequantize(BF16), q.mT.dequantize(BF16).mT
    monkeypatch.setattr("moe_gg.formats._MOST_PIECES", 1)
    assert all(torch.equal(each, q.dequantize(BF16)) for each in pieces) and largest.bytes < 4 * 2 * 135 * 141


@pytest.mark.parametrize("name", ["fp8_rowwise", "fp8_tensorwise", "nvfp4"])
def test_nothing_grows_with_the_square_of_the_groups(name):
    x, sizes = torch.randn(256, 8), torch.tensor([2, 0] * 128)
    with Largest() as largest:
        q = quantize(x, name, axis=0, sizes=sizes)
        values, dw = q.dequantize(), scaled_grouped_wgrad(q, q, out_dtype=torch.float32)
    assert largest.bytes < 4 * 4 * q.length * 8 and relative_error(values, x) < 0.12
    assert relative_error(dw[::2], values.view(128, 2, 8).mT @ values.view(128, 2, 8)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "format, recipe", [("nvfp4", "bf16"), ("fp8_128x128", "bf16"), ("fp8_128x128", "fp8")]
)
def test_the_fallbacks_trace_with_weights_of_symbolic_size(format, recipe, device):
    torch.compiler.reset()
    compiled = torch.compile(grouped_gemm, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = {"x": uneven(9, 128, device=device, dtype=BF16), "sizes": torch.tensor([4, 5], device=device)}
    w = quantize(uneven(2, 160, 128, device=device, dtype=BF16), format, backend="torch")
    got, want = (run(each, inputs, w=w, recipe=recipe, backend="torch") for each in (compiled, grouped_gemm))
    assert all(want[name].any() and torch.equal(got[name], want[name]) for name in want)
