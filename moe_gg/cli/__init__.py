"""The `moe-gg` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import torch

from moe_gg import __version__

_COMMANDS = ("train", "parity", "bench", "roofline")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status: 1 for a failed check, 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="moe-gg", description="Train, check and time MoE layers.")
    parser.add_argument("--version", action="version", version=f"moe-gg {__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)
    # Importing a subcommand can take seconds, so only the help loads them all.
    for name in [word for word in argv if word in _COMMANDS][:1] or _COMMANDS:
        module = importlib.import_module(f"moe_gg.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        return 141
    except (ValueError, OSError, ImportError, FloatingPointError, torch.OutOfMemoryError) as error:
        if args.traceback:
            raise
        print(f"moe-gg {args.command}: {error}", file=sys.stderr)
        return 2
