"""Run a model on the looped reference, then as moe_gg runs it with the same routing: whole, and by layer."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from typing import TypeVar

import torch
from torch import Tensor, nn

from moe_gg.integrations.parity.bounds import MARGIN, Deviation, deviation, expected_noise
from moe_gg.integrations.parity.experts import ExpertsModule, find_experts, on_reference, with_recipe
from moe_gg.integrations.parity.report import LayerParity, ParityReport
from moe_gg.integrations.replay.blocks import find_blocks
from moe_gg.integrations.replay.steering import attached
from moe_gg.layers.checks import autocast_dtype, kind_of
from moe_gg.layers.modules import attributes, options_of
from moe_gg.layers.router.module import Router
from moe_gg.layers.router.swapped import current
from moe_gg.recipe import Recipe
from moe_gg.runtime.torch_private import in_backward, is_under_fsdp

_Model = TypeVar("_Model", bound=nn.Module)


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Gradients start as None. They come back afterwards, with buffers, routers' counts and random state."""
    gradients = {each: each.grad for each in model.parameters()}
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng({each.device for each in gradients if each.is_cuda}))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # a trace would miss the reference
        undo.enter_context(attributes(current, counted=False))
        for module in model.modules():
            if isinstance(module, Router):
                undo.enter_context(attributes(module, tally=module.tally.scratch()))
            if vars(holder := options_of(module)).get("weight_casts") is not None:
                undo.enter_context(attributes(holder, weight_casts=None))
        try:
            model.zero_grad()
            yield
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            for name, buffer in model.named_buffers():
                if name in buffers and buffer.shape == buffers[name].shape:
                    buffer.data.copy_(buffers[name])


@dataclass
class _Call:
    """The arguments and the output gradient that one experts module got in the reference's pass."""

    args: list[object]
    kwargs: dict[str, object]
    autocast: torch.dtype | None
    output_gradient: Tensor | None = None


def _copied(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone().requires_grad_(value.is_floating_point())


class Reference:
    """One pass of the model on the looped reference, with which any number of recipes can be compared."""

    def __init__(self, model: _Model, loss_of: Callable[[_Model], Tensor]) -> None:
        self.model, self._loss = model, lambda: loss_of(model)
        self.blocks, self.experts = find_blocks(model), find_experts(model)
        sharded = any(hasattr(p, "placements") or hasattr(p, "ds_shape") for p in model.parameters())
        if sharded or any(map(is_under_fsdp, model.modules())):
            raise ValueError(
                "parity runs each layer alone, which needs its weights whole: call it before sharding"
            )
        self._ids: dict[int, Tensor] = {}
        self._calls: dict[ExpertsModule, _Call] = {}
        with _leaving_no_trace(model), on_reference(model), contextlib.ExitStack() as undo:
            for each in self.experts:
                undo.enter_context(each.outer.register_forward_hook(self._note, with_kwargs=True))
            self.loss = self._run()
            self._gradients = {name: each.grad for name, each in model.named_parameters()}
        if not self._calls:
            raise ValueError(
                "loss_of ran none of the model's experts; it must call the model that it is given"
            )

    def _note(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: Tensor
    ) -> Tensor:
        experts = next(each for each in self.experts if each.outer is module)
        if not in_backward():
            if experts in self._calls:
                raise ValueError(f"{experts.name} ran twice; loss_of must run each layer once")
            copies = {name: _copied(value) for name, value in kwargs.items()}
            autocast = torch.get_autocast_dtype(output.device.type) if autocast_dtype(output) else None
            self._calls[experts] = _Call([*map(_copied, args)], copies, autocast)
        if output.requires_grad:
            call = self._calls[experts]
            output.register_hook(lambda gradient: setattr(call, "output_gradient", gradient.clone()))
        return output.clone()  # a view that is changed in place would lose the hook

    def _steer(self, index: int, tokens: tuple[int, int], own_TK: Tensor, _: int) -> Tensor:
        ids_TK = self._ids.setdefault(index, own_TK.clone())
        if ids_TK.shape != own_TK.shape:
            raise ValueError(
                f"{self.blocks[index].name} got {len(ids_TK)} tokens and then {len(own_TK)}; "
                "loss_of must run each layer once, on the same batch every time"
            )
        return ids_TK

    def _run(self) -> float:
        with attached(self.blocks, self._steer):
            loss = self._loss()
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else kind_of(loss)
                raise TypeError(f"loss_of must return the loss, a tensor of one number; got {found}")
            if not loss.requires_grad:
                raise ValueError("the loss has no gradient: parity needs a parameter that trains")
            loss.backward()
        return loss.item()

    def whole(self, recipe: Recipe | None) -> tuple[dict[str, Deviation], float]:
        """Runs the whole model, and returns each gradient's deviation and the loss."""
        with _leaving_no_trace(self.model), with_recipe(self.experts, recipe):
            loss = self._run()
            pairs = {name: (each.grad, self._gradients[name]) for name, each in self.model.named_parameters()}
        return {n: deviation(a, b) for n, (a, b) in pairs.items() if a is not None or b is not None}, loss

    def _alone(self, experts: ExpertsModule, call: _Call) -> tuple[Tensor, dict[str, Tensor | None]]:
        """Runs one experts module alone, and returns its output and gradients."""
        names = inspect.signature(type(experts.owner).forward).parameters
        given = dict(zip([*names][1:], call.args, strict=False)) | call.kwargs
        inputs = {f"input {name}": each for name, each in given.items() if isinstance(each, Tensor)}
        leaves = inputs | dict(experts.outer.named_parameters())
        wanted = {name: each for name, each in leaves.items() if each.requires_grad}
        kind = next(iter(inputs.values())).device.type
        with torch.autocast(kind, call.autocast, enabled=call.autocast is not None):
            output = experts.outer(*call.args, **call.kwargs)
        if call.output_gradient is None:
            return output.detach(), {}
        gradients = torch.autograd.grad(output, [*wanted.values()], call.output_gradient, allow_unused=True)
        return output.detach(), dict(zip(wanted, gradients, strict=True))

    def _layer(self, experts: ExpertsModule, call: _Call) -> LayerParity:
        with on_reference(experts.outer):
            want, wanted = self._alone(experts, call)
        got, gradients = self._alone(experts, call)
        found = {name: deviation(gradients[name], wanted[name]) for name in wanted}
        dtypes = [t.dtype for t in (want, *experts.owner.parameters()) if t.is_floating_point()]
        noise = expected_noise(experts.recipe, call.autocast or max(dtypes, key=lambda t: torch.finfo(t).eps))
        bounds = {"output": MARGIN * noise.output} | dict.fromkeys(found, MARGIN * noise.gradient)
        deviations = {"output": deviation(got, want)} | found
        return LayerParity(experts.name, experts.recipe.name, deviations, bounds)

    def compare(self, recipe: Recipe | None) -> ParityReport:
        whole, loss = self.whole(recipe)
        with _leaving_no_trace(self.model), with_recipe(self.experts, recipe):
            layers = [self._layer(each, self._calls[each]) for each in self.experts if each in self._calls]
        return ParityReport(
            tuple(layers), {name: each.error for name, each in whole.items()}, loss, self.loss
        )


def parity(
    model: _Model, loss_of: Callable[[_Model], Tensor], recipe: str | PathLike[str] | Recipe | None = None
) -> ParityReport:
    """Compare the loss and every gradient with the looped reference's, at the same weights and routing.

    `loss_of(model)` runs one forward pass, on the same batch each time, and returns the loss. `recipe` is for
    all the experts that moe_gg runs; None leaves each its own. The model is left as it was found.
    """
    loaded = None if recipe is None else Recipe.load(recipe)
    return Reference(model, loss_of).compare(loaded)
