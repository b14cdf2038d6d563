"""Checks of arguments that the public functions share."""

import torch
from torch import Tensor

from moe_gg.formats import Quantized
from moe_gg.runtime.target import FLOATS, KERNEL_FLOATS
from moe_gg.runtime.tensors import is_readable, plain

Weight = Tensor | Quantized


def kind_of(given: object) -> str:
    """Names a tensor's dtype, or else the type, for a message. A NumPy array's dtype would look valid."""
    return str(given.dtype) if isinstance(given, Tensor) else type(given).__name__


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Returns the dtype that autocast would give x in `F.linear`, or None if it would leave x alone."""
    kind = x.device.type
    active = kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if active else None


def check_float(name: str, t: Tensor) -> None:
    if not isinstance(t, Tensor) or t.dtype not in FLOATS:
        raise TypeError(f"{name} must be a bf16, fp16, fp32 or fp64 tensor; got {kind_of(t)}")


def check_device(name: str, t: Weight, device: torch.device) -> None:
    if t.device != device:
        raise ValueError(f"{name} is on {t.device}, but x is on {device}")


def compute_dtype(x: Tensor, others: dict[str, Weight | None]) -> torch.dtype:
    """Returns autocast's dtype, or the one that x shares with the weights ("w...") and biases ("b...")."""
    check_float("x", x)
    autocast = autocast_dtype(x)
    for name, t in others.items():
        if t is None and name.startswith("b"):
            continue
        if t is None or not isinstance(t, Weight if name.startswith("w") else Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(t).__name__}")
        check_device(name, t, x.device)
        if isinstance(t, Tensor) and t.dtype != x.dtype and not (autocast and t.dtype in KERNEL_FLOATS):
            raise TypeError(f"{name} is {t.dtype}, but x is {x.dtype}; convert one, or use torch.autocast")
    return autocast or x.dtype


def expect(name: str, t: Weight | None, legend: str, *shape: int | None) -> None:
    """Checks t's shape. None in `shape` stands for any size."""
    if t is None:
        return
    if t.ndim != len(shape) or any(n is not None and n != m for n, m in zip(shape, t.shape, strict=True)):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} must be [{legend}], here [{wanted}]; got {list(t.shape)}")


def expect_weight(name: str, w: Weight, legend: str, *shape: int | None) -> None:
    if isinstance(w, Quantized):
        check_storage(name, w)
        if w.ends is not None or w.hadamard:
            raise ValueError(f"a quantised {name} must be cast without sizes, ends or a Hadamard transform")
    if 0 in w.shape:
        raise ValueError(f"{name} has an empty axis: its shape is {list(w.shape)}")
    expect(name, w, legend, *shape)


def indices(name: str, given: Tensor | None, device: torch.device) -> Tensor:
    if not isinstance(given, Tensor) or given.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor; got {kind_of(given)}")
    if given.device != device:
        raise ValueError(f"{name} is on {given.device}, but the data is on {device}")
    return plain(name, given)


def group_ends(sizes: Tensor | None, ends: Tensor | None, num_rows: int, device: torch.device) -> Tensor:
    """Checks the public `sizes=` or `ends=`, and returns the end row of each group.

    Values are checked on the CPU, where reading them is free. Elsewhere making the plan asserts them.
    """
    if (sizes is None) == (ends is None):
        raise ValueError("pass exactly one of sizes and ends")
    name = "ends" if sizes is None else "sizes"
    given = indices(name, ends if sizes is None else sizes, device)
    if given.ndim != 1 or given.shape[0] == 0:
        raise ValueError(f"{name} must have one entry per group; got shape {tuple(given.shape)}")
    if is_readable(given):
        if (given < 0).any() or (sizes is None and (given.diff() < 0).any()):
            rule = "start at 0 or above and never decrease" if sizes is None else "not be negative"
            raise ValueError(f"{name} must {rule}; got {given.tolist()}")
        if (covered := int(given[-1]) if sizes is None else sum(given.tolist())) > num_rows:
            raise ValueError(f"{name} cover {covered} rows, but there are only {num_rows}")
    return given if sizes is None else given.cumsum(0)


def check_storage(name: str, q: Quantized) -> None:
    """Refuses a tensor whose parts disagree with its shape and format: kernels would read out of bounds."""
    if q.ndim not in (2, 3):
        raise ValueError(f"{name} must have 2 or 3 axes; got shape {tuple(q.shape)}")
    q.check_parts(name, q.format.scale_dtype)
    G = q.ends.shape[0] if q.ends is not None else q.shape[0] if q.ndim == 3 else 1
    rows = q.shape[-2 if q.axis == -1 else -1]
    factor, shapes = q.global_scale, [(G,), (G, rows)] if q.ndim == 3 else [(G,)]
    if factor is not None and (factor.dtype != torch.float32 or tuple(factor.shape) not in ((1,), *shapes)):
        raise ValueError(
            f"{name}.global_scale must be torch.float32 {' or '.join(map(str, shapes))}; "
            f"got {factor.dtype} {tuple(factor.shape)}"
        )
    for part, t in ("global_scale", factor), ("ends", q.ends):
        if t is not None and t.device != q.device:
            raise ValueError(f"{name}.{part} is on {t.device}, but {name}.data is on {q.device}")
