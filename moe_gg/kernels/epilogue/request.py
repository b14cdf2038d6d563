"""Describes the epilogue that a caller asks of a GEMM, and its outputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import Quantized
from moe_gg.recipe import Cast


class Casts(NamedTuple):
    """The casts wanted of the results. A kernel makes those that it can fuse, and the caller the rest."""

    a: Cast | None = None  # along its rows in forward, and along its columns in backward
    dh_rows: Cast | None = None
    dh_columns: Cast | None = None
    decoded: bool = False
    keeps_a: bool = False  # whether the activation is also wanted as it is, for a LoRA


class Update(NamedTuple):
    """A LoRA's term `u[rows of g] @ b[g].T`, which a GEMM adds unscaled as extra steps of its main loop."""

    u: Tensor  # [R, r]
    b: Tensor  # [G, N, r]


class Epilogue(NamedTuple):
    """Says what follows a GEMM. With an activation the GEMM computes h or, if `h` is given, da."""

    dtype: torch.dtype
    bias: Tensor | None = None  # [G, N]
    activation: Activation | None = None
    keep: bool = True  # whether h is wanted beside its activation, or dh beside its casts
    casts: Casts = Casts()
    h: Tensor | None = None
    p: Tensor | None = None  # the router's weights, by slot
    update: Update | None = None

    @property
    def rank(self) -> int:
        return 0 if self.update is None else self.update.u.shape[1]

    def casts_by_tile(self, h_width: int) -> bool:
        """Whether there are casts, each needs only one tile, and no block mixes gate and up columns."""
        casts, activation = [cast for cast in self.casts[:3] if cast], self.activation
        if not casts or not activation or (activation.gated and (activation.interleaved or h_width % 256)):
            return False
        return all(cast.format.span in (32, 128) and not (cast.stochastic or cast.hadamard) for cast in casts)


class Outputs(NamedTuple):
    y: Any  # the GEMM's result, h or dh; None if it was not to be kept
    a: Any = None  # the activation, in backward times p; None if only its cast was to be kept
    dp: Any = None  # partial sums, by row
    dh_casts: tuple[Any, Any] | None = None  # along rows and along columns, if they were made
    a_cast: Quantized | None = None
