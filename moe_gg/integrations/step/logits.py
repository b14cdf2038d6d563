"""Logits that are computed only if something reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.integrations.step.nests import map_tensors
from moe_gg.runtime.torch_private import version_of

Adjustments = tuple[tuple[str, tuple[float, ...]], ...]  # each a method of Tensor, with its arguments

# What models do to their logits, and what accelerate and DDP do to a model's outputs.
_POINTWISE = {"div", "mul", "tanh", "float", "clone"}
_SIZES = {"shape", "size", "dim", "ndim", "numel"}
_METADATA = _SIZES | {"dtype", "is_floating_point", "device", "is_cuda", "layout", "requires_grad", "grad_fn"}


def adjusted(logits: Tensor, adjustments: Adjustments) -> tuple[Tensor, Tensor | float]:
    """Return the logits after the adjustments, and their derivative by those before."""
    slope: Tensor | float = 1.0
    for name, arguments in adjustments:
        logits = getattr(logits, name)(*arguments)
        if name == "tanh":
            slope = slope * (1 - logits.float().square())
        elif arguments:
            slope = slope * (arguments[0] if name == "mul" else 1 / arguments[0])
    return logits, slope


class Head(NamedTuple):
    """What the logits are made from, in the dtype of their GEMM."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    adjustments: Adjustments = ()

    def logits(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            return adjusted(F.linear(self.hidden, self.weight, self.bias), self.adjustments)[0]


class _StandIn(torch.autograd.Function):
    """One NaN with the logits' shape and their place in the graph, for a Function that is given them."""

    @staticmethod
    def forward(
        ctx: Any, adjustments: Adjustments, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.adjustments = adjustments
        ctx.save_for_backward(hidden, weight, bias)
        ctx.set_materialize_grads(False)
        return adjusted(hidden.new_full((1,), torch.nan), adjustments)[0].expand(
            *hidden.shape[:-1], len(weight)
        )

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_logits is None:
            return None, None, None, None
        hidden, weight, bias = ctx.saved_tensors
        slope = adjusted(F.linear(hidden, weight, bias), ctx.adjustments)[1]
        d_TV = (d_logits * slope).flatten(0, -2).to(weight.dtype)
        d_hidden, d_weight = (d_TV @ weight).view_as(hidden), d_TV.T @ hidden.flatten(0, -2)
        return None, d_hidden, d_weight, None if bias is None else d_TV.sum(0)


class DeferredLogits(Tensor):
    """Answers for the logits' shape and notes pointwise steps. Any other use computes them, once."""

    head: Head
    stand_in: Tensor
    computed: Tensor | None
    hooks: list[Callable[..., object]]
    weight_version: int

    @staticmethod
    def of(head: Head, differentiable: bool, weight_version: int) -> "DeferredLogits":
        with torch.set_grad_enabled(differentiable):
            stand_in = _StandIn.apply(head.adjustments, head.hidden, head.weight, head.bias)
            made = stand_in.as_subclass(DeferredLogits)
        vars(made).update(
            head=head, stand_in=stand_in, computed=None, hooks=[], weight_version=weight_version
        )
        return made

    def evaluate(self) -> Tensor:
        """Return the values, and keep none: below autograd they would have no gradient."""
        if self.computed is not None:
            return self.computed
        if version_of(self.head.weight) != self.weight_version:
            raise RuntimeError(
                "the output head has changed since these logits were returned: read them earlier"
            )
        return self.head.logits()

    def compute(self) -> Tensor:
        if self.computed is None:
            with torch.set_grad_enabled(self.stand_in.requires_grad):
                self.computed = self.evaluate()
            for hook in self.hooks:
                self.computed.register_hook(hook)
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if args and isinstance(first := args[0], cls) and first.computed is None and not kwargs:
            if name in _METADATA:
                return func(first.stand_in, *args[1:])
            if name == "register_hook":  # FSDP hooks every output
                first.hooks.append(args[1])
                return first.stand_in.register_hook(args[1])
            if name in _POINTWISE and all(isinstance(each, int | float) for each in args[1:]):
                head = first.head._replace(adjustments=(*first.head.adjustments, (name, tuple(args[1:]))))
                return cls.of(head, first.stand_in.requires_grad, first.weight_version)
        args, kwargs = map_tensors(lambda t: t.compute() if isinstance(t, cls) else t, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Give the values to calls that skip `__torch_function__`, such as `torch.tensor` and `vmap`."""
        args, kwargs = map_tensors(lambda t: t.evaluate() if isinstance(t, cls) else t, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)
