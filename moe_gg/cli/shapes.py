"""The shapes of MoE layers that the command line knows by name."""

import argparse
from typing import NamedTuple


class Shape(NamedTuple):
    tokens: int
    dim: int
    hidden_dim: int
    experts: int
    top_k: int

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def flops(self) -> int:
        """The FLOPs of the six GEMMs in a SwiGLU layer's forward and backward."""
        return 18 * self.rows * self.dim * self.hidden_dim

    def __str__(self) -> str:
        return next((name for name, shape in SHAPES.items() if shape == self), ",".join(map(str, self)))


SHAPES = {
    "fine": Shape(24576, 1536, 256, 128, 8),
    "qwen3": Shape(16384, 2048, 768, 128, 8),
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "dsv3": Shape(16384, 7168, 2048, 32, 4),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "gpt-oss": Shape(16384, 2880, 2880, 32, 4),
    "small": Shape(512, 2048, 768, 128, 8),
}
SHAPE_HELP = f"{', '.join(SHAPES)}, or tokens,dim,hidden_dim,experts,top_k"
LARGEST = Shape(tokens=2**40, dim=2**24, hidden_dim=2**24, experts=2**24, top_k=2**12)


def parse_shape(text: str) -> Shape:
    if text.lower() in SHAPES:
        return SHAPES[text.lower()]
    try:
        shape = Shape(*map(int, text.split(",")))
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape: give {SHAPE_HELP}") from None
    if min(shape) < 1 or shape.top_k > shape.experts:
        raise argparse.ArgumentTypeError(f"{text!r}: sizes must be positive, and top_k at most experts")
    for name, size, most in zip(Shape._fields, shape, LARGEST, strict=True):
        if size > most:
            raise argparse.ArgumentTypeError(f"{text!r}: {name} can be {most} at most")
    return shape
