"""The casts equal torchao's bit for bit, and its tensors convert both ways."""

import pytest
import torch

from moe_gg import Format, quantize

pytest.importorskip("torchao")

from torchao.float8 import ScalingGranularity
from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated
from torchao.prototype.blockwise_fp8_training import kernels as blockwise
from torchao.prototype.moe_training.utils import torch_to_float8_per_group_colwise
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize, per_tensor_amax_to_scale

from moe_gg.integrations.torchao_tensors import from_torchao, to_torchao

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e2m1": torch.float4_e2m1fn_x2}


@pytest.fixture
def x(device):
    return (torch.randn(256, 256) * 2 ** torch.randn(256, 1) * 2 ** torch.randn(256)).to(
        device, torch.bfloat16
    )


def assert_bits(q, data, scale):
    assert torch.equal(q.data.view(torch.uint8), data.view(torch.uint8))
    assert q.scale.dtype == scale.dtype and torch.equal(q.scale.float(), scale.float().expand(q.scale.shape))


@pytest.mark.slow_except("torch", "row-e4m3")
@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize("block", ["tensor", "row"])
def test_fp8_tensorwise_and_rowwise(x, element, block, backend):
    rowwise = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    options = rowwise | {"round_scales_to_power_of_2": True} if block == "row" else {}
    scale = tensor_to_scale(x, DTYPES[element], **options)
    data = to_fp8_saturated(x.float() * scale, DTYPES[element])
    assert_bits(quantize(x, Format(element, block), backend=backend), data, 1 / scale)


def test_fp8_rowwise_columns_of_groups(x, backend):
    ends = torch.tensor([128, 256], device=x.device)
    data, scale = torch_to_float8_per_group_colwise(x, ends, torch.float8_e4m3fn, True)
    q = quantize(x, "fp8_rowwise", axis=0, ends=ends, backend=backend)
    assert torch.equal(q.data[:256].float(), data.float()) and torch.equal(q.scale, 1 / scale.view(2, 256))


@pytest.mark.parametrize(
    ("name", "axis", "oracle"),
    [("fp8", -1, "act_quant_lhs"), ("fp8", 0, "act_quant_rhs"), ("fp8_128x128", -1, "weight_quant")],
)
def test_fp8_blockwise(x, name, axis, oracle, backend):
    data, scale = getattr(blockwise, f"torch_blockwise_scale_{oracle}")(x)
    assert_bits(quantize(x, name, axis=axis, backend=backend), data, scale)


@pytest.mark.slow_except("torch", "e4m3-rceil")
@pytest.mark.parametrize("rule", ["rceil", "floor"])
@pytest.mark.parametrize("element", DTYPES)
def test_mx(x, element, rule, backend):
    scale, data = to_mx(x, DTYPES[element], 32, ScaleCalculationMode(rule))
    format = Format(element, 32, rule)
    assert_bits(quantize(x, format, backend=backend), data, scale)
    assert_bits(quantize(x.T.contiguous(), format, axis=0, backend=backend).mT, data, scale)


def test_nvfp4_with_a_global_scale_per_expert(x, backend):
    w = x.view(4, 64, 256)
    outer = per_tensor_amax_to_scale(w.abs().amax((1, 2), keepdim=True))
    scale, data = nvfp4_quantize(w, 16, outer)
    q = quantize(w, "nvfp4", backend=backend)
    assert_bits(q, data, scale.view(4, 64, 16))
    assert torch.equal(q.global_scale, outer.flatten())


def test_nvfp4_differs_only_in_blocks_whose_scale_is_subnormal(x, backend):
    x = x * 2.0 ** -torch.linspace(0, 20, 256, device=x.device).round()[:, None].bfloat16()
    scale, data = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))
    q = quantize(x, "nvfp4", backend=backend)
    normal = q.scale.float() >= 2.0**-6
    assert 0.2 < normal.float().mean() < 0.8
    assert torch.equal(q.scale.float().clamp(min=2.0**-6), scale.view(256, 16).float())
    assert torch.equal(q.data.unflatten(1, (16, 8))[normal], data.view(torch.uint8).view(256, 16, 8)[normal])


@pytest.mark.parametrize(("shape", "axis"), [((40, 96), -1), ((40, 96), 0), ((2, 40, 96), -1)])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "nvfp4_16x16"])
def test_to_torchao_and_back(name, shape, axis, device):
    x = torch.randn(shape, device=device)
    q = quantize(x if axis == -1 else x.mT, name, axis=axis, backend="torch")
    theirs = to_torchao(q)
    # torchao multiplies NVFP4's two scales first, which can change a last bit.
    torch.testing.assert_close(theirs.dequantize(torch.float32), q.dequantize(), rtol=3e-7, atol=0)
    assert torch.equal(from_torchao(theirs).dequantize(), q.dequantize())


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(40, 96), (2, 128, 96)])
def test_from_torchao(shape, swizzled, device):
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    outer = per_tensor_amax_to_scale(x.abs().max())
    for theirs in [
        *(MXTensor.to_mx(x, dtype, is_swizzled_scales=swizzled) for dtype in DTYPES.values()),
        *(NVFP4Tensor.to_nvfp4(x, per_tensor_scale=s, is_swizzled_scales=swizzled) for s in (None, outer)),
    ]:
        torch.testing.assert_close(
            from_torchao(theirs).dequantize(), theirs.dequantize(torch.float32), rtol=3e-7, atol=0
        )


@pytest.mark.parametrize(
    ("format", "width", "options", "message"),
    [
        ("fp8", 128, {}, "only MX and NVFP4"),
        ("mxfp8", 40, {}, "whole blocks of 32"),
        ("mxfp8", 32, {"hadamard": 16}, "Hadamard"),
        ("nvfp4", 32, {"sizes": torch.tensor([1, 3])}, "each group"),
        (Format("e2m1", 32, "floor"), 32, {"rounding": "stochastic"}, "no global scale"),
    ],
)
def test_what_torchao_cannot_hold_is_refused(format, width, options, message):
    with pytest.raises(ValueError, match=message):
        to_torchao(quantize(torch.ones(4, width), format, **options))
