"""Find a module's site: on transformers' interface, through a named adapter, or by what it computes.

A forward reads only its own module's weights, because LoRA and FSDP supply them only during that call.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg import reference
from moe_gg.activation import Activation
from moe_gg.integrations.swap import sites
from moe_gg.integrations.swap.activation import ANY_WIDTH, Finding, examine
from moe_gg.integrations.swap.forward import checked, follow_gate, product, run_experts
from moe_gg.integrations.swap.peft import SwappedLoans
from moe_gg.integrations.swap.probing import in_mode, isolated, response, same_response, sample, stand_in
from moe_gg.integrations.swap.sites import WRAPPERS, Site, foreign_forward, origin, stored
from moe_gg.layers.moe import Experts, SharedExpert
from moe_gg.layers.peft import lent, of_experts
from moe_gg.lora import LoRA
from moe_gg.runtime.torch_private import assert_async, children, own_parameters, untraced

_REMEDY = "Undo that, or leave these experts out with moe_gg.unswap or swap's skip="
_STACKS = ("gate_up_proj", "down_proj")


def _lending(names: Sequence[str], transposed: bool = False) -> dict[str, Any]:
    """A site's attributes, for a forward that takes peft's updates of these weights as factors."""
    return {"moe_gg_loans": SwappedLoans(names, transposed)}


def _gate(function: Callable[[Tensor], Tensor], h: Tensor) -> Tensor:
    gate, up = h.chunk(2, -1)
    return function(gate) * up


def _examine_gated(axis: int, experts: Any) -> Finding:
    shape = sites.whole_shape(stored(experts, "gate_up_proj"))
    return examine(experts, partial(_gate, experts.act_fn), shape[axis] if shape else ANY_WIDTH, True)


def _examine_llama4(experts: Any) -> Finding:
    return _examine_gated(-1, experts)


def _examine_longcat(experts: Any) -> Finding:
    return _examine_gated(-2, experts)


def _inner(module: Any) -> Any:
    """The module inside other libraries' wrappers."""
    while wrapped := [children(module)[name] for name in WRAPPERS if name in children(module)]:
        module = wrapped[0]
    return module


def _has_stock_forward(module: nn.Module) -> bool:
    return origin(type(module).forward).startswith("transformers.models.")


def _customised(module: nn.Module, called_differently: bool) -> str | None:
    """What a named adapter would lose. Each imitates a forward of transformers', and knows no other."""
    name = type(module).__name__
    if not _has_stock_forward(module):
        return f"{name} has a forward from {origin(type(module).forward)}, which moe_gg would bypass"
    if called_differently and sites.is_hooked(module):
        zero3 = any(hasattr(weight, "ds_shape") for weight in module.parameters())
        return None if zero3 else f"{name} has hooks, which would see other arguments and results on moe_gg"
    return None


def _require_stock(module: nn.Module, called_differently: bool) -> None:
    if (reason := _customised(module, called_differently)) is not None:
        raise RuntimeError(f"moe_gg cannot run these swapped experts any more: {reason}. {_REMEDY}")


def _llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Only the chosen experts run. The routing weight scales their input, so each slot gets its own row."""
    untraced(_require_stock, block, False)
    x_TD, router = hidden_states.reshape(-1, block.hidden_dim), _inner(block.router)
    scores_TE, logits_TE = block.router(x_TD)
    sizes_TE, order_TE = scores_TE.abs().sort(dim=1, descending=True)
    if torch.compiler.is_compiling() or _customised(router, True) or foreign_forward(router):
        unchosen = sizes_TE[:, router.top_k :] > 0
        assert_async(~unchosen.any(), "moe_gg: Llama 4's router chose more than top_k experts; unswap")
    ids_TK = order_TE[:, : router.top_k]
    rows_TKD = x_TD[:, None] * scores_TE.gather(1, ids_TK)[..., None]
    y_RD = block.experts(rows_TKD.flatten(0, 1), ids_TK.reshape(-1, 1))
    shared_TD = block.shared_expert(x_TD)
    return (shared_TD + y_RD.view_as(rows_TKD).sum(1)).to(shared_TD.dtype), logits_TE


def _llama4_experts(experts: Any, rows: Tensor, ids: Tensor) -> Tensor:
    untraced(_require_stock, experts, True)
    untraced(follow_gate, experts, _examine_llama4)
    w_up, w_down = checked(experts.gate_up_proj).mT, checked(experts.down_proj).mT
    return run_experts(
        experts, rows, ids, rows.new_ones(ids.shape), (w_up,), w_down, partial(_gate, experts.act_fn)
    )


def _llama4(block: Any) -> Site:
    experts = _inner(block.experts)
    if not hasattr(experts, "gate_up_proj"):
        refusal = "its experts have been split into linear layers. Load the checkpoint dequantised"
        return Site("llama4", block, block.router.weight, refusal=refusal)
    forwards: dict[nn.Module, Callable[..., Any]] = {block: _llama4_block, experts: _llama4_experts}
    lending = _lending(_STACKS, transposed=True)
    return Site("llama4", experts, experts.gate_up_proj, *_examine_llama4(experts), forwards, lending)


def _dbrx_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    untraced(_require_stock, experts, False)
    return experts.mlp(hidden_states.flatten(0, -2), top_k_index, top_k_weights).view_as(hidden_states)


def _dbrx_update(update: LoRA | None, E: int, transposed: bool) -> LoRA | None:
    """To peft the experts are one matrix, so they share its `a` and each has some rows of its `b`."""
    if update is None:
        return None
    shared, own = update.a.expand(E, -1, -1), update.b[0].unflatten(0, (E, -1))
    return LoRA(own.mT, shared.mT, update.scale) if transposed else LoRA(shared, own, update.scale)


def _dbrx_mlp(mlp: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    untraced(_require_stock, mlp, True)
    w1, v1, w2 = (checked(w).unflatten(0, (-1, mlp.ffn_hidden_size)) for w in (mlp.w1, mlp.v1, mlp.w2))
    updates = [_dbrx_update(update, len(w2), index == 2) for index, update in enumerate(lent(mlp, 3))]
    gate = partial(_gate, mlp.activation_fn)
    return run_experts(mlp, x, ids, weights, (w1, v1), w2.mT, gate, updates=updates)


def _dbrx(experts: Any) -> Site:
    mlp = _inner(experts.mlp)  # fusing would need a copy of w1 and v1 side by side, kept for backward
    forwards: dict[nn.Module, Callable[..., Any]] = {experts: _dbrx_experts, mlp: _dbrx_mlp}
    return Site(
        "dbrx", mlp, mlp.w1, None, "gate and up are separate weights", forwards, _lending(("w1", "v1", "w2"))
    )


def _longcat_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Ids past the last expert are identity experts, for which `gate_up_proj` has unused slices."""
    untraced(_require_stock, experts, False)
    untraced(follow_gate, experts, _examine_longcat)
    w_down = checked(experts.down_proj)
    ups, gate = (checked(experts.gate_up_proj)[: w_down.shape[0]],), partial(_gate, experts.act_fn)
    lora_up, lora_down = lent(experts, 2)
    updates = of_experts(lora_up, slice(w_down.shape[0])), lora_down
    out = run_experts(experts, hidden_states, top_k_index, top_k_weights, ups, w_down, gate, updates=updates)
    identity = top_k_weights.where(top_k_index >= w_down.shape[0], 0).sum(1, keepdim=True)
    return out + (experts.identity_expert(hidden_states) * identity).to(out.dtype)


def _longcat(experts: Any) -> Site | None:
    if experts.down_proj is None:
        return None
    forwards: dict[nn.Module, Callable[..., Any]] = {experts: _longcat_experts}
    return Site(
        "longcat", experts, experts.gate_up_proj, *_examine_longcat(experts), forwards, _lending(_STACKS)
    )


def _jetmoe_linear(linear: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
    untraced(_require_stock, linear, False)
    sizes = torch.tensor(expert_size, device=inputs.device)
    return product(linear, inputs, checked(linear.weight), lent(linear, 1)[0], sizes=sizes)


def _aria_linear(linear: Any, input: Tensor, tokens_per_expert: Tensor) -> Tensor:
    untraced(_require_stock, linear, False)
    weight, update = checked(linear.weight).mT, lent(linear, 1)[0]
    return product(linear, input, weight, update, sizes=tokens_per_expert).to(input.dtype)


def _grouped_linear(adapter: str, forward: Callable[..., Tensor], transposed: bool, linear: Any) -> Site:
    unfused, lending = "each projection is a module", _lending(["weight"], transposed)
    return Site(adapter, linear, linear.weight, None, unfused, {linear: forward}, lending)


_NAMED: dict[str, Callable[[Any], Site | None]] = {
    "AriaGroupedExpertsGemm": partial(_grouped_linear, "aria", _aria_linear, True),
    "DbrxExperts": _dbrx,
    "JetMoeParallelExperts": partial(_grouped_linear, "jetmoe", _jetmoe_linear, False),
    "Llama4TextMoe": _llama4,
    "LongcatFlashExperts": _longcat,
}


def _plain_experts(experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    if kwargs:
        args = inspect.signature(type(experts).forward).bind(experts, *args, **kwargs).args[1:]
    x, ids, weights = args
    untraced(follow_gate, experts, _still_plain)
    return run_experts(
        experts, x, ids, weights, (checked(experts.gate_up_proj),), checked(experts.down_proj), None
    )


def _num_plain_experts(experts: Any) -> int | None:
    """How many experts to try it with, if its weights and its signature are those of plain experts."""
    own = vars(experts) | own_parameters(experts)  # FSDP1 can turn parameters into attributes
    w_up, w_down = own.get("gate_up_proj"), own.get("down_proj")
    if not (isinstance(w_up, Tensor) and isinstance(w_down, Tensor)):
        return None
    biased = any(
        name.endswith("_bias") and value is not None for name, value in own_parameters(experts).items()
    )
    if biased or len(inspect.signature(type(experts).forward).parameters) != 4:
        return None
    up, down = sites.whole_shape(w_up), sites.whole_shape(w_down)
    if up is None or down is None:
        return getattr(experts, "num_experts", 4)
    return down[0] if len(down) == 3 and up == (down[0], 2 * down[2], down[1]) else None


@isolated()
def _plain_activation(experts: Any, E: int) -> Activation | None:
    """The activation with which `moe_experts` equals the module's forward on small stand-in weights."""

    def run(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return type(experts).forward(stand_in(experts, gate_up_proj=up, down_proj=down), x, ids, weights)

    def gate(h: Tensor) -> Tensor:
        eye, ones = torch.eye(8, dtype=h.dtype, device="cpu").expand(E, 8, 8), h.new_ones(len(h), 1)
        return run(h, ones.long() - 1, ones, eye, eye[..., :4])[:, :4]

    activation = examine(experts, gate, 8, True)[0]
    if activation is None:
        return None
    ids = torch.arange(2 * E, device="cpu").view(E, 2) % E
    trial = sample(E, 6), ids, sample(E, 2), sample(E, 10, 6), sample(E, 6, 5)
    want = response(partial(reference.moe_experts, activation=activation), *trial)
    try:
        for training in True, False:
            with in_mode(experts, training):
                if not same_response(response(run, *trial), want):
                    return None
    except Exception:  # it does something else with its arguments, or needs its true sizes
        return None
    return activation


def _still_plain(experts: Any) -> Finding:
    activation = _plain_activation(experts, len(stored(experts, "down_proj")))
    if activation is None:
        name = type(experts).__name__
        raise RuntimeError(f"{name} has been changed since the swap, to what moe_gg cannot run. {_REMEDY}")
    return activation, None


def _plain(experts: Any) -> Site | None:
    E = _num_plain_experts(experts)
    activation = _plain_activation(experts, E) if E else None
    if activation is None:
        return None
    forwards: dict[nn.Module, Callable[..., Any]] = {experts: _plain_experts}
    return Site("plain", experts, experts.gate_up_proj, activation, None, forwards, _lending(_STACKS))


def on_interface(module: nn.Module) -> bool:
    own = vars(module)  # not `hasattr`: wrappers pass it on to the module inside
    return "has_gate" in own and "config" in own and hasattr(module, "down_proj")


def find_site(module: Any) -> Site | None:
    """How to swap `module`, if it is a stack of experts. Reads no weight's values."""
    if isinstance(module, Experts | SharedExpert):
        return Site("moe_gg", module, module.weights()[1], module.activation)
    if on_interface(module):
        from moe_gg.integrations.transformers import site as interface_site

        return interface_site(module)
    named = [_NAMED[base.__name__] for base in type(module).__mro__ if base.__name__ in _NAMED]
    if not named:
        return _plain(module)
    site = named[0](module)
    if site is not None:
        reasons = (_customised(each, each is not module) for each in site.forwards)
        site.refusal = site.refusal or next((f"{reason}. Undo that" for reason in reasons if reason), None)
    return site
