"""Skip the walks over every module that `Trainer` makes in each step, while the device waits.

With peft, Qwen3-30B-A3B has 3,500 modules. A snapshot shows that none has changed sooner than a walk does.
"""

from collections.abc import Callable

from torch import nn

from moe_gg.integrations.step.snapshot import Snapshot


def _unchanged(model: nn.Module) -> Snapshot | None:
    snapshot = getattr(vars(model).get("moe_gg_step"), "snapshot", None)
    return snapshot if snapshot is not None and snapshot.holds() else None


def train(stock: Callable[..., nn.Module], backbone: nn.Module, mode: bool = True) -> nn.Module:
    """Return at once if every module is in training mode already."""
    snapshot = _unchanged(backbone) if mode is True else None
    return backbone if snapshot is not None and snapshot.training else stock(backbone, mode)


def num_parameters(stock: Callable[..., int], model: nn.Module, *args: bool, **kwargs: bool) -> int:
    """Count once. The snapshot covers the backbone, so the count is kept by the parameters outside it."""
    if (snapshot := _unchanged(model)) is None:
        return stock(model, *args, **kwargs)
    outside = model.named_modules(set(snapshot.root))
    sizes = [(id(p), p.shape, p.requires_grad) for _, each in outside for p in each.parameters(False)]
    key = args, *kwargs.items(), *sizes
    if key not in snapshot.counts:
        snapshot.counts[key] = stock(model, *args, **kwargs)
    return snapshot.counts[key]
