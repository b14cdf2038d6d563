"""Time the MoE layer beside a compiled baseline and a Python loop, or LoRA, whole steps or the operators."""

import argparse
import json
import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch

from moe_gg.cli.arguments import Gather, backend_on, check_writable
from moe_gg.cli.bench import conditions, layers, lora_layer, lora_model, operators, pretraining
from moe_gg.cli.bench.models import MODELS
from moe_gg.cli.bench.timing import Ceilings, Row, measure_ceilings, with_ratios
from moe_gg.cli.shapes import SHAPE_HELP, SHAPES, Shape, parse_shape
from moe_gg.lora import MAX_RANK
from moe_gg.recipe import Recipe
from moe_gg.runtime import triton_private
from moe_gg.runtime.target import BACKENDS

_PEERS = ["baseline", "loop"]
_MOST_ACCUMULATED = 2**16
_CPU_SHAPE = Shape(512, 128, 64, 8, 2)
_EXPERTS = ["bf16", "nvfp4", "mxfp4", "fp8_128x128"]
_COLUMNS = {  # key: heading, width, format
    "ms": ("ms", 9, ".3f"),
    "tflops": ("TFLOP/s", 8, ".4g"),
    "ratio": ("ratio", 6, ".2f"),
    "saved_mib": ("saved MiB", 10, ".0f"),
    "peak_mib": ("peak MiB", 9, ".0f"),
    "first_call_s": ("first s", 8, ".1f"),
    "error": ("error", 7, ".4f"),
    "over_frozen": ("/ frozen", 9, ".2f"),
    "over_bf16": ("/ bf16", 7, ".2f"),
    "plain_ms": ("plain ms", 9, ".3f"),
    "over_plain": ("/ plain", 8, ".2f"),
    "tokens": ("tokens", 7, "d"),
    "tokens_s": ("tokens/s", 9, ".0f"),
    "peak_gib": ("peak GiB", 9, ".1f"),
}
_TABLES = {  # for each benchmark, the width of the contenders' names, and the columns
    "layer": (24, ["ms", "tflops", "ratio", "saved_mib", "peak_mib", "first_call_s", "error"]),
    "lora": (32, ["ms", "over_frozen", "over_bf16", "saved_mib", "peak_mib", "first_call_s", "error"]),
    "under": (32, ["ms", "plain_ms", "over_plain", "first_call_s", "error"]),
    "model": (34, ["tokens", "ms", "tokens_s", "ratio", "peak_gib", "first_call_s"]),
}
_TABLES |= {"operators": _TABLES["layer"], "pretrain": _TABLES["model"]}
_DO_NOT_APPLY = {  # the flags that choose a benchmark other than the layer's, and the options that it refuses
    "operators": ["recipe", "routing", "against", "accumulate", "kernels"],
    "under": ["routing", "against", "accumulate", "kernels"],
    "pretrain": ["shapes", "routing", "accumulate"],
    "model": ["shapes", "routing", "accumulate"],  # comes before "lora", which is given with it
    "lora": ["against", "accumulate"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    some, any_of = (partial(add, nargs=nargs, action=Gather) for nargs in "+*")
    usual = "all of them, or with --under qwen3; a tiny one on a CPU"
    add("shapes", nargs="*", type=parse_shape, default=[], help=f"{SHAPE_HELP} (default: {usual})")
    some("--recipe", default=["bf16"], help="preset names or TOML files")
    some("--backend", type=str.lower, default=["auto"], choices=BACKENDS)
    some("--routing", default=["even"], choices=["even", "skewed"])
    any_of("--against", default=_PEERS, choices=_PEERS, help="what else to time (default: both)")
    add("--accumulate", type=int, default=1, metavar="N", help="sum .grad over N micro-batches, casting once")
    add("--kernels", action="store_true", help="list each kernel's time beside its floor")
    any_of("--operators", choices=list(operators.OPERATORS), help="time these (default: all) instead")
    any_of(
        "--under",
        choices=list(conditions.CONDITIONS),
        help="time the layer under these conditions of a real step (default: all), beside its plain step",
    )
    add("--pretrain", action="store_true", help="time whole pretraining steps, beside stock transformers")
    add("--seconds", type=float, default=0.8, help="length of each timing (default: 0.8)")
    add("--json", type=Path, metavar="PATH", help="also write the results here")
    add = parser.add_argument_group("LoRA").add_argument
    add("--lora", type=int, metavar="RANK", help="time LoRA on frozen experts, beside them without it")
    add("--experts", nargs="+", action=Gather, default=["bf16"], choices=_EXPERTS, help="their formats")
    add(
        "--model",
        type=str.lower,
        choices=list(MODELS),
        help="time optimizer steps of a model of this shape (a tiny one on a CPU), beside stock peft",
    )
    switch = argparse.BooleanOptionalAction
    add("--head", action=switch, default=True, help="include the output head and the loss (the default)")
    add = parser.add_argument_group("--model and --pretrain").add_argument
    add("--compile", action=switch, default=True, help="compile our model; to pretrain, both (the default)")
    add("--tokens", nargs="+", action=Gather, type=int, help="in a batch (default: 2048; to pretrain, 16384)")
    add("--layers", type=int, metavar="N", help="give the model this many layers")
    parser.set_defaults(default_of=parser.get_default)


def _chosen_benchmark(args: argparse.Namespace) -> str:
    """Returns the benchmark that the flags choose, and refuses the options that it would ignore."""
    given = {name for name, value in vars(args).items() if value != args.default_of(name)}
    flags = [f"--{name}" for name in ("operators", "lora", "under", "pretrain") if name in given]
    if len(flags) > 1:
        raise ValueError(f"{' and '.join(flags)} are separate benchmarks: run one at a time")
    if "head" in given and "model" not in given:
        raise ValueError("--no-head needs --model")
    if given & {"model", "experts"} and "lora" not in given:
        raise ValueError("--model and --experts need --lora RANK")
    if given & {"tokens", "layers", "compile"} and not given & {"model", "pretrain"}:
        raise ValueError("--tokens, --layers and --no-compile need --model or --pretrain")
    for benchmark, refused in _DO_NOT_APPLY.items():
        if benchmark in given:
            if given.intersection(refused):
                *names, last = (name if name == "shapes" else f"--{name}" for name in refused)
                raise ValueError(f"{', '.join(names)} and {last} do not apply to --{benchmark}")
            return benchmark
    return "layer"


def _validate(args: argparse.Namespace, benchmark: str, device: torch.device) -> None:
    """Refuses the values that would otherwise fail after minutes of timing."""
    if not 1 <= args.accumulate <= _MOST_ACCUMULATED:
        raise ValueError(f"--accumulate must be from 1 to {_MOST_ACCUMULATED}, got {args.accumulate}")
    if not 0 <= args.seconds < math.inf:
        raise ValueError(f"--seconds must be finite and not negative, got {args.seconds}")
    if args.json:
        check_writable("--json", args.json)
    if args.lora is not None and not 1 <= args.lora <= MAX_RANK:
        raise ValueError(f"--lora must be from 1 to {MAX_RANK}, got {args.lora}")
    if args.layers is not None and args.layers < 1:
        raise ValueError(f"--layers must be at least 1, got {args.layers}")
    if benchmark in ("model", "pretrain") and args.against == ["loop"]:
        raise ValueError(f"--against loop does not apply to --{benchmark}")
    length = lora_model.SEQUENCE if args.model else pretraining.SEQUENCE
    for tokens in args.tokens or ():
        if tokens < 2 or tokens % min(tokens, length):
            raise ValueError(f"--tokens must be 2 to {length}, or a multiple of that; got {tokens}")
    for name in args.under or ():
        if obstacle := conditions.obstacle(name, device):
            raise ValueError(f"--under {name} cannot run: {obstacle}")
    if args.shapes and args.operators and not any(operators.OPERATORS[name][1] for name in args.operators):
        raise ValueError(f"a shape does not apply to {', '.join(args.operators)}, whose sizes are fixed")
    for backend in args.backend:
        backend_on(device, backend)
    for shape in args.shapes if benchmark in ("layer", "operators") and "baseline" in args.against else ():
        if shape.dim % 8 or shape.hidden_dim % 8:
            raise ValueError(
                f"torch._grouped_mm needs widths that 8 divides, got {shape}; "
                "the layer can still be timed with --against loop"
            )


def _tables(
    args: argparse.Namespace, benchmark: str, device: torch.device, ceilings: Ceilings | None
) -> Iterator[tuple[str, Iterator[Row]]]:
    """Yields each table's title and rows. A row is measured when it is read."""
    shapes = args.shapes or ([] if device.type == "cuda" else [_CPU_SHAPE])
    if benchmark == "operators":
        yield "operator", operators.rows(shapes, args, device)
    elif benchmark == "model":
        yield f"{args.model}, rank {args.lora}", with_ratios(lora_model.rows(args, device))
    elif benchmark == "pretrain":
        title = f"pretraining, {pretraining.MICRO_BATCHES} micro-batches"
        yield title, with_ratios(pretraining.rows(args, device))
    else:
        named = [SHAPES["qwen3"]] if benchmark == "under" else SHAPES.values()
        for shape, routing in product(shapes or named, args.routing):
            torch.compiler.reset()  # each case compiles anew, and never meets the recompile limit
            case = {"shape": str(shape), **shape._asdict(), "routing": routing, "accumulate": args.accumulate}
            if benchmark == "under":
                rows = conditions.rows(layers.make_inputs(shape, device), args)
            elif benchmark == "lora":
                case["rank"] = args.lora
                rows = lora_layer.rows(layers.make_inputs(shape, device, routing), args, ceilings)
            else:
                rows = with_ratios(layers.rows(layers.make_inputs(shape, device, routing), args, ceilings))
            yield f"{shape}, {routing}", (case | row for row in rows)


def _show(row: Row, names_width: int, keys: list[str]) -> None:
    cells = {key: "-" if row.get(key) is None else format(row[key], _COLUMNS[key][2]) for key in keys}
    figures = " ".join(cell.rjust(_COLUMNS[key][1]) for key, cell in cells.items())
    figures = f"FAILED: {row['failed']}" if "failed" in row else figures
    note = f"  against {row['against']}" if "against" in row else ""
    note += f", on {row['shape']}" if note and row["shape"] else ""
    print(f"{row['contender']:<{names_width}} {figures}{note}", flush=True)
    for kernel in row.get("kernels", ()):
        floor = "" if kernel["floor_ms"] is None else f"floor {kernel['floor_ms']:.3f}"
        print(f"{kernel['ms']:>34.3f}  {floor:<13}{kernel['step']:<28}{kernel['name'][:48]}")


def run(args: argparse.Namespace) -> int:
    on_gpu, benchmark = torch.cuda.is_available(), _chosen_benchmark(args)
    device = torch.device("cuda" if on_gpu else "cpu")
    _validate(args, benchmark, device)
    args.recipe = [Recipe.load(source) for source in args.recipe]
    report: Row = {"version": 1, "device": torch.cuda.get_device_name() if on_gpu else "CPU"}
    report |= {"torch": torch.__version__, "triton": triton_private.VERSION, "results": []}
    print("{device}, torch {torch}, Triton {triton}".format(**report))
    with_floors = on_gpu and args.kernels and benchmark in ("layer", "lora")
    if ceilings := measure_ceilings(device, args.seconds) if with_floors else None:
        print("ceilings: bf16 {:.0f} TFLOP/s, fp8 {:.0f} TFLOP/s, copy {:.2f} TB/s".format(*ceilings))
        report["ceilings"] = ceilings._asdict()
    names_width, keys = _TABLES[benchmark]
    headings = [_COLUMNS[key][0].rjust(_COLUMNS[key][1]) for key in keys]
    for title, rows in _tables(args, benchmark, device, ceilings):
        print(f"\n{title:<{names_width}}", *headings, flush=True)
        for row in rows:
            _show(row, names_width, keys)
            report["results"].append(row)
            if args.json:  # after every row, so that an interrupted run keeps what it measured
                args.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return int(any("failed" in row for row in report["results"]))
