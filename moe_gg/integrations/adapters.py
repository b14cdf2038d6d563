"""Find a module's site: on transformers' interface, through a named adapter, or by what it computes.

A forward reads only its own module's weights, because LoRA and FSDP supply them only during that call.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg import reference
from moe_gg.integrations.gates import agree, recognise, sample
from moe_gg.integrations.running import checked, product, run_experts
from moe_gg.integrations.sites import Site, has_other_state, stand_in
from moe_gg.layers.moe import Experts, SharedExpert

_WRAPPERS = ("base_layer", "_checkpoint_wrapped_module")


def _gate(function: Callable[[Tensor], Tensor], h: Tensor) -> Tensor:
    gate, up = h.chunk(2, -1)
    return function(gate) * up


def _gated_site(adapter: str, owner: Any, forwards: dict[nn.Module, Callable[..., Any]]) -> Site:
    activation = None if has_other_state(owner) else recognise(partial(_gate, owner.act_fn), 8, True)
    return Site(
        adapter, owner, owner.gate_up_proj, activation, None if activation else "unknown gate", forwards
    )


def _inner(module: Any) -> Any:
    """The module inside LoRA's or checkpointing's wrappers."""
    while wrapped := [getattr(module, name) for name in _WRAPPERS if name in module._modules]:
        module = wrapped[0]
    return module


def _llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Only the chosen experts run. The routing weight scales their input, so each slot gets its own row."""
    x_TD = hidden_states.reshape(-1, block.hidden_dim)
    scores_TE, logits_TE = block.router(x_TD)
    ids_TK = logits_TE.topk(block.top_k, dim=1).indices
    rows_TKD = x_TD[:, None] * scores_TE.gather(1, ids_TK)[..., None]
    y_RD = block.experts(rows_TKD.flatten(0, 1), ids_TK.reshape(-1, 1))
    shared_TD = block.shared_expert(x_TD)
    return (shared_TD + y_RD.view_as(rows_TKD).sum(1)).to(shared_TD.dtype), logits_TE


def _llama4_experts(experts: Any, rows: Tensor, ids: Tensor) -> Tensor:
    w_up, w_down = checked(experts.gate_up_proj).mT, checked(experts.down_proj).mT
    return run_experts(
        experts, rows, ids, rows.new_ones(ids.shape), (w_up,), w_down, partial(_gate, experts.act_fn)
    )


def _llama4(block: Any) -> Site:
    experts = _inner(block.experts)
    if not hasattr(experts, "gate_up_proj"):
        refusal = "its experts have been split into linear layers. Load the checkpoint dequantised"
        return Site("llama4", block, block.router.weight, refusal=refusal)
    return _gated_site("llama4", experts, {block: _llama4_block, experts: _llama4_experts})


def _dbrx_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return experts.mlp(hidden_states.flatten(0, -2), top_k_index, top_k_weights).view_as(hidden_states)


def _dbrx_mlp(mlp: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    w1, v1, w2 = (checked(w).unflatten(0, (-1, mlp.ffn_hidden_size)) for w in (mlp.w1, mlp.v1, mlp.w2))
    return run_experts(mlp, x, ids, weights, (w1, v1), w2.mT, partial(_gate, mlp.activation_fn))


def _dbrx(experts: Any) -> Site:
    mlp = _inner(experts.mlp)  # fusing would need a copy of w1 and v1 side by side, kept for backward
    forwards: dict[nn.Module, Callable[..., Any]] = {experts: _dbrx_experts, mlp: _dbrx_mlp}
    return Site("dbrx", mlp, mlp.w1, unfused="gate and up are separate weights", forwards=forwards)


def _longcat_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Ids past the last expert are identity experts, for which `gate_up_proj` has unused slices."""
    w_down = checked(experts.down_proj)
    ups, gate = (checked(experts.gate_up_proj)[: w_down.shape[0]],), partial(_gate, experts.act_fn)
    out = run_experts(experts, hidden_states, top_k_index, top_k_weights, ups, w_down, gate)
    identity = top_k_weights.where(top_k_index >= w_down.shape[0], 0).sum(1, keepdim=True)
    return out + (hidden_states * identity).to(out.dtype)


def _longcat(experts: Any) -> Site | None:
    return None if experts.down_proj is None else _gated_site("longcat", experts, {experts: _longcat_experts})


def _jetmoe_linear(linear: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
    return product(
        linear, inputs, checked(linear.weight), sizes=torch.tensor(expert_size, device=inputs.device)
    )


def _aria_linear(linear: Any, input: Tensor, tokens_per_expert: Tensor) -> Tensor:
    return product(linear, input, checked(linear.weight).mT, sizes=tokens_per_expert).to(input.dtype)


def _grouped_linear(adapter: str, forward: Callable[..., Tensor], linear: Any) -> Site:
    return Site(adapter, linear, linear.weight, None, "each projection is a module", {linear: forward})


_NAMED: dict[str, Callable[[Any], Site | None]] = {
    "AriaGroupedExpertsGemm": partial(_grouped_linear, "aria", _aria_linear),
    "DbrxExperts": _dbrx,
    "JetMoeParallelExperts": partial(_grouped_linear, "jetmoe", _jetmoe_linear),
    "Llama4TextMoe": _llama4,
    "LongcatFlashExperts": _longcat,
}


def _plain_experts(experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    if kwargs:
        args = inspect.signature(type(experts).forward).bind(experts, *args, **kwargs).args[1:]
    x, ids, weights = args
    return run_experts(
        experts, x, ids, weights, (checked(experts.gate_up_proj),), checked(experts.down_proj), None
    )


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _plain(experts: Any) -> Site | None:
    """Experts outside the interface, if their forward on small stand-in weights is `moe_experts`."""
    w_up, w_down = (experts._parameters.get(name) for name in ("gate_up_proj", "down_proj"))
    if (
        w_up is None
        or w_down is None
        or w_down.dim() != 3
        or len([*experts.parameters(), *experts.buffers()]) != 2
    ):
        return None
    E, D, F = w_down.shape
    if w_up.shape != (E, 2 * F, D) or len(inspect.signature(type(experts).forward).parameters) != 4:
        return None

    def run(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        small = stand_in(experts, _parameters={"gate_up_proj": up, "down_proj": down}, training=True)
        return type(experts).forward(small, x, ids, weights)

    def gate(h: Tensor) -> Tensor:
        eye, ones = torch.eye(8, dtype=h.dtype, device="cpu").expand(E, 8, 8), h.new_ones(len(h), 1)
        return run(h, ones.long() - 1, ones, eye, eye[..., :4])[:, :4]

    ids = torch.arange(2 * E, device="cpu").view(E, 2) % E
    trial = sample(E, 6), ids, sample(E, 2), sample(E, 10, 6), sample(E, 6, 5)
    try:
        activation = recognise(gate, 8, True)
        if activation and agree(
            run(*trial)[None], reference.moe_experts(*trial, activation=activation)[None]
        ):
            return Site("plain", experts, w_up, activation, forwards={experts: _plain_experts})
    except Exception:  # it does something else with its arguments, or needs its true sizes
        pass
    return None


def _on_interface(module: nn.Module) -> bool:
    own = vars(module)  # not `hasattr`: wrappers pass it on to the module inside
    return "has_gate" in own and "config" in own and hasattr(module, "down_proj")


def find_site(module: nn.Module) -> Site | None:
    """How to swap `module`, if it is a stack of experts. Reads no weight's values."""
    if isinstance(module, Experts | SharedExpert):
        return Site("moe_gg", module, module.get_parameter("down_proj"), module.activation)
    if _on_interface(module):
        from moe_gg.integrations.transformers import site

        return site(module)
    named = [_NAMED[base.__name__] for base in type(module).__mro__ if base.__name__ in _NAMED]
    return named[0](module) if named else _plain(module)
