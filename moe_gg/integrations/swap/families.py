"""Find a module's site: on transformers' interface, in a family known by name, or by what it computes.

A forward reads only its own module's weights, because FSDP supplies them only during that call.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg import reference
from moe_gg.activation import Activation
from moe_gg.integrations.swap import interface
from moe_gg.integrations.swap.activation import Function, Fused, examine, is_hooked, recognise, settings_of
from moe_gg.integrations.swap.forward import checked, run_experts, run_gemm
from moe_gg.integrations.swap.probing import in_mode, isolated, response, same_response, sample, stand_in
from moe_gg.integrations.swap.sites import ANY_WIDTH, Forwards, Site, whole_shape
from moe_gg.layers.experts.projection import Projection
from moe_gg.layers.modules import foreign_forward, origin, unwrapped
from moe_gg.layers.moe import Experts, SharedExpert
from moe_gg.layers.peft import Factors, Stacks
from moe_gg.lora import LoRA
from moe_gg.runtime.torch_private import assert_async

_REMEDY = "Undo that, or leave these experts out with moe_gg.unswap or swap's skip="
_STACKS = ("gate_up_proj", "down_proj")


def _gated(function: Function) -> Function:
    def activation(h: Tensor) -> Tensor:
        gate, up = h.chunk(2, -1)
        return function(gate) * up

    return activation


def _examine_gated(experts: nn.Module, weight: Tensor, axis: int) -> Fused | str:
    shape = whole_shape(weight)
    return examine(experts, "act_fn", shape[axis] if shape else ANY_WIDTH, True, _gated)


def _linear(module: nn.Module, name: str, lora: Factors | None, transposed: bool = False) -> Projection:
    weight = checked(getattr(module, name))
    return Projection(weight.mT if transposed else weight, None, lora.get(name) if lora else None)


def _customised(module: nn.Module, called_differently: bool) -> str | None:
    """Say what a swap would lose. Each family's forward imitates one of transformers', and knows no other."""
    source = origin(type(module).forward)
    if not source.startswith("transformers.models."):
        return f"{type(module).__name__} has a forward from {source}, which moe_gg would bypass"
    if called_differently and is_hooked(module):
        if not any(hasattr(weight, "ds_shape") for weight in module.parameters()):  # ZeRO-3's own hooks
            return f"{type(module).__name__} has hooks, which would see other arguments and results on moe_gg"
    return None


def _require_stock(module: nn.Module, called_differently: bool = False) -> None:
    if (reason := _customised(module, called_differently)) is not None:
        raise RuntimeError(f"moe_gg cannot run these swapped experts any more: {reason}. {_REMEDY}")


def _llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Only the chosen experts run. The routing weight scales their input, so each slot gets its own row."""
    _require_stock(block)
    router: Any = unwrapped(block.router)
    x_TD = hidden_states.reshape(-1, block.hidden_dim)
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


def _llama4_experts(experts: Any, rows: Tensor, ids: Tensor, lora: Factors | None = None) -> Tensor:
    _require_stock(experts, called_differently=True)
    up, down = [_linear(experts, name, lora, transposed=True) for name in _STACKS]
    ones = rows.new_ones(ids.shape)
    return run_experts(experts, experts.moe_gg, rows, ids, ones, [up], down, _gated(experts.act_fn))


def _llama4(block: Any) -> Site:
    experts: Any = unwrapped(block.experts)
    if not hasattr(experts, "gate_up_proj"):
        refusal = "its experts have been split into linear layers. Load the checkpoint dequantised"
        return Site("llama4", block, block.router.weight, refusal=refusal)
    activation = _examine_gated(experts, experts.gate_up_proj, -1)
    forwards: Forwards = {block: _llama4_block, experts: _llama4_experts}
    return Site("llama4", experts, experts.gate_up_proj, activation, forwards, Stacks(_STACKS, True))


def _dbrx_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    _require_stock(experts)
    return experts.mlp(hidden_states.flatten(0, -2), top_k_index, top_k_weights).view_as(hidden_states)


def _dbrx_linear(mlp: Any, name: str, lora: Factors | None) -> Projection:
    """To peft the experts are one matrix, so they share its `a` and each has some rows of its `b`."""
    weight = checked(getattr(mlp, name)).unflatten(0, (-1, mlp.ffn_hidden_size))
    if (update := lora.get(name) if lora else None) is not None:
        shared, own = update.a.expand(len(weight), -1, -1), update.b[0].unflatten(0, (len(weight), -1))
        update = LoRA(own.mT, shared.mT, update.scale) if name == "w2" else LoRA(shared, own, update.scale)
    return Projection(weight.mT if name == "w2" else weight, None, update)


def _dbrx_mlp(mlp: Any, x: Tensor, ids: Tensor, weights: Tensor, lora: Factors | None = None) -> Tensor:
    _require_stock(mlp, called_differently=True)
    *ups, down = [_dbrx_linear(mlp, name, lora) for name in ("w1", "v1", "w2")]
    return run_experts(mlp, mlp.moe_gg, x, ids, weights, ups, down, _gated(mlp.activation_fn))


def _dbrx(experts: Any) -> Site:
    """Fusing would need a copy of w1 and v1 side by side, kept for backward."""
    mlp: Any = unwrapped(experts.mlp)
    forwards: Forwards = {experts: _dbrx_experts, mlp: _dbrx_mlp}
    return Site("dbrx", mlp, mlp.w1, "gate and up are separate weights", forwards, Stacks(("w1", "v1", "w2")))


def _longcat_experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, lora: Factors | None = None
) -> Tensor:
    """Ids past the last expert are identity experts, for which `gate_up_proj` has unused slices."""
    _require_stock(self)
    down, update = _linear(self, "down_proj", lora), lora.get("gate_up_proj") if lora else None
    E, inputs = down.weight.shape[0], (hidden_states, top_k_index, top_k_weights)
    update = update and LoRA(update.a[:E], update.b[:E], update.scale)
    up = Projection(checked(self.gate_up_proj)[:E], None, update)
    out = run_experts(self, self.moe_gg, *inputs, [up], down, _gated(self.act_fn), None, self.total_experts)
    identity = top_k_weights.where(top_k_index >= E, 0).sum(1, keepdim=True)
    return out + (self.identity_expert(hidden_states) * identity).to(out.dtype)


def _longcat(experts: Any) -> Site | None:
    if experts.down_proj is None:
        return None
    activation = _examine_gated(experts, weight := experts.gate_up_proj, -2)
    return Site("longcat", experts, weight, activation, {experts: _longcat_experts}, Stacks(_STACKS))


def _jetmoe_linear(
    linear: Any, inputs: Tensor, expert_size: list[int], lora: Factors | None = None
) -> Tensor:
    _require_stock(linear)
    sizes = torch.tensor(expert_size, device=inputs.device)
    return run_gemm(linear.moe_gg, inputs, _linear(linear, "weight", lora), sizes=sizes)


def _aria_linear(
    linear: Any, input: Tensor, tokens_per_expert: Tensor, lora: Factors | None = None
) -> Tensor:
    _require_stock(linear)
    projection = _linear(linear, "weight", lora, transposed=True)
    return run_gemm(linear.moe_gg, input, projection, sizes=tokens_per_expert).to(input.dtype)


def _grouped_linear(family: str, forward: Callable[..., Tensor], transposed: bool, linear: Any) -> Site:
    stacks = Stacks(("weight",), transposed)
    return Site(family, linear, linear.weight, "each projection is a module", {linear: forward}, stacks)


_NAMED: dict[str, Callable[[nn.Module], Site | None]] = {
    "AriaGroupedExpertsGemm": partial(_grouped_linear, "aria", _aria_linear, True),
    "DbrxExperts": _dbrx,
    "JetMoeParallelExperts": partial(_grouped_linear, "jetmoe", _jetmoe_linear, False),
    "Llama4TextMoe": _llama4,
    "LongcatFlashExperts": _longcat,
}


def _plain_experts(experts: Any, *args: Tensor, lora: Factors | None = None, **kwargs: Tensor) -> Tensor:
    if kwargs:
        args = inspect.signature(type(experts).forward).bind(experts, *args, **kwargs).args[1:]
    (x, ids, weights), fused = args, experts.moe_gg.fused
    if fused.read(experts) != fused.values:
        raise RuntimeError(
            f"{type(experts).__name__} has been changed since the swap. Call moe_gg.swap again"
        )
    up, down = [_linear(experts, name, lora) for name in _STACKS]
    return run_experts(experts, experts.moe_gg, x, ids, weights, [up], down, fused.activation)


def _num_plain_experts(experts: nn.Module) -> int | None:
    """Say how many experts to try a module with, if its weights and signature are those of plain experts."""
    own = vars(experts) | dict(experts.named_parameters(recurse=False))  # FSDP1 makes them attributes
    w_up, w_down = own.get("gate_up_proj"), own.get("down_proj")
    if not (isinstance(w_up, Tensor) and isinstance(w_down, Tensor)):
        return None
    others = {name for name, _ in (*experts.named_parameters(), *experts.named_buffers())} - {*_STACKS}
    others |= {name for name, value in vars(experts).items() if isinstance(value, Tensor)} - {*_STACKS}
    if others - {"_flat_param"} or len(inspect.signature(type(experts).forward).parameters) != 4:
        return None
    up, down = whole_shape(w_up), whole_shape(w_down)
    if up is None or down is None:
        return getattr(experts, "num_experts", 4)
    return down[0] if len(down) == 3 and up == (down[0], 2 * down[2], down[1]) else None


@isolated()
def _plain_activation(experts: nn.Module, E: int) -> Activation | None:
    """Find the activation with which `moe_experts` equals the module's forward on small stand-in weights."""

    def run(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return type(experts).forward(stand_in(experts, gate_up_proj=up, down_proj=down), x, ids, weights)

    def between(h: Tensor) -> Tensor:
        eye, ones = torch.eye(8, dtype=h.dtype, device="cpu").expand(E, 8, 8), h.new_ones(len(h), 1)
        return run(h, ones.long() - 1, ones, eye, eye[..., :4])[:, :4]

    ids = torch.arange(2 * E, device="cpu").view(E, 2) % E
    trial, found = (sample(E, 6), ids, sample(E, 2), sample(E, 10, 6), sample(E, 6, 5)), set()
    try:
        for training in True, False:
            with in_mode(experts, training):
                if (activation := recognise(between, 8, True)) is None:
                    return None
                found.add(activation)
                want = response(partial(reference.moe_experts, activation=activation), *trial)
                if len(found) > 1 or not same_response(response(run, *trial), want):
                    return None
    except Exception:  # it does something else with its arguments, or needs its true sizes
        return None
    return activation


def _plain(experts: Any) -> Site | None:
    E = _num_plain_experts(experts)
    if not E or any(map(is_hooked, experts.children())) or not (activation := _plain_activation(experts, E)):
        return None
    methods = [n for n, v in vars(type(experts)).items() if isinstance(v, FunctionType) and n != "forward"]
    # Expert parallelism changes the counts of experts, which the weights' shapes also give.
    settings = [name for name in settings_of(experts) if "expert" not in name]
    fused = Fused(activation, experts, [*settings, *dict(experts.named_children()), *methods])
    return Site("plain", experts, experts.gate_up_proj, fused, {experts: _plain_experts}, Stacks(_STACKS))


def find_site(module: nn.Module) -> Site | None:
    """Say how to swap a module, if it is a stack of experts. No weight's values are read."""
    if isinstance(module, Experts | SharedExpert):
        return Site("moe_gg", module, module.weights()[1], Fused(module.activation, module, ()))
    if interface.on_interface(module):
        return interface.site(module)
    named = [_NAMED[base.__name__] for base in type(module).__mro__ if base.__name__ in _NAMED]
    if not named:
        return _plain(module)
    site = named[0](module)
    if site is not None:
        reasons = (_customised(each, each is not module) for each in site.forwards)
        site.refusal = site.refusal or next((f"{reason}. Undo that" for reason in reasons if reason), None)
    return site
