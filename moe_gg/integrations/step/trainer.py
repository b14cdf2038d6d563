"""Let `Trainer` prepare the optimizer's step while the device runs the backward pass.

After each backward pass, `Trainer` asks whether the loss is finite. On the device, that question would wait
behind the whole pass. So the loss is copied to the host before the pass is launched, and the copy answers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_gg.integrations.step.nests import map_tensors
from moe_gg.layers.modules import attributes


class _CopiedLoss(Tensor):
    """A loss whose `torch.isnan` and `torch.isinf` come from a copy. Any other use sees the plain tensor."""

    plain: Tensor
    on_host: Tensor
    copied: Any  # the event after which `on_host` may be read

    @staticmethod
    def of(loss: Tensor) -> "_CopiedLoss":
        made, device = loss.as_subclass(_CopiedLoss), torch.get_device_module(loss.device)
        made.plain, made.on_host, made.copied = loss, loss.to("cpu", non_blocking=True), device.Event()
        made.copied.record(device.current_stream(loss.device))
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf) and args:
            args[0].copied.synchronize()
            return func(args[0].on_host)
        args, kwargs = map_tensors(lambda t: t.plain if isinstance(t, cls) else t, (args, kwargs or {}))
        return func(*args, **kwargs)


def training_step(stock: Callable[..., Tensor], trainer: Any, *args: object, **kwargs: object) -> Tensor:
    """Wraps `Trainer.training_step`. A model that is not compiled passes through."""
    if not (hasattr(trainer.model, "moe_gg_step") and trainer.args.logging_nan_inf_filter):
        return stock(trainer, *args, **kwargs)
    backward, copies = trainer.accelerator.backward, []

    def copy_first(loss: Tensor, **options: object) -> None:
        if type(loss) is Tensor and loss.device.type in ("cuda", "cpu"):
            copies.append(_CopiedLoss.of(loss.detach()))
        backward(loss, **options)

    with attributes(trainer.accelerator, backward=copy_first):
        loss = stock(trainer, *args, **kwargs)
    return next((each for each in copies if each.plain.is_set_to(loss)), loss)
