"""Write down what a layer's step launches on GPUs that are not there: record_launches.py FOLDER

Each recipe gets a file. It lists the plain step's kernels, with their grids and constants, and then what each
variation launches (+) in place of those (-). Nothing is compiled or run.
"""

import difflib
import os
import sys
import traceback
import types
from dataclasses import replace
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)
os.environ.pop("MOE_GG_GLUON", None)

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
from pretend import GPUS, pretend

import moe_gg
from moe_gg.recipe import PRESETS

PACKAGE = os.path.dirname(moe_gg.__file__)
# What `pair_up` looks for in a compiled kernel.
BARRIERS = "".join(f"mbarrier.init @global_smem, i32 {at}\n" for at in range(0, 80, 8))
VARIATIONS = {
    "frozen experts": {"frozen": True},
    "weights stored in fp8_128x128": {"stored": "fp8_128x128"},
    "weights stored in mxfp4": {"stored": "mxfp4"},
    "fp32 weights under autocast": {"dtype": torch.float32},
    "biases": {"bias": True},
    "wide experts": {"hidden_dim": 1536},
    "many rows": {"tokens": 1100},
    "odd widths": {"dim": 200, "hidden_dim": 72},
    "one token, no gradients": {"tokens": 1},
}
FLAGS = {"tokens_ptr": "gathers", "source": "gathers", "pair": "multicasts"}
launches, depths = [], []


class Compiled:
    asm, metadata = {"llir": BARRIERS}, types.SimpleNamespace(num_warps=4, shared=0)


def _cast(spec):
    if spec.then:
        return f"{_cast(replace(spec, then=None))}>{_cast(spec.then)}"
    extras = [name for name in ("stochastic", "decoded", "hadamard") if getattr(spec, name)]
    return "+".join([f"{spec.bits}bit:{spec.rule}:{spec.block_rows}x{spec.span or spec.peaks}", *extras])


def _coding(coding):
    extras = [name for name in ("crosswise", "factors", "in_words", "mask_k") if getattr(coding, name)]
    blocks = f":{coding.scale}:{coding.scale_outer}x{coding.scale_k}" * (coding.scale != "none")
    return "+".join([coding.element + blocks, *extras])


SHORT = {
    "Activation": lambda activation: activation.function,
    "Spec": _cast,
    "Coding": _coding,
    "Gradient": lambda how: f"{how.dtype}" + "+transposed" * how.transposed + "+adds" * how.adds,
    "WeightCast": lambda cast: "weight" + "+transposed" * cast.transposed + "+pow2" * cast.pow2,
    "Kept": lambda kept: "+".join(name for name, value in vars(kept).items() if value) or "cast",
    "Tile": lambda tile: f"{tile.rows}x{tile.columns}",
    "Tiling": lambda tiles: f"{tiles.m}x{tiles.n}x{tiles.k}/{tiles.levels}",
    "_Method": lambda method: f"{method.route}:{method.dtype}",
}


def show(value):
    return SHORT.get(type(value).__name__, lambda value: getattr(value, "__name__", value))(value)


def describe(kernel, grid, args, options):
    given = dict(zip(kernel.arg_names, args, strict=False)) | options
    names = [parameter.name for parameter in kernel.params if parameter.is_constexpr]
    names += ["num_warps", "num_stages", "maxnreg"]
    constants = [f"{name.removeprefix('num_')}={show(given[name])}" for name in names if given.get(name)]
    flags = [flag for name, flag in FLAGS.items() if given.get(name) is not None]
    return " ".join(["gluon." * kernel.is_gluon() + kernel.__name__, str([*grid]), *flags, *constants])


def record(kernel, *args, grid, warmup, **options):
    if warmup:
        return Compiled()
    launches.append(describe(kernel, grid, args, options))
    frames = traceback.walk_stack(sys._getframe())
    depths.append(sum(frame.f_code.co_filename.startswith(PACKAGE) for frame, _ in frames))


def step(
    recipe, tokens=300, dim=256, hidden_dim=128, dtype=torch.bfloat16, frozen=False, stored=None, **options
):
    layer = moe_gg.MoE(dim, hidden_dim, 4, 2, recipe=recipe, backend="triton", dtype=dtype, **options)
    layer.experts.requires_grad_(not frozen)
    if stored:
        weights = [moe_gg.quantize(w, stored, backend="torch") for w in layer.experts.weights()[:2]]
        layer.experts.weights = lambda: (*weights, None, None)
    x = torch.zeros(tokens, dim, dtype=dtype, requires_grad=True)
    launches.clear()
    with torch.autocast("cpu", enabled=dtype == torch.float32), torch.set_grad_enabled(tokens > 1):
        out = layer(x)
    if out.requires_grad:
        launches.append("backward")
        out.backward(torch.zeros_like(out))
    return [*launches]


def by_gpu(title, lines_of):
    """GPUs that launch the same share a section."""
    sections = {}
    for capability in GPUS:
        pretend(capability, record)
        sections.setdefault("\n".join(lines_of(capability)) or "the same", []).append(f"sm_{capability}")
    return [f"# {title}: {', '.join(gpus)}\n{text}\n" for text, gpus in sections.items()]


def page(recipe):
    plain = {}
    sections = by_gpu("plain", lambda capability: plain.setdefault(capability, step(recipe)))
    for title, options in VARIATIONS.items():

        def changes(capability, options=options):
            lines = [*difflib.unified_diff(plain[capability], step(recipe, **options), n=0, lineterm="")]
            return [line.split(" [")[0] if line[0] == "-" else line for line in lines[2:] if line[0] != "@"]

        sections += by_gpu(title, changes)
    return "\n".join(sections)


if __name__ == "__main__":
    for recipe in PRESETS:
        Path(sys.argv[1], f"{recipe}.txt").write_text(page(recipe), encoding="utf-8")
    print(f"frames of the package above the deepest launch: {max(depths)}")
