"""Warp-specialised main loops for Hopper, in Gluon."""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

from moe_gg.kernels.runtime import gpu, triton

# Gluon's interface moves between releases. CI compiles these kernels under each of them.
TRITON_RELEASES = ("3.6", "3.7", "3.8", "3.9")


def available(device: torch.device) -> bool:
    """Whether the Gluon kernels run there. MOE_GG_GLUON=0 asks for the plain ones."""
    return gpu(device).capability == 90 and os.environ.get("MOE_GG_GLUON") != "0" and _known_release()


def module(name: str, device: torch.device) -> ModuleType | None:
    """The file of that name in this folder, if its kernels run on the device."""
    return _import(name) if available(device) else None


@functools.cache
def _import(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


@functools.cache
def _known_release() -> bool:
    known = ".".join(triton.__version__.split(".")[:2]) in TRITON_RELEASES
    if not known:
        warnings.warn(
            f"moe_gg's fastest Hopper kernels need Triton {TRITON_RELEASES[0]} to {TRITON_RELEASES[-1]}, "
            f"and this is {triton.__version__}: using the plain Triton kernels, which are slower.",
            stacklevel=2,
        )
    return known
