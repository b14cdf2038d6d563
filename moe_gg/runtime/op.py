"""The one way to call into the kernels: as a fallback, through Inductor, as a registered op, or directly."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_gg.runtime import launch_cache
from moe_gg.runtime.crossing import Flat, Floats, Integers, flatten, unflatten
from moe_gg.runtime.launch import listener
from moe_gg.runtime.tensors import PLAIN, Handover, is_tracing
from moe_gg.runtime.torch_private import with_dynamo_config

Function = Callable[..., Any]
_SCHEMA = "(str text, Tensor[] tensors, SymInt[]? integers, float[]? floats{}) -> Tensor{}"


class Op:
    """Runs `kernel(*args)` or, by the backend, `fallback(*args)`, which defaults to the same function.

    Arguments are tensors, numbers, strings, recipes and such, in tuples and in records that `crosses` marks.
    The result is one tensor if the kernel is annotated so, and otherwise a list of tensors and Nones.

    fake: gives the result's layout. Without it nothing is registered, and a trace follows the fallback.
    updates: the place of an argument that the kernel writes to.
    flops: from `args` to their matrix work, for `FlopCounterMode`.
    gradients: from `args`, the results' gradients and which tensors need one, to those tensors' gradients.
    waits: whether it reads the device's values on the host, so that a CUDA graph must leave it out.
    prepare: from `args` to those that the kernel gets. No trace sees it.
    around: runs the registered op, given a function that calls the kernel, and `args`.
    """

    def __init__(
        self,
        kernel: Function,
        fallback: Function | None = None,
        *,
        prepare: Function | None = None,
        around: Function = lambda run, *args: run(*args),
        fake: Function | None = None,
        updates: int | None = None,
        flops: Function | None = None,
        gradients: Function | None = None,
        waits: bool = False,
    ) -> None:
        self.kernel, self.fallback = kernel, fallback or kernel
        self.updates, self.gradients, self.prepare, self.around = updates, gradients, prepare, around
        self._single = kernel.__annotations__.get("return") is Tensor
        self._compiled: Function | None = None
        self._op = None if fake is None else self._register(fake, flops, waits)

    def __call__(self, backend: str, *args: object, dispatched: bool = False) -> Any:
        """In eager mode the kernels skip the dispatcher, whose time would show on a small batch."""
        if self.prepare is not None and (dispatched or not is_tracing()):
            args = self.prepare(*args)
        if backend != "triton":
            return (self._by_inductor() if backend == "inductor" else self.fallback)(*args)
        if not dispatched and (self.gradients or is_tracing()):
            return self.registered(*args)
        if listener.on_launch is not None:  # part of a call that is being recorded
            return self.kernel(*args)
        kind: list[object] = [self.kernel]
        inputs: list[Tensor] = []
        launch_cache.collect(args, kind, inputs)
        if type(inputs[0]) not in PLAIN and not dispatched:
            return self.registered(*args)
        device = inputs[0].device
        if device.index is not None and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(backend, *args, dispatched=True)
        addresses = [t.data_ptr() for t in inputs]
        found = launch_cache.find(kind, inputs, addresses, device)
        if found is not None and found.recorded:
            for each in args:
                if type(each) is Handover:
                    each.clear()
            return found.launch(inputs, addresses)
        del inputs
        if found is None:
            return self.kernel(*args)
        with found:
            results = self.kernel(*args)
        found.finish(results)
        return results

    def _by_inductor(self) -> Function:
        if torch.compiler.is_compiling():
            return self.fallback
        if self._compiled is None:  # every layer shares it, and under fullgraph the usual limit is an error
            self._compiled = with_dynamo_config(
                torch.compile(self.fallback, fullgraph=True), recompile_limit=256
            )
        return self._compiled

    def registered(self, *args: object) -> Any:
        """Calls the kernel through the dispatcher, where a trace sees it as one op."""
        if self._op is None:
            return self.fallback(*args)
        flat, at = Flat([], [], [], []), self.updates
        flatten(args if at is None else args[:at] + args[at + 1 :], flat)
        updated = () if at is None else (args[at],)
        text = "\t".join(flat.entries)
        results = self._op(text, flat.tensors, flat.integers or None, flat.floats or None, *updated)
        return results if self._single else [None if t.dtype == torch.bool else t for t in results]

    def _register(self, fake: Function, flops: Function | None, waits: bool) -> Function:
        def flat(function: Function) -> Function:
            def call(
                text: str, tensors: list[Tensor], integers: Integers, floats: Floats, *updated: object
            ) -> object:
                args = [*unflatten(text, tensors, integers, floats)]
                args[self.updates or 0 : self.updates or 0] = updated
                results = function(*args)
                if self._single:
                    return results
                return [tensors[0].new_empty(0, dtype=torch.bool) if t is None else t for t in results]

            return call

        def save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
            ctx.save_for_backward(*inputs[1])
            ctx.text, ctx.numbers = inputs[0], inputs[2:]

        def backward(ctx: Any, d_results: object) -> tuple[object, ...]:
            assert self.gradients is not None
            args = unflatten(ctx.text, ctx.saved_tensors, *ctx.numbers)
            return None, [*self.gradients(args, d_results, ctx.needs_input_grad[1])], None, None

        name = f"moe_gg::{self.kernel.__name__.lstrip('_')}"
        updates = () if self.updates is None else ("updated",)
        schema = _SCHEMA.format(", Tensor(a!)? updated" * len(updates), "" if self._single else "[]")
        direct = flat(partial(self.around, partial(self, "triton", dispatched=True)))
        tags = [torch.Tag.needs_exact_strides] + [torch.Tag.cudagraph_unsafe] * waits
        op = torch.library.custom_op(name, direct, mutates_args=updates, schema=schema, tags=tags)
        op.register_fake(flat(fake))
        if flops:
            count = register_flop_formula(getattr(torch.ops.moe_gg, name.split("::")[1]), get_raw=True)
            count(lambda *flat, out_val: flops(*unflatten(*flat)))
        if self.gradients:
            op.register_autograd(backward, setup_context=save)
        return op
