"""Write a trained adapter, and the base that it needs, for vLLM and SGLang."""

import argparse

from moe_gg.integrations.export.export import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="the folder that peft's save_pretrained wrote")
    parser.add_argument("out", help="a folder that does not exist yet")
    parser.add_argument(
        "--merge", action="store_true", help="write one checkpoint, with the adapter added in"
    )
    parser.add_argument(
        "--experts", metavar="FORMAT", help="pack merged experts as nvfp4, mxfp4 or fp8_128x128"
    )


def run(args: argparse.Namespace) -> int:
    export(args.adapter, args.out, merge=args.merge, experts=args.experts)
    return 0
