"""Predict from FLOPs and bytes when a low-precision recipe beats bf16. Needs no GPU."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from moe_gg.cli import cost_model as model
from moe_gg.cli.arguments import Gather, check_installed, check_writable
from moe_gg.cli.cost_model import GPUS, Dense, Setup
from moe_gg.cli.shapes import LARGEST, SHAPE_HELP, SHAPES, Shape, parse_shape
from moe_gg.recipe import OPERANDS, PRESETS, Recipe

_Curve = tuple[str, Callable[[int], float]]

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_LEAST, _MOST = 1e-9, 1e12  # of any rate or count: within these, no time overflows


def _parse_shape(text: str) -> Shape | Dense:
    sizes = [size.strip() for size in text.split(",")]
    if len(sizes) == 3 and all(size.isdecimal() and 0 < int(size) <= LARGEST.tokens for size in sizes):
        return Dense(*map(int, sizes))
    try:
        return parse_shape(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(
            f"{error}; a dense layer is M,K,N, each from 1 to {LARGEST.tokens}"
        ) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shape", nargs="?", default=SHAPES["qwen3"], type=_parse_shape, help=f"{SHAPE_HELP}; dense: M,K,N")
    add("--recipe", nargs="+", action="extend", help="preset names or TOML files (default: all presets)")
    add("--gpu", type=str.upper, default="H100", choices=list(GPUS))
    for name in "bf16", "fp8", "fp4":
        add(f"--{name}", type=float, metavar="TFLOPS", help=f"peak {name} rate, in place of the GPU's")
    add("--bandwidth", type=float, metavar="TB_S", help="peak memory bandwidth, in place of the GPU's")
    add("--flop-efficiency", type=float, metavar="X", help="share of the peak rates reached (default: 0.78)")
    add("--byte-efficiency", type=float, metavar="X", help="share of the bandwidth reached (default: 0.92)")
    add("--casts", default="separate", choices=["separate", "fused"])
    add("--accumulate", type=int, default=1, metavar="N", help="micro-batches that share the weights' casts")
    add("--ranks", type=int, nargs="+", action=Gather, default=[1], metavar="N", help="expert-parallel GPUs")
    add("--link", type=float, metavar="GB_S", help="what one GPU can send (default: 450)")
    add("--plot", type=Path, metavar="PATH", help="save the speed-up over tokens per expert (png, svg, pdf)")


def _setups(args: argparse.Namespace) -> list[Setup]:
    given = {name: getattr(args, name) for name in model.Gpu._fields if getattr(args, name) is not None}
    link = {} if args.link is None else {"link": args.link}
    if link and args.ranks == [1]:
        raise ValueError("--link does not apply to one GPU; pass --ranks too")
    for name, value in (given | link | {"accumulate": args.accumulate}).items():
        most = 1 if name.endswith("efficiency") else _MOST
        if not (_LEAST <= value <= most or value == 0 and name in ("fp8", "fp4")):
            limits = f"at least {_LEAST:g} and at most {most:g}"
            raise ValueError(f"--{name.replace('_', '-')} must be positive, {limits}; got {value}")
    gpu = GPUS[args.gpu]._replace(**given)
    if gpu.fp4 and not gpu.fp8:
        raise ValueError("a GPU with an fp4 rate needs an fp8 rate too: pass --fp4 0 as well")
    experts = 1 if isinstance(args.shape, Dense) else args.shape.experts
    for ranks in args.ranks:
        if ranks < 1 or experts % ranks:
            raise ValueError(f"--ranks must divide the number of experts, {experts}, but got {ranks}")
    return [Setup(gpu, args.casts == "fused", args.accumulate, ranks, **link) for ranks in args.ranks]


def _label(recipe: Recipe, setup: Setup) -> str:
    written = setup.gpu.runs(recipe)
    emulated = any(
        gemm and setup.gpu.emulates(gemm) for gemm in (getattr(written, name) for name in OPERANDS)
    )
    note = " (emulated)" if emulated else " (as fp8)" if written != recipe else ""
    return recipe.name + note + (f", {setup.ranks} GPUs" * (setup.ranks > 1))


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    print()
    for label, *cells in headings, *rows:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _casts(recipe: Recipe) -> bool:
    return bool(recipe.forward or recipe.dgrad or recipe.wgrad)


def _check_plot(path: Path, recipes: list[Recipe]) -> None:
    check_writable("--plot", path)
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}, got {path}")
    if not any(map(_casts, recipes)):
        raise ValueError("--plot needs a recipe that casts something")
    check_installed("--plot", "matplotlib", "plots")


def _plot(curves: list[_Curve], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    counts = sorted({round(2 ** (step / 8)) for step in range(8 * int(math.log2(model.MOST_TOKENS)) + 1)})
    for label, curve in curves:
        point = model.break_even(curve)
        label += f": pays from {point}" if point else ""
        (line,) = axes.plot(counts, [curve(count) for count in counts], label=label)
        if point:
            axes.plot(point, curve(point), "o", color=line.get_color())
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="tokens per expert", ylabel="predicted speed-up over bf16", title=title)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def run(args: argparse.Namespace) -> int:
    setups, recipes, shape = _setups(args), list(map(Recipe.load, args.recipe or PRESETS)), args.shape
    if args.plot:
        _check_plot(args.plot, recipes)
    gpu = setups[0].gpu
    name = "dense {},{},{}".format(*shape) if isinstance(shape, Dense) else str(shape)
    title = f"{name} on {args.gpu if gpu[:4] == GPUS[args.gpu][:4] else 'given rates'}, {args.casts} casts"
    print(f"{title}. A model, not a measurement: forward plus backward, in microseconds.")
    print("bf16 {:g}, fp8 {:g}, fp4 {:g} TFLOP/s; {:g} TB/s; efficiency {:g} and {:g}".format(*gpu))
    rows: list[list[str]] = []
    curves: list[_Curve] = []
    for setup, recipe in product(setups, recipes):
        label, times = _label(recipe, setup), model.predict(setup, recipe, shape)
        curve = partial(model.speed_up, setup, recipe, shape)
        pays_from = str(model.break_even(curve) or "never") if _casts(recipe) else "-"
        rows.append([label, *(f"{us:.2f}" for us in (*times, sum(times))), f"{curve(None):.3f}", pays_from])
        if _casts(recipe):
            curves.append((label, curve))
    _print_table(["", "GEMMs", "casts", "combine", "all-to-all", "total", "speed-up", "pays from"], rows)
    if curves:
        counts = [4**power for power in range(2, 9)]
        sweep = [[label, *(f"{curve(count):.2f}" for count in counts)] for label, curve in curves]
        _print_table(["speed-up at tokens per expert:", *map(str, counts)], sweep)
    if args.plot:
        _plot(curves, title, args.plot)
    return 0
