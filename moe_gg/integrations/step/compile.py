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

from moe_gg.integrations.step import loss, trainer, walks
from moe_gg.integrations.step.report import CompileReport
from moe_gg.integrations.step.step import Settings, Step
from moe_gg.integrations.step.survey import Survey
from moe_gg.integrations.swap.state import state_of
from moe_gg.layers.modules import check_model, foreign_forward, is_transformers_model, listen, wrap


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
    outer: list[Any] = [each for each in model.modules() if is_transformers_model(each)]
    headed = next((each for each in outer if _is_head_of(each, backbone)), None)
    step = _Step(settings, _report(backbone, headed, settings), type(backbone), headed and type(headed))
    for each in filter(None, (backbone, headed)):
        vars(each)["moe_gg_step"] = step
    return step.report


def _is_head_of(model: Any, backbone: nn.Module) -> bool:
    return model is not backbone and backbone in model.modules() and model.get_output_embeddings() is not None


def _find_decoder(model: nn.Module) -> tuple[nn.Module, str]:
    """Return the innermost transformers model with swapped layers, and the name of their list in it."""
    check_model(model)
    for backbone in reversed([*filter(is_transformers_model, model.modules())]):
        for name, each in backbone.named_modules():
            if isinstance(each, nn.ModuleList) and any(map(state_of, each.modules())):
                return backbone, name
    raise ValueError(
        f"{type(model).__name__} is not a transformers model with swapped experts. Call moe_gg.swap(model) "
        "first, or use torch.compile on a model of your own"
    )


def _report(backbone: nn.Module, headed: nn.Module | None, settings: Settings) -> CompileReport:
    """Say what the steps are expected to do. They correct it as they run."""
    report, fixed = CompileReport(), settings.checkpointing
    Survey(backbone, settings.stack, trains=False).fill_in(report)
    if headed is None:
        report.loss = loss.summary("the model has no output head")
    elif foreign_forward(headed):  # it may hold the class's forward from before `compile`
        report.loss = loss.summary("another library has wrapped the model's forward. Compile before it does")
    else:
        report.loss = loss.summary(loss.obstacle(headed))
    report.checkpointing = "as many layers as memory needs" if fixed == "auto" else f"{fixed:d} layers"
    report.cuda_graphs = (
        "once a shape recurs, where they gain" if settings.cuda_graphs else "none, as was asked"
    )
    return report


class _Step(Step):
    """A step whose classes are wrapped, also in a process that opens a pickle. A copy starts afresh."""

    def __init__(
        self, settings: Settings, report: CompileReport, backbone: type, headed: type | None
    ) -> None:
        super().__init__(settings, report)
        self.classes = backbone, headed
        listen(_refuse_data_parallel)
        _wrap(backbone, Step.backbone, train=walks.train)
        if headed is not None:
            _wrap(headed, Step.with_head, num_parameters=walks.num_parameters, parameters=walks.parameters)

    def examine(self, backbone: nn.Module) -> Survey:
        """peft and `Trainer` may be imported after `compile`, and are never imported for it."""
        if peft := sys.modules.get("peft"):
            _wrap_once(peft.PeftModel, parameters=walks.parameters)
        if module := sys.modules.get("transformers.trainer"):
            _wrap_once(module.Trainer, training_step=trainer.training_step)
        return super().examine(backbone)

    def __reduce__(self) -> tuple[object, ...]:
        return _Step, (self.settings, self.report, *self.classes)


_wrap_once = cache(wrap)


def _refuse_data_parallel(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Its threads would share one step, and undo each other's changes to the config."""
    if isinstance(parent, nn.DataParallel) and any("moe_gg_step" in vars(each) for each in child.modules()):
        raise ValueError(
            "a compiled model cannot run in nn.DataParallel, which Trainer uses if it sees several GPUs. "
            "Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
        )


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
