"""The operator benchmarks: each operator beside what one would use without it."""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import moe_gg
from moe_gg import reference
from moe_gg.cli.arguments import backend_on
from moe_gg.cli.bench import timing
from moe_gg.cli.bench.timing import Row
from moe_gg.cli.shapes import SHAPES, Shape
from moe_gg.layers.checks import Weight
from moe_gg.runtime.target import grouped_mm_waits
from moe_gg.runtime.torch_private import grouped_mm

Results = Callable[[], Sequence[Weight]]
_Result = TypeVar("_Result")


class Case(NamedTuple):
    ours: Results
    want: Results
    peer_name: str
    peer: timing.Workload
    flops: int = 0
    replay: bool = False  # so short that the host may set the pace: also time both from CUDA graphs


def _normal(device: torch.device, *size: int) -> Tensor:
    return torch.randn(size, device=device, dtype=torch.bfloat16)


def _up_projection(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor, Tensor, int]:
    """Rows, weights, the ends of a uniformly random routing, and the GEMM's FLOPs."""
    ids = torch.rand(shape.tokens, shape.experts, device=device).topk(shape.top_k).indices
    ends = ids.flatten().bincount(minlength=shape.experts).cumsum(0).int()
    x = _normal(device, shape.rows, shape.dim)
    w = _normal(device, shape.experts, 2 * shape.hidden_dim, shape.dim)
    return x, w, ends, 2 * shape.rows * w[0].numel()


def grouped_gemm(shape: Shape, device: torch.device, backend: str) -> Case:
    """Times forward plus backward of the up projection."""
    x, w, ends, flops = _up_projection(shape, device)
    leaves, dy = (x.requires_grad_(), w.requires_grad_()), _normal(device, len(x), w.shape[1])

    def step(forward: Callable[..., Tensor], **options: object) -> Results:
        return lambda: [(y := forward(x, w, **options)).detach(), *torch.autograd.grad(y, leaves, dy)]

    ours = step(moe_gg.grouped_gemm, ends=ends, backend=backend)
    want = step(reference.grouped_gemm, ends=ends)
    return Case(ours, want, "torch._grouped_mm", step(lambda x, w: grouped_mm(x, w.mT, ends)), 3 * flops)


def static(shape: None, device: torch.device, backend: str) -> Case:
    """Multiplies 64 pairs of matrices, each size a random multiple of 64 up to 1024; smaller on a CPU."""
    draw, unit = random.Random(0), 64 if device.type == "cuda" else 2
    sizes = [[unit * draw.randint(1, 16) for _ in "mnk"] for _ in range(64)]
    xs, ws = [_normal(device, m, k) for m, _, k in sizes], [_normal(device, n, k) for _, n, k in sizes]
    pairs = [(x, w.T) for x, w in zip(xs, ws, strict=True)]
    ours = partial(moe_gg.grouped_gemm_static, xs, ws, backend=backend)
    want, flops = partial(reference.grouped_gemm_static, xs, ws), sum(2 * m * n * k for m, n, k in sizes)
    return Case(ours, want, "a loop of torch.mm", lambda: [torch.mm(x, w) for x, w in pairs], flops)


def dynamic(shape: Shape, device: torch.device, backend: str) -> Case:
    """Times the up projection, with room for twice an expert's mean number of rows."""
    _, w, ends, flops = _up_projection(shape, device)
    x = _normal(device, shape.experts, -(-2 * shape.rows // shape.experts), shape.dim)
    valid_rows = ends.diff(prepend=ends.new_zeros(1)).clamp(max=x.shape[1])
    return Case(
        lambda: [moe_gg.grouped_gemm_dynamic(x, w, valid_rows, backend=backend)],
        lambda: [reference.grouped_gemm_dynamic(x, w, valid_rows)],
        "torch.bmm, padded",
        lambda: torch.bmm(x, w.mT),
        flops,
    )


def jagged(shape: None, device: torch.device, backend: str) -> Case:
    """Reads about a GiB: 4096 segments of 0 to 512 rows, 4 heads of 128; 8 segments on a CPU."""
    segments, length, heads, width = 4096 if device.type == "cuda" else 8, 512, 4, 128
    offsets = torch.nn.functional.pad(torch.randint(length + 1, (segments,), device=device), (1, 0)).cumsum(0)
    v, a = _normal(device, segments * heads, length), _normal(device, int(offsets[-1]), heads * width)
    return Case(
        lambda: [moe_gg.batched_dense_vec_jagged_2d_mul(v, a, offsets, backend=backend)],
        lambda: [reference.batched_dense_vec_jagged_2d_mul(v, a, offsets)],
        "its values at copy speed",
        timing.copy(device, a.nbytes),
    )


def mxfp8_cast(shape: None, device: torch.device, backend: str) -> Case:
    """Casts 16384 x 8192 along both axes; 128 x 64 on a CPU. A single cast moves 3 bytes an element."""
    x = _normal(device, 16384, 8192) if device.type == "cuda" else _normal(device, 128, 64)
    return Case(
        partial(moe_gg.quantize_both, x, "mxfp8", backend=backend),
        lambda: [moe_gg.quantize(x, "mxfp8", axis=axis, backend="torch") for axis in (-1, 0)],
        "two casts at copy speed",
        timing.copy(device, 6 * x.numel()),
    )


def mxfp4_weights(shape: Shape, device: torch.device, backend: str) -> Case:
    """Multiplies bf16 rows by the up projection's weights, which are cast beforehand."""
    x, w, ends, flops = _up_projection(shape, device)
    packed = moe_gg.quantize(w, "mxfp4")
    return Case(
        lambda: [moe_gg.scaled_grouped_gemm(x, packed, ends=ends, backend=backend)],
        lambda: [reference.grouped_gemm(x, packed.dequantize(x.dtype), ends=ends)],
        "torch._grouped_mm, bf16",
        lambda: grouped_mm(x, w.mT, ends),
        flops,
        replay=not grouped_mm_waits(device),
    )


# Each benchmark, with the shapes that it takes by default; None where it has a size of its own.
OPERATORS: dict[str, tuple[Callable[..., Case], list[Shape] | None]] = {
    "grouped_gemm": (grouped_gemm, list(SHAPES.values())),
    "static": (static, None),
    "dynamic": (dynamic, [SHAPES["qwen3"]]),
    "jagged": (jagged, None),
    "mxfp8_cast": (mxfp8_cast, None),
    "mxfp4_weights": (mxfp4_weights, [SHAPES["small"]]),
}


def _captured(call: Callable[[], _Result]) -> Callable[[], _Result]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> _Result:
        graph.replay()
        return result

    return replay


def _decoded(results: Sequence[Weight]) -> list[Tensor]:
    return [t if isinstance(t, Tensor) else t.dequantize(torch.bfloat16) for t in results]


def measure(case: Case, device: torch.device, seconds: float) -> Row:
    names = (f"result {index}" for index in itertools.count())
    row = timing.judge(timing.relative_errors(names, _decoded(case.ours()), _decoded(case.want())), 0.01)
    if "failed" in row:
        return row
    ms, peer_ms = (timing.median_ms(call, device, seconds) for call in (case.ours, case.peer))
    rates = {"ms": ms, "tflops": case.flops / ms / 1e9 or None, "ratio": peer_ms / ms}
    return row | rates | {"against": case.peer_name, "against_ms": peer_ms}


def rows(shapes: list[Shape], args: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    for name, asked in itertools.product(args.operators or OPERATORS, args.backend):
        (make, usual), backend = OPERATORS[name], backend_on(device, asked)
        for shape in (shapes or usual) if usual else [None]:
            torch.manual_seed(0)
            case = make(shape, device, backend)
            label = {"contender": f"{name} {backend}", "shape": shape and str(shape)}
            yield label | measure(case, device, args.seconds)
            if case.replay and device.type == "cuda" and backend == "triton":
                peer = f"{case.peer_name}, both from CUDA graphs"
                case = case._replace(ours=_captured(case.ours), peer=_captured(case.peer), peer_name=peer)
                yield label | measure(case, device, args.seconds)
            del case  # before the next shape's tensors are made
