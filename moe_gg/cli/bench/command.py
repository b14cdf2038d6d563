"""Time the MoE layer beside a compiled baseline and a Python loop, or LoRA, whole steps or the operators."""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from moe_gg.cli.arguments import Gather, check_writable
from moe_gg.cli.bench import (
    conditions,
    floors,
    layers,
    lora_layer,
    lora_model,
    models,
    operators,
    pretraining,
    timing,
)
from moe_gg.cli.shapes import SHAPE_HELP, SHAPES, Shape, parse_shape
from moe_gg.cli.train.config import check_backend
from moe_gg.lora import MAX_RANK
from moe_gg.recipe import Recipe
from moe_gg.runtime import triton_private
from moe_gg.runtime.target import BACKENDS, resolve_backend

Row = dict[str, Any]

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
_TABLES = {  # the width of the contenders' names, and the columns
    "layer": (24, ["ms", "tflops", "ratio", "saved_mib", "peak_mib", "first_call_s", "error"]),
    "lora": (32, ["ms", "over_frozen", "over_bf16", "saved_mib", "peak_mib", "first_call_s", "error"]),
    "under": (32, ["ms", "plain_ms", "over_plain", "first_call_s", "error"]),
    "model": (34, ["tokens", "ms", "tokens_s", "ratio", "peak_gib", "first_call_s"]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = "all six, or with --under qwen3; a tiny one on a CPU"
    add("shapes", nargs="*", type=parse_shape, help=f"{SHAPE_HELP} (default: {default})")
    add("--recipe", nargs="+", action=Gather, default=["bf16"], help="preset names or TOML files")
    add("--backend", nargs="+", action=Gather, type=str.lower, default=["auto"], choices=BACKENDS)
    add("--routing", nargs="+", action=Gather, default=["even"], choices=["even", "skewed"])
    add(
        "--against",
        nargs="*",
        action=Gather,
        default=_PEERS,
        choices=_PEERS,
        help="what else to time (default: both)",
    )
    add("--accumulate", type=int, default=1, metavar="N", help="sum .grad over N micro-batches, casting once")
    add("--kernels", action="store_true", help="list each kernel's time beside its floor")
    add(
        "--operators",
        nargs="*",
        action=Gather,
        choices=list(operators.OPERATORS),
        help="time these (default: all) instead",
    )
    add(
        "--under",
        nargs="*",
        action=Gather,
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
        choices=list(models.MODELS),
        help="time optimizer steps of a model of this shape (a tiny one on a CPU), beside stock peft",
    )
    add("--head", action="store_true", help="include the output head and the cross-entropy")
    add("--compile", action="store_true", help="compile our decoder layers; stock peft's cannot be, whole")
    add = parser.add_argument_group("--model and --pretrain").add_argument
    add("--tokens", nargs="+", action=Gather, type=int, help="in a batch (default: 2048; to pretrain, 16384)")
    add("--layers", type=int, metavar="N", help="give the model this many layers")


def check(contender: layers.Contender, inputs: layers.Data, bits: int = 16) -> Row:
    """Makes the first call, and compares its output and gradients with the loop's."""
    result, seconds = timing.first_call(partial(layers.step, contender, inputs), inputs.x.device)
    errors = layers.errors(result, contender, inputs)
    return {"first_call_s": seconds, **timing.judge(errors, timing.ALLOWED_ERROR[bits])}


def measure(contender: layers.Contender, inputs: layers.Data, seconds: float, accumulate: int = 1) -> Row:
    """Time per micro-batch and, on a GPU, memory."""
    call: timing.Workload = partial(layers.step, contender, inputs)
    if accumulate > 1:
        call = partial(layers.accumulate, contender, inputs, accumulate)
    row = {}
    if inputs.x.is_cuda:
        row = {"saved_mib": timing.saved_mib(contender.forward), "peak_mib": timing.peak_mib(call)}
    ms = timing.median_ms(call, inputs.x.device, seconds, calls=max(4, 8 // accumulate)) / accumulate
    return {"ms": ms, "tflops": inputs.shape.flops / ms / 1e9, **row}


def _layer_rows(
    inputs: layers.Data, args: argparse.Namespace, ceilings: timing.Ceilings | None
) -> Iterator[Row]:
    entries: list[tuple[str, Callable[[layers.Data], layers.Contender], int]] = [
        (make.__name__, make, 16) for make in (layers.baseline, layers.loop) if make.__name__ in args.against
    ]
    for source, backend in product(args.recipe, args.backend):
        recipe = Recipe.load(source)
        name = f"{recipe.name} {resolve_backend(backend, inputs.x)}"
        ours = partial(layers.ours, recipe=source, backend=backend)
        entries.append((name, ours, timing.narrowest_bits(recipe)))
    baseline_ms = None
    for name, make, bits in entries:
        contender = make(inputs)
        row = {"contender": name, **check(contender, inputs, bits)}
        if "failed" not in row:
            row |= measure(contender, inputs, args.seconds, args.accumulate)
            baseline_ms = row["ms"] if name == "baseline" else baseline_ms
            row["ratio"] = baseline_ms and baseline_ms / row["ms"]
            if args.kernels and name != "loop":
                step = partial(layers.step, contender, inputs)
                ids = contender.router_ids() if inputs.forced_ids is None else inputs.forced_ids
                row["kernels"] = floors.listed(step, inputs.shape, ids, ceilings, fp8=bits == 8)
        yield row


def show(row: Row, table: str = "layer") -> None:
    names_width, keys = _TABLES[table]
    cells = (
        f"{'-' if row.get(key) is None else format(row[key], _COLUMNS[key][2]):>{_COLUMNS[key][1]}}"
        for key in keys
    )
    figures = f"FAILED: {row['failed']}" if "failed" in row else " ".join(cells)
    note = f"  against {row['against']}" if "against" in row else ""
    note += f", on {row['shape']}" if note and row["shape"] else ""
    print(f"{row['contender']:<{names_width}} {figures}{note}", flush=True)
    for kernel in row.get("kernels", ()):
        floor = "" if kernel["floor_ms"] is None else f"floor {kernel['floor_ms']:.3f}"
        print(f"{kernel['ms']:>34.3f}  {floor:<13}{kernel['step']:<28}{kernel['name'][:48]}")


def _show_headings(title: str, table: str = "layer") -> None:
    names_width, keys = _TABLES[table]
    print(
        f"\n{title:<{names_width}}", *(f"{_COLUMNS[key][0]:>{_COLUMNS[key][1]}}" for key in keys), flush=True
    )


def _validate_lora(args: argparse.Namespace) -> None:
    if not args.model and (args.head or args.compile):
        raise ValueError("--head and --compile need --model")
    if args.lora is None:
        if args.model or args.experts != ["bf16"]:
            raise ValueError("--model and --experts need --lora RANK")
        return
    if not 1 <= args.lora <= MAX_RANK:
        raise ValueError(f"--lora must be from 1 to {MAX_RANK}, got {args.lora}")
    if args.accumulate != 1:
        raise ValueError("--accumulate does not apply to --lora")
    if not args.model and args.against != _PEERS:
        raise ValueError("--against does not apply to the LoRA layer, which is timed beside the frozen one")


def _validate_model(args: argparse.Namespace) -> None:
    if not (args.model or args.pretrain):
        if args.tokens or args.layers is not None:
            raise ValueError("--tokens and --layers need --model or --pretrain")
        return
    flag, length = ("--model", lora_model.SEQUENCE) if args.model else ("--pretrain", pretraining.SEQUENCE)
    if args.shapes or args.routing != ["even"] or args.against == ["loop"] or args.accumulate != 1:
        raise ValueError(f"a shape, --routing, --accumulate and --against loop do not apply to {flag}")
    if args.layers is not None and args.layers < 1:
        raise ValueError(f"--layers must be at least 1, got {args.layers}")
    for tokens in args.tokens or ():
        if tokens < 2 or tokens % min(tokens, length):
            raise ValueError(f"--tokens must be 2 to {length}, or a multiple of that; got {tokens}")


def _validate_conditions(args: argparse.Namespace, device: torch.device) -> None:
    if (args.routing, args.against, args.accumulate, args.kernels) != (["even"], _PEERS, 1, False):
        raise ValueError("--routing, --against, --accumulate and --kernels do not apply to --under")
    for name in args.under:
        if obstacle := conditions.obstacle(name, device):
            raise ValueError(f"--under {name} cannot run: {obstacle}")


def _validate(args: argparse.Namespace, device: torch.device) -> None:
    """Refuses now what would otherwise fail after minutes of timing."""
    if not 1 <= args.accumulate <= _MOST_ACCUMULATED:
        raise ValueError(f"--accumulate must be from 1 to {_MOST_ACCUMULATED}, got {args.accumulate}")
    if not 0 <= args.seconds < math.inf:
        raise ValueError(f"--seconds must be finite and not negative, got {args.seconds}")
    if args.json:
        check_writable("--json", args.json)
    modes = {"--operators": args.operators, "--lora": args.lora, "--under": args.under}
    given = [flag for flag, value in modes.items() if value is not None] + ["--pretrain"] * args.pretrain
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} are separate benchmarks: run one at a time")
    _validate_lora(args)
    _validate_model(args)
    if args.under is not None:
        _validate_conditions(args, device)
    if args.operators is not None:
        layer_options = (args.recipe, args.routing, args.against, args.accumulate, args.kernels)
        if layer_options != (["bf16"], ["even"], _PEERS, 1, False):
            raise ValueError(
                "--recipe, --routing, --against, --accumulate and --kernels do not apply to --operators"
            )
        if (
            args.shapes
            and args.operators
            and not any(operators.OPERATORS[name][1] for name in args.operators)
        ):
            raise ValueError(f"a shape does not apply to {', '.join(args.operators)}, whose sizes are fixed")
    for recipe in args.recipe:
        Recipe.load(recipe)
    for backend in args.backend:
        check_backend(backend, device)
    for shape in args.shapes if args.lora is None and args.under is None else ():
        if (shape.dim % 8 or shape.hidden_dim % 8) and (
            "baseline" in args.against or args.operators is not None
        ):
            raise ValueError(
                f"torch._grouped_mm needs widths that 8 divides, got {shape}; "
                "the layer can still be timed with --against loop"
            )


def _table(args: argparse.Namespace) -> str:
    if args.model or args.pretrain:
        return "model"
    return "under" if args.under is not None else "layer" if args.lora is None else "lora"


def _rows(args: argparse.Namespace, device: torch.device, ceilings: timing.Ceilings | None) -> Iterator[Row]:
    shapes = args.shapes or ([] if device.type == "cuda" else [_CPU_SHAPE])
    if args.operators is not None:
        _show_headings("operator")
        for name, backend in product(args.operators or operators.OPERATORS, args.backend):
            backend = resolve_backend(backend, torch.empty(0, device=device))
            yield from operators.rows(name, shapes, device, backend, args.seconds)
        return
    if args.model:
        _show_headings(f"{args.model}, rank {args.lora}", "model")
        yield from lora_model.rows(args, device)
        return
    if args.pretrain:
        _show_headings(f"pretraining, {pretraining.MICRO_BATCHES} micro-batches", "model")
        yield from pretraining.rows(args, device)
        return
    named = SHAPES.values() if args.under is None else [SHAPES["qwen3"]]
    for shape, routing in product(shapes or named, args.routing):
        torch.compiler.reset()  # each case compiles anew, and never meets the recompile limit
        _show_headings(f"{shape}, {routing}", _table(args))
        case = {"shape": str(shape), **shape._asdict(), "routing": routing, "accumulate": args.accumulate}
        if args.under is not None:
            rows = conditions.rows(layers.make_inputs(shape, device), args)
        elif args.lora is None:
            rows = _layer_rows(layers.make_inputs(shape, device, routing), args, ceilings)
        else:
            case["rank"] = args.lora
            rows = lora_layer.rows(lora_layer.make_case(shape, device, routing, args.lora), args, ceilings)
        for row in rows:
            yield case | row


def run(args: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    _validate(args, device)
    report: Row = {"version": 1, "device": torch.cuda.get_device_name() if on_gpu else "CPU"}
    report |= {"torch": torch.__version__, "triton": triton_private.VERSION, "results": []}
    print("{device}, torch {torch}, Triton {triton}".format(**report))
    with_floors = on_gpu and args.kernels and _table(args) != "model"
    ceilings = timing.measure_ceilings(device, args.seconds) if with_floors else None
    if ceilings:
        print("ceilings: bf16 {:.0f} TFLOP/s, fp8 {:.0f} TFLOP/s, copy {:.2f} TB/s".format(*ceilings))
        report["ceilings"] = ceilings._asdict()
    for row in _rows(args, device, ceilings):
        show(row, _table(args))
        report["results"].append(row)
        if args.json:  # after every row, so that an interrupted run keeps what it measured
            args.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return int(any("failed" in row for row in report["results"]))
