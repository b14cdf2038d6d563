"""Make the training steps of a swapped transformers model fast.

The model's own forward stays in charge. Its class's `forward` is wrapped, which keeps the signature that
`Trainer`, peft and accelerate read. Everything else is changed only for the length of a call.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import nn

from moe_gg.integrations.step import attention, layers, loss, trainer, walks
from moe_gg.integrations.step.report import CompileReport
from moe_gg.integrations.step.snapshot import Snapshot
from moe_gg.integrations.step.step import Settings, Step
from moe_gg.integrations.swap.state import state_of
from moe_gg.layers.modules import check_model, wrap


def compile(
    model: nn.Module,
    *,
    checkpointing: bool | int | Literal["auto"] = "auto",
    cuda_graphs: bool | Literal["auto"] = "auto",
    **options: Any,
) -> CompileReport:
    """Speed up a swapped transformers model's steps, in place, before or after `get_peft_model`.

    checkpointing: "auto" checkpoints only as many layers as memory needs. True, False or a number of layers
        says how many. Layers that transformers has been asked to checkpoint always are.
    cuda_graphs: "auto" captures a step where the host would set the pace, and True wherever it can.
    options: go to `torch.compile`.
    """
    backbone, name = _find_decoder(model)
    stack: Any = backbone.get_submodule(name)
    if checkpointing != "auto" and not (isinstance(checkpointing, int) and 0 <= checkpointing <= len(stack)):
        raise ValueError(
            f'checkpointing must be "auto", True, False or 0 to {len(stack)} layers; got {checkpointing!r}'
        )
    if cuda_graphs != "auto" and not isinstance(cuda_graphs, bool):
        raise ValueError(f'cuda_graphs must be "auto", True or False; got {cuda_graphs!r}')
    if "reduce-overhead" in str(options.get("mode")) or options.get("mode") == "max-autotune":
        raise ValueError(
            f"mode={options['mode']!r} has CUDA graphs of its own: use cuda_graphs=, and a mode without them"
        )
    settings = Settings(name, len(stack) if checkpointing is True else checkpointing, cuda_graphs, options)
    outer: list[Any] = [each for each in model.modules() if _is_model(each) and backbone in each.modules()]
    headed = next((each for each in outer if each.get_output_embeddings() is not None), None)
    step = _Step(
        settings, _report(backbone, stack, headed, settings), type(backbone), headed and type(headed)
    )
    for each in filter(None, (backbone, headed)):
        vars(each)["moe_gg_step"] = step
    return step.report


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _find_decoder(model: nn.Module) -> tuple[nn.Module, str]:
    """Return the innermost transformers model with swapped layers, and the name of their list in it."""
    check_model(model)
    for backbone in reversed([*filter(_is_model, model.modules())]):
        for name, each in backbone.named_modules():
            if isinstance(each, nn.ModuleList) and any(map(state_of, each.modules())):
                return backbone, name
    raise ValueError(
        f"{type(model).__name__} is not a transformers model with swapped experts. Call moe_gg.swap(model) "
        "first, or use torch.compile on a model of your own"
    )


def _report(
    backbone: nn.Module, stack: nn.ModuleList, headed: nn.Module | None, settings: Settings
) -> CompileReport:
    found = layers.describe(backbone, stack)
    whole = [layer for layer in found if layer.blocks is None]
    compiled = f"{len(whole)} of {len(found)} compiled whole, in {len({each.kind for each in whole})} kinds"
    if len(whole) < len(found):
        compiled += "; the others are recurrent or wrapped, and only their MoE blocks are compiled"
    no_loss = loss.obstacle(headed) if headed else "the model has no output head"
    no_attention = attention.obstacle(backbone, stack)
    return CompileReport(
        compiled.replace(" 1 kinds", " 1 kind"),
        f"as stock: {no_loss}" if no_loss else "in chunks, with logits made only if they are read",
        f"as stock: {no_attention}" if no_attention else "with no dense mask, and with padding left out",
        "as many layers as memory needs"
        if settings.checkpointing == "auto"
        else f"{settings.checkpointing:d} layers",
        "once a shape recurs, where they gain" if settings.cuda_graphs else "none, as was asked",
    )


class _Step(Step):
    """A step whose classes are wrapped, also in a process that opens a pickle. A copy starts afresh."""

    def __init__(
        self, settings: Settings, report: CompileReport, backbone: type, headed: type | None
    ) -> None:
        super().__init__(settings, report)
        self.classes = backbone, headed
        _wrap(backbone, Step.backbone, train=walks.train)
        if headed is not None:
            _wrap(headed, Step.with_head, num_parameters=walks.num_parameters, parameters=walks.parameters)

    def examine(self, backbone: nn.Module) -> Snapshot:
        """peft and `Trainer` may be imported after `compile`, and are never imported for it."""
        if peft := sys.modules.get("peft"):
            _wrap_once(peft.PeftModel, parameters=walks.parameters)
        if module := sys.modules.get("transformers.trainer"):
            _wrap_once(module.Trainer, training_step=trainer.training_step)
        return super().examine(backbone)

    def __reduce__(self) -> tuple[object, ...]:
        return _Step, (self.settings, self.report, *self.classes)


_wrap_once = cache(wrap)


def _wrap(kind: Any, method: Callable[..., object], **others: Callable[..., object]) -> None:
    if not hasattr(kind.forward, "moe_gg_step"):
        wrap(kind, forward=partial(_forward, method), **others)
        kind.forward.moe_gg_step = True


@cache
def _names(forward: Callable[..., object]) -> list[str]:
    return [*inspect.signature(forward).parameters][1:]


def _forward(
    method: Callable[..., object],
    stock: Callable[..., object],
    model: nn.Module,
    *args: object,
    **kwargs: object,
) -> object:
    if torch.compiler.is_compiling() or (step := vars(model).get("moe_gg_step")) is None:
        return stock(model, *args, **kwargs)
    return method(step, partial(stock, model), model, dict(zip(_names(stock), args, strict=False)) | kwargs)
