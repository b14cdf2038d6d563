"""Tiny checkpoints in the published layouts, written without moe_gg.

Codes and scales are drawn, not rounded from floats, so every code occurs and the values are known exactly.
"""

import json
import re
from functools import partial

import tiny_models
import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def four_bits(shape):
    """Bytes, and the two codes in each, the low one first."""
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2))
    return data.to(torch.uint8), torch.stack([data % 16, data // 16], -1).view(shape)


def scales(shape, span):
    return 2 ** (2 * torch.rand(*shape[:-1], -(-shape[-1] // span)) - 1)


def spread(scale, shape, span):
    return scale.double()[..., torch.arange(shape[-1]) // span]


def mxfp4(shape, size):
    data, codes = four_bits(shape)
    exponents = (scales(shape, 32) * size / 3).log2().round()
    stored = {"_blocks": data.view(*shape[:-1], -1, 16), "_scales": (127 + exponents).to(torch.uint8)}
    return stored, E2M1[codes] * spread(2**exponents, shape, 32)


def fp8(shape, size):
    codes = (torch.randn(shape) * 80).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = scales((-(-shape[0] // 128), shape[1]), 128) * size / 80
    values = codes.double() * spread(scale, shape, 128)[torch.arange(shape[0]) // 128]
    return {"": codes, "_scale_inv": scale}, values


def renamed(draw, suffixes, shape, size):
    """Another layout's values under other keys, and in other dtypes of the same bits."""
    stored, values = draw(shape, size)
    pairs = zip(stored.values(), suffixes.items(), strict=True)
    return {suffix: t.flatten(1).view(dtype) for t, (suffix, dtype) in pairs}, values


def fp8_by(rows, span, dtype, suffix, shape, size):
    """Scales are powers of two, which each dtype holds. Without `rows` a matrix has one."""
    codes = (torch.randn(shape) * 80).clamp(-448, 448).to(torch.float8_e4m3fn)
    every, span = rows or shape[0], span or shape[1]
    scale = 2 ** (scales((-(-shape[0] // every), shape[1]), span) * size / 80).log2().round()
    values = codes.double() * spread(scale, shape, span)[torch.arange(shape[0]) // every]
    stored = scale.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else scale.to(dtype)
    return {"": codes, suffix: stored if rows else stored[0, 0]}, values


def modelopt(shape, size):
    data, codes = four_bits(shape)
    scale, factor = (scales(shape, 16) * 100).to(torch.float8_e4m3fn), torch.tensor(size / 300)
    values = E2M1[codes] * spread(scale, shape, 16) * factor.double()
    return {"": data, "_scale": scale, "_scale_2": factor, ".input_scale": torch.rand(())}, values


def stacks(draw, shape, size):
    """modelopt's form of GPT-OSS: the parts of one matrix, cut into experts and turned to [E, in, out]."""
    stored, values = draw((shape[0] * shape[1], shape[2]), size)
    names = {key: f"_weight{key}".replace("weight.", "") if key else "" for key in stored}
    turned = {key: t.unflatten(0, shape[:2]).mT.contiguous() for key, t in stored.items() if t.ndim}
    if "_scale_2" in stored:  # a global scale for each expert
        turned["_scale_2"] = stored["_scale_2"] * (factors := 2.0 ** -(torch.arange(shape[0]) % 2))
        values = values.view(shape) * factors[:, None, None]
    return {names[key]: turned.get(key, t) for key, t in stored.items()}, values.view(shape)


def compressed_nvfp4(shape, size):
    data, codes = four_bits(shape)
    scale, divisor = (scales(shape, 16) * 100).to(torch.float8_e4m3fn), torch.tensor([300 / size])
    values = E2M1[codes] * spread(scale, shape, 16) / divisor.double()
    return {"_packed": data, "_scale": scale, "_global_scale": divisor}, values


def int4(span, dtype, shape, size):
    codes = torch.randint(16, shape)
    words = (codes.view(shape[0], -1, 8) << 4 * torch.arange(8)).sum(-1).to(torch.int32)
    scale = (scales(shape, span) * size / 5).to(dtype)
    stored = {"_packed": words, "_scale": scale, "_shape": torch.tensor(shape)}
    return stored, (codes - 8) * spread(scale, shape, span)


def groups(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}}}


def compressed(format, **weights):
    return {"quant_method": "compressed-tensors", "format": format, **groups(symmetric=True, **weights)}


def int4_config(span):
    return compressed("pack-quantized", type="int", strategy="group", group_size=span)


def compressed_fp8(strategy, **weights):
    return compressed("float-quantized", num_bits=8, type="float", strategy=strategy, **weights)


U8, E8M0 = torch.uint8, torch.float8_e8m0fnu
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WIDE = {"hidden_size": 256, "moe_intermediate_size": 128}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MIXED["quantized_layers"] = {name: {"quant_algo": name} for name in ("W4A16_NVFP4", "FP8")}
# The family, its sizes, what draws a weight, and the `quantization_config`.
LAYOUTS = {
    "mxfp4": ("gpt_oss", {}, mxfp4, {"quant_method": "mxfp4"}),
    "fp8": (
        "qwen3_moe",
        {"hidden_size": 160, "moe_intermediate_size": 128},  # 160 ends in a partial block
        fp8,
        FP8,
    ),
    "modelopt": (
        "qwen3_moe",
        {},
        modelopt,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", **groups(type="float", group_size=16)},
    ),
    "compressed_nvfp4": (
        "mixtral",  # whose keys transformers renames
        {},
        compressed_nvfp4,
        compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
    ),
    "int4_32": ("deepseek_v3", {}, partial(int4, 32, torch.bfloat16), int4_config(32)),
    "int4_128": (
        "qwen3_moe",
        {"hidden_size": 256, "moe_intermediate_size": 128},
        partial(int4, 128, torch.float16),
        int4_config(128),
    ),
}
# These hold formats that the layouts above also have, or fp8 with other scales.
FURTHER = {
    "compressed_mxfp4": (
        "qwen3_moe",
        {},
        partial(renamed, mxfp4, {"_packed": U8, "_scale": U8}),
        compressed("mxfp4-pack-quantized", type="float", strategy="group", group_size=32),
    ),
    "compressed_blocks": (
        "qwen3_moe",
        WIDE,
        partial(fp8_by, 128, 128, torch.bfloat16, "_scale"),
        compressed_fp8("block", block_structure=[128, 128]),
    ),
    "channels": (
        "glm4_moe",
        {},
        partial(fp8_by, 1, None, torch.bfloat16, "_scale"),
        compressed_fp8("channel"),
    ),
    "tensors": (
        "nemotron_h",
        {},
        partial(fp8_by, None, None, torch.float32, "_scale"),
        {"quant_algo": "FP8"},
    ),
    "tensors_inv": (
        "mixtral",
        {},
        partial(fp8_by, None, None, torch.bfloat16, "_scale_inv"),
        FP8 | {"weight_block_size": None},
    ),
    "mxfp8": ("qwen3_moe", {}, partial(fp8_by, 1, 32, U8, "_scale"), {"quant_algo": "MXFP8"}),
    "mixed": ("granitemoe", {}, modelopt, MIXED),
    "apart": ("gemma4_text", {}, modelopt, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}),
    "byte_scales": ("qwen3_moe", WIDE, partial(fp8_by, 128, 128, U8, "_scale_inv"), FP8),
    "v4_fp8": (
        "deepseek_v4",
        WIDE | {"intermediate_size": 128},
        partial(fp8_by, 128, 128, torch.float32, ".scale"),
        FP8,
    ),
    "short_blocks": ("qwen3_moe", {"moe_intermediate_size": 160, "hidden_size": 160}, fp8, FP8),
    "compressed_tensors": (
        "qwen3_moe",
        {},
        partial(fp8_by, None, None, torch.bfloat16, "_scale"),
        compressed_fp8("tensor"),
    ),
    "nvfp4_stacks": ("gpt_oss", {}, partial(stacks, modelopt), {"quant_algo": "NVFP4"}),
    "fp8_stacks": (
        "gpt_oss",
        {},
        partial(stacks, partial(fp8_by, None, None, torch.float32, "_scale")),
        {"quant_algo": "FP8"},
    ),
    "v4_fp4": ("deepseek_v4", {}, partial(renamed, mxfp4, {"": torch.int8, ".scale": E8M0}), FP8),
}
# What draws the weights outside the experts, where that differs.
DENSE = {"mixed": FURTHER["tensors"][2], "v4_fp4": partial(fp8_by, 128, 128, E8M0, ".scale")}
QUANTISED = re.compile(
    r"experts\.(\d+\.\w+\.weight|(gate_up|down)_proj)$|(self_attn\.(q|o)_proj|put_linear|wq_a)\.weight$"
)


def matrices(key, weight):
    """Views of a weight as quantisers store it. They take all stacks apart but GPT-OSS's."""
    if weight.ndim == 2:
        return {key: weight}
    module = re.sub(r"\.(experts\.\w+|\w+_linear\.weight)$", ".experts", key)
    names = ("gate", "up") if re.search("gate_up|input", key) else ("down",)
    pairs = [
        (e, *pair) for e, w in enumerate(weight) for pair in zip(names, w.chunk(len(names)), strict=True)
    ]
    return {f"{module}.{e}.{name}_proj.weight": w for e, name, w in pairs}


def write(folder, layout, family=None, **sizes):
    """Write `folder / "packed"`, and `folder / "decoded"` with the same values in fp32, in plain keys."""
    usual, usual_sizes, draw, quantization_config = (LAYOUTS | FURTHER)[layout]
    model = tiny_models.build(family or usual, **usual_sizes | sizes)
    decoded, packed = folder / "decoded", folder / "packed"
    for each in decoded, packed:
        model.save_pretrained(each)
    floats, tensors = load_file(decoded / "model.safetensors"), {}
    torch.manual_seed(0)
    for key, weight in floats.items():
        if not QUANTISED.search(key) or (usual == "gpt_oss" and weight.ndim == 2):
            tensors[key] = weight
            continue
        for name, rows in ({key: weight.mT} if usual == "gpt_oss" else matrices(key, weight)).items():
            drawn = draw if ".experts." in name else DENSE.get(layout, draw)
            stored, values = drawn(rows.shape, 0.03 + 0.1 * torch.rand(()).item())
            tensors |= {(name + suffix).replace("weight.", ""): t.clone() for suffix, t in stored.items()}
            rows.copy_(values)
    save_file(floats, decoded / "model.safetensors")
    save_file(tensors, packed / "model.safetensors")
    edit_config(packed, lambda config: config.update(quantization_config=quantization_config))
    return folder


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def shard(folder):
    """Deal the keys into two files, which parts weights from their scales."""
    tensors = load_file(folder / "model.safetensors")
    files = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(sorted(tensors))}
    for file in {*files.values()}:
        save_file({key: t for key, t in tensors.items() if files[key] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
