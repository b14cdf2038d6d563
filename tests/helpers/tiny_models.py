"""Tiny random-weight transformers MoE models for tests. Nothing is downloaded.

Every model has one or two MoE layers, hidden size 64, and 8 routed experts of width 96
with top-2 routing. The widths differ so that a transposed weight cannot pass by
accident, and both are multiples of 32 (one MX block). Token ids are below ``VOCAB``.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from moe_gg import Activation

VOCAB, HIDDEN, WIDTH, EXPERTS, TOP_K = 128, 64, 96, 8, 2


_TOKENS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_INIT = dict(initializer_range=0.1)  # at the usual 0.02 the experts barely move the logits
_SIZES = dict(hidden_size=HIDDEN, intermediate_size=WIDTH, num_hidden_layers=2, num_experts_per_tok=TOP_K)
_BASE = _TOKENS | _INIT | _SIZES | dict(num_attention_heads=4, num_key_value_heads=2)

# Each family's way to count its experts.
_LOCAL = _BASE | dict(num_local_experts=EXPERTS)
_PLAIN = _BASE | dict(num_experts=EXPERTS)
_QWEN = _PLAIN | dict(moe_intermediate_size=WIDTH, head_dim=16)
_ROUTED = _BASE | dict(n_routed_experts=EXPERTS, moe_intermediate_size=WIDTH)
_GROUPED = _ROUTED | dict(n_shared_experts=1, n_group=4, topk_group=2, routed_scaling_factor=2.5)
_ERNIE = dict(moe_num_experts=EXPERTS, moe_k=TOP_K, moe_intermediate_size=WIDTH, moe_layer_start_index=0)
_LONGCAT = dict(n_routed_experts=EXPERTS, moe_topk=TOP_K, zero_expert_num=4, expert_ffn_hidden_size=WIDTH)
_DBRX = dict(hidden_size=HIDDEN, ffn_hidden_size=WIDTH, moe_num_experts=EXPERTS, moe_top_k=TOP_K)

# What stands between the experts.
_MLA_HEADS = dict(num_key_value_heads=4, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=16)
_MLA = _MLA_HEADS | dict(kv_lora_rank=16, q_lora_rank=16)
_LINEAR = dict(layer_types=["linear_attention", "full_attention"])
_DELTA_HEADS = dict(linear_num_key_heads=2, linear_num_value_heads=4)
_DELTA = _LINEAR | _DELTA_HEADS | dict(linear_key_head_dim=16, linear_value_head_dim=16)
_V4_HEADS = dict(head_dim=32, num_key_value_heads=1, q_lora_rank=16, o_groups=2, o_lora_rank=16)
_V4 = _V4_HEADS | dict(partial_rotary_factor=0.25, layer_types=["sliding_attention"] * 2)
_JAMBA = dict(attn_layer_period=2, attn_layer_offset=1, mamba_d_state=4, use_mamba_kernels=False)
_NEMOTRON = dict(head_dim=16, layers_block_type=["attention", "moe"], use_mamba_kernels=False)
_GEMMA_INPUTS = dict(hidden_size_per_layer_input=0, vocab_size_per_layer_input=VOCAB)
_GEMMA = _GEMMA_INPUTS | dict(global_head_dim=16, layer_types=["sliding_attention", "full_attention"])
_DBRX_HEADS = dict(n_heads=4, attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0))

# Keys are transformers ``model_type`` names.
FAMILIES: dict[str, dict[str, Any]] = {
    "mixtral": _LOCAL | dict(head_dim=16),
    "qwen2_moe": _QWEN | dict(shared_expert_intermediate_size=32),
    "qwen3_moe": _QWEN | dict(norm_topk_prob=True),
    "qwen3_next": _QWEN | _DELTA | dict(shared_expert_intermediate_size=32),
    "qwen3_5_moe_text": _QWEN | _DELTA | dict(shared_expert_intermediate_size=32),
    "olmoe": _PLAIN,
    "deepseek_v2": _GROUPED | _MLA | dict(topk_method="group_limited_greedy"),
    "deepseek_v3": _GROUPED | _MLA | dict(first_k_dense_replace=0),
    "deepseek_v4": _ROUTED | _V4 | dict(mlp_layer_types=["hash_moe", "moe"], swiglu_limit=1.0),
    "glm4_moe": _GROUPED | dict(head_dim=16, first_k_dense_replace=0),
    "gpt_oss": _LOCAL | dict(head_dim=16),
    "granitemoe": _LOCAL,
    "phimoe": _LOCAL,
    "ernie4_5_moe": _BASE | _ERNIE,
    "hunyuan_v1_moe": _PLAIN | dict(moe_topk=TOP_K, head_dim=16),
    "minimax": _LOCAL | _LINEAR | dict(head_dim=16, block_size=16),
    "minimax_m2": _LOCAL | dict(head_dim=16),
    "jamba": _PLAIN | _JAMBA | dict(expert_layer_period=1, expert_layer_offset=0),
    "nemotron_h": _GROUPED | _NEMOTRON | dict(moe_shared_expert_intermediate_size=32),
    "lfm2_moe": _QWEN | dict(num_dense_layers=0, layer_types=["conv", "full_attention"]),
    "gemma4_text": _QWEN | _GEMMA | dict(enable_moe_block=True, top_k_experts=TOP_K),
    "aria_text": _BASE | dict(moe_num_experts=EXPERTS, moe_topk=TOP_K, head_dim=16),
    "longcat_flash": _BASE | _MLA | _LONGCAT | dict(num_layers=1, head_dim=8, ffn_hidden_size=WIDTH),
    "llama4_text": _LOCAL | dict(head_dim=16, intermediate_size_mlp=WIDTH),
    "dbrx": _TOKENS | _INIT | _DBRX_HEADS | dict(d_model=HIDDEN, n_layers=2, ffn_config=_DBRX),
    "jetmoe": _LOCAL | dict(kv_channels=16),
}


def config(name: str, **overrides: Any) -> PreTrainedConfig:
    return AutoConfig.for_model(name, **copy.deepcopy(FAMILIES[name] | overrides))


def build(name: str, seed: int = 0, **overrides: Any) -> PreTrainedModel:
    """Return a seeded fp32 causal LM on CPU, in training mode, with eager experts.

    ``overrides`` replace config arguments. The global random state is left alone.
    Biases, routers and hash tables that transformers fills with zeros are randomised,
    so that tokens spread over the experts and code that ignores a bias is caught.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config(name, **overrides), experts_implementation="eager")
        for key, tensor in model.state_dict().items():
            if key.endswith(("bias", "gate.weight")) and not tensor.any():
                tensor.normal_(std=0.05)
            elif key.endswith("tid2eid"):
                order = torch.rand(len(tensor), model.config.n_routed_experts).argsort()
                tensor.copy_(order[:, : tensor.shape[1]])
    return model.train()


class Loop(nn.Module):
    """Experts of a family that nobody has seen. A stored pickle names this class."""

    def __init__(self, config, gate=None):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(4, 24, 16) / 2)
        self.down_proj = nn.Parameter(torch.randn(4, 16, 12) / 4)
        self.gate = gate or Activation()

    def _apply_gate(self, h):
        return self.gate(h)

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for expert in range(len(self.down_proj)):
            token, slot = torch.where(ids == expert)
            y = self._apply_gate(x[token] @ self.gate_up_proj[expert].T) @ self.down_proj[expert].T
            if getattr(self, "has_post_expert_norm", False):
                y = self._apply_post_expert_norm(y, ids[token, slot])
            out = out.index_add(0, token, y * weights[token, slot, None])
        return out
