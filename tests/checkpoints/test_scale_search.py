"""The four-bit casts that search for each block's scale."""

import pytest
import torch
from support import sqnr

from moe_gg import Format, quantize
from moe_gg.kernels.cast.search import cast_searched
from moe_gg.layers.checks import check_storage

NVFP4, MXFP4 = Format.load("nvfp4"), Format.load("mxfp4")
both = pytest.mark.parametrize("format", [NVFP4, MXFP4], ids=["nvfp4", "mxfp4"])


@pytest.mark.parametrize(("format", "floor", "gain"), [(NVFP4, 21.6, 1.1), (MXFP4, 18.9, 0.2)])
def test_gaussian_weights(format, floor, gain, device):
    w = (0.02 * torch.randn(2, 128, 512, device=device)).bfloat16()
    searched = sqnr(cast_searched(w, format).dequantize(), w)
    assert searched > max(floor, sqnr(quantize(w, format, backend="torch").dequantize(), w) + gain)


@pytest.mark.parametrize("rule", ["floor", "rceil"])
def test_no_mxfp4_block_is_worse_than_under_either_rule(rule, device):
    w = torch.randn(2, 32, 256, device=device) ** 3
    plain = quantize(w, Format("e2m1", 32, rule), backend="torch")
    ours, theirs = ((q.dequantize() - w).view(-1, 32).norm(dim=1) for q in (cast_searched(w, MXFP4), plain))
    assert (ours <= theirs * (1 + 1e-6)).all() and (ours < theirs).any()


@both
def test_matrices_of_any_size_are_equally_accurate(format, device):
    w = torch.randn(5, 2, 1024, device=device) * torch.logspace(-30, 30, 5, device=device)[:, None, None]
    for got, want in zip(cast_searched(w, format).dequantize(), w, strict=True):
        assert sqnr(got, want) > (21 if format == NVFP4 else 18)


def test_nvfp4_has_one_global_scale_a_matrix_and_keeps_rows_a_thousandth_as_large(device):
    w = torch.randn(2, 4, 2048, device=device) * torch.logspace(-3, 0, 4, device=device)[:, None]
    q = cast_searched(w, NVFP4)
    assert (q.global_scale == q.global_scale[:, :1]).all()
    assert torch.equal(q.dequantize(torch.bfloat16).float(), q.dequantize())
    assert all(sqnr(got, want) > 21 for got, want in zip(q.dequantize()[0], w[0], strict=True))


@both
def test_zeros_stay_zeros_in_a_strided_weight_with_a_partial_block(format, device):
    w = torch.randn(3, 70, 9, device=device).mT
    w[0], w[1, 2], w[2, :, :32] = 0, 0, 0
    check_storage("w", q := cast_searched(w, format))
    assert not q.dequantize()[w == 0].any() and sqnr(q.dequantize(), w) > 18


@both
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_shows_and_spoils_only_its_line(format, bad, device):
    w = torch.randn(1, 3, 64, device=device)
    w[0, 1, 40] = bad
    got = cast_searched(w, format).dequantize()
    assert not got[0, 1, 40].isfinite() and sqnr(got[0, ::2], w[0, ::2]) > 16
