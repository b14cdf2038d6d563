"""Mixture-of-Experts training: a fused layer, grouped GEMMs and low-precision recipes."""

import importlib
from typing import Any

_HOMES = {
    "activation": ["Activation"],
    "formats": ["Format", "Quantized"],
    "recipe": ["Recipe"],
    "layers.experts": ["moe_experts", "grouped_experts", "grouped_gemm"],
    "layers.weight_casts": ["reuse_weight_casts"],
    "layers.moe": ["MoE"],
    "layers.router": ["RoutingConfig"],
    "layers.balancing": ["update_balance", "set_aux_loss_scale", "routing_stats"],
    "layers.quantization": ["quantize", "quantize_both"],
    "layers.scaled": ["scaled_grouped_gemm", "scaled_grouped_wgrad"],
    "layers.explain": ["explain"],
    "layers.operators": ["grouped_gemm_static", "grouped_gemm_dynamic", "batched_dense_vec_jagged_2d_mul"],
    "layers.expert_parallel": ["expert_parallel"],
    "layers.clipping": ["clip_grad_norm_"],
    "integrations": ["swap", "unswap"],
}


def __getattr__(name: str) -> Any:
    if name == "reference":
        return importlib.import_module("moe_gg.reference")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"moe_gg.{home}"), name)
    raise AttributeError(name)
