"""What `moe_gg` promises: its names, their signatures, and that docs/api.md states them as they are."""

import inspect
import operator
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import moe_gg

ROOT = Path(__file__).parents[2]
EXTRAS = "b_up=None, b_down=None, lora_up=None, lora_down=None, activation='swiglu'"
EXPERTS = f"{EXTRAS}, recipe='bf16', backend='auto', weight_casts=None"
CAST = "sizes=None, ends=None, rounding='nearest', hadamard=None, backend='auto'"
SIGNATURES = {
    "MoE": "dim, hidden_dim, num_experts, top_k, *, activation='swiglu', bias=False, shared_hidden_dim=0, "
    "routing=RoutingConfig(), recipe='bf16', backend='auto', device=None, dtype=None",
    "MoE.forward": "x, *, mask=None, expert_ids=None, position_ids=None",
    "RoutingConfig": "score='softmax', renormalize=True, scale=1.0, groups=1, top_groups=1, "
    "capacity_factor=None, balance_loss=0.0, sequence_loss=0.0, z_loss=0.0, bias_rate=0.0, group_top=2",
    "update_balance": "model, group=None, *, bias_rate=None",
    "set_aux_loss_scale": "model, scale",
    "routing_stats": "model, *, reset=False",
    "record_routing": "model",
    "replay_routing": "model, expert_ids",
    "Activation": "function='silu', gated=True, limit=None, alpha=1.0, offset=0.0, interleaved=False",
    "LoRA": "a, b, scale=1.0",
    "moe_experts": f"x, expert_ids, expert_weights, w_up, w_down, *, {EXPERTS}",
    "grouped_experts": f"x, w_up, w_down, *, sizes=None, ends=None, {EXPERTS}",
    "grouped_gemm": "x, w, *, sizes=None, ends=None, bias=None, lora=None, out_dtype=None, "
    "recipe='bf16', backend='auto'",
    "grouped_gemm_static": "xs, ws, *, backend='auto'",
    "grouped_gemm_dynamic": "x, w, valid_rows, *, backend='auto'",
    "batched_dense_vec_jagged_2d_mul": "v, a, offsets, *, backend='auto'",
    "Recipe.load": "recipe",
    "Format": "element, block, scale_rule=''",
    "Quantized": "data, scale, global_scale, format, shape, axis=-1, ends=None, hadamard=None, "
    "hadamard_seed=0",
    "Quantized.dequantize": "dtype=torch.float32",
    "Quantized.to": "device, *, non_blocking=False",
    "quantize": f"x, format, *, axis=-1, {CAST}",
    "quantize_both": f"x, format, *, {CAST}",
    "scaled_grouped_gemm": "x_q, w_q, *, sizes=None, ends=None, out_dtype=torch.bfloat16, backend='auto'",
    "scaled_grouped_wgrad": "dy_q, x_q, *, out_dtype=torch.bfloat16, backend='auto'",
    "reuse_weight_casts": "model, accumulate=False",
    "explain": "recipe='bf16', backend='auto', device=None",
    "from_pretrained": "path, *, experts=None, recipe='bf16', skip=(), backend='auto', auto_class=None, "
    "**kwargs",
    "compile": "model, *, checkpointing='auto', cuda_graphs='auto', **options",
    "export": "adapter, out, *, merge=False, experts=None",
    "swap": "model, recipe='bf16', *, experts=None, skip=(), backend='auto'",
    "parity": "model, loss_of, recipe=None",
    "unswap": "model",
    "expert_parallel": "model, mesh",
    "clip_grad_norm_": "parameters, max_norm",
    "reference.moe_experts": f"x, expert_ids, expert_weights, w_up, w_down, *, {EXTRAS}",
    "reference.moe": f"x, w_router, w_up, w_down, top_k, *, {EXTRAS}, expert_ids=None",
    "reference.grouped_gemm": "x, w, *, sizes=None, ends=None, bias=None, lora=None",
}


def arguments(name):
    """A signature without its annotations, `self` and private arguments."""
    parameters = inspect.signature(operator.attrgetter(name)(moe_gg)).parameters.values()
    public = [p.replace(annotation=p.empty) for p in parameters if p.name != "self" and p.name[0] != "_"]
    return str(inspect.Signature(public))[1:-1].replace(repr(moe_gg.RoutingConfig()), "RoutingConfig()")


def test_public_names():
    assert sorted(moe_gg.__all__) == sorted({name.partition(".")[0] for name in SIGNATURES})


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_is_as_promised_and_documented(name):
    assert arguments(name) == SIGNATURES[name]
    page = re.sub(r"\s+", " ", (ROOT / "docs/api.md").read_text(encoding="utf-8")).replace('"', "'")
    assert f"{name}({SIGNATURES[name]})" in page


@pytest.mark.parametrize("activation, up, width", [("swiglu", "gate_up_proj", 2), ("relu2", "up_proj", 1)])
def test_checkpoint_keys(activation, up, width):
    layer = moe_gg.MoE(8, 6, 4, 2, activation=activation, bias=True, shared_hidden_dim=5, recipe="nvfp4")
    assert {key: tuple(value.shape) for key, value in layer.state_dict().items()} == {
        "router.weight": (4, 8),
        "router.selection_bias": (4,),
        f"experts.{up}": (4, 6 * width, 8),
        f"experts.{up}_bias": (4, 6 * width),
        "experts.down_proj": (4, 8, 6),
        "experts.down_proj_bias": (4, 8),
        f"shared.{up}": (5 * width, 8),
        f"shared.{up}_bias": (5 * width,),
        "shared.down_proj": (8, 5),
        "shared.down_proj_bias": (8,),
    }


def test_version_is_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert moe_gg.__version__ == project["version"]


def test_importing_loads_no_optional_library_and_starts_no_gpu():
    script = """
import sys, torch, moe_gg
optional = {"transformers", "peft", "safetensors", "torchao", "torchtitan", "matplotlib"}
optional.add("triton.experimental.gluon")
print(sorted(optional & sys.modules.keys()), torch.cuda.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "[] False"
