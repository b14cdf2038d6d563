"""Mixture-of-Experts training: a fused layer, grouped GEMMs and low-precision recipes."""

from moe_gg import reference
from moe_gg.activation import Activation
from moe_gg.formats import Format, Quantized
from moe_gg.integrations.checkpoints.loading import from_pretrained
from moe_gg.integrations.export.export import export
from moe_gg.integrations.parity.parity import parity
from moe_gg.integrations.replay.record import record_routing
from moe_gg.integrations.replay.replay import replay_routing
from moe_gg.integrations.step.compile import compile
from moe_gg.integrations.swap.swap import swap, unswap
from moe_gg.layers.experts.functions import grouped_experts, moe_experts
from moe_gg.layers.experts.weight_cache import reuse_weight_casts
from moe_gg.layers.explain import explain
from moe_gg.layers.grouped_gemm import grouped_gemm, scaled_grouped_gemm, scaled_grouped_wgrad
from moe_gg.layers.moe import MoE
from moe_gg.layers.operators import batched_dense_vec_jagged_2d_mul, grouped_gemm_dynamic, grouped_gemm_static
from moe_gg.layers.parallel.clipping import clip_grad_norm_
from moe_gg.layers.parallel.expert_parallel import expert_parallel
from moe_gg.layers.quantize import quantize, quantize_both
from moe_gg.layers.router.balancing import routing_stats, set_aux_loss_scale, update_balance
from moe_gg.layers.router.config import RoutingConfig
from moe_gg.lora import LoRA
from moe_gg.recipe import Recipe

from moe_gg import stored  # noqa: F401  isort: skip

__version__ = "0.3.0"

__all__ = [
    "Activation",
    "Format",
    "LoRA",
    "MoE",
    "Quantized",
    "Recipe",
    "RoutingConfig",
    "batched_dense_vec_jagged_2d_mul",
    "clip_grad_norm_",
    "compile",
    "expert_parallel",
    "explain",
    "export",
    "from_pretrained",
    "grouped_experts",
    "grouped_gemm",
    "grouped_gemm_dynamic",
    "grouped_gemm_static",
    "moe_experts",
    "parity",
    "quantize",
    "quantize_both",
    "record_routing",
    "reference",
    "replay_routing",
    "reuse_weight_casts",
    "routing_stats",
    "scaled_grouped_gemm",
    "scaled_grouped_wgrad",
    "set_aux_loss_scale",
    "swap",
    "unswap",
    "update_balance",
]
