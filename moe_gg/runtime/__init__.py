"""How a kernel gets called. Without Triton the kernels' files still import, with stand-ins from here."""

from typing import TYPE_CHECKING, Any, Self

# Triton has no type annotations.
TritonKernel = Any  # a `jit` function, or a compiled variant of one
Descriptor = Any  # a TMA descriptor


class _Missing:
    """Stands for `triton` and `triton.language`: any attribute is itself, any decorator the identity."""

    def __getattr__(self, name: str) -> Self:
        return self

    def __call__(self, value: object = None, **options: object) -> object:
        return self if value is None else value


if TYPE_CHECKING:
    triton: Any
    tl: Any
else:
    try:
        import triton
        import triton.language as tl
    except ImportError:
        triton = tl = _Missing()

HAS_TRITON = not isinstance(triton, _Missing)
INTERPRETING = HAS_TRITON and bool(triton.knobs.runtime.interpret)
