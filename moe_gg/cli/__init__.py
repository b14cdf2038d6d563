"""The `moe-gg` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import importlib
import re
import sys
from collections.abc import Sequence

import torch

from moe_gg import __version__
from moe_gg.cli.arguments import Parser

_MODULES = "finetune.command export train.command sample check.command parity bench.command roofline".split()
_COMMANDS = {module.removesuffix(".command"): module for module in _MODULES}


def _cause(error: Exception) -> str | None:
    """Returns the message for bad input, or None for a fault of our own, which keeps its traceback."""
    # On a CPU, torch reports a failed allocation as a plain RuntimeError.
    allocation = re.search("can't allocate memory.*|Storage size calculation overflowed.*", str(error))
    if allocation or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return f"out of memory; choose smaller sizes ({allocation[0] if allocation else error})"
    return str(error) if isinstance(error, ValueError | OSError | ImportError | FloatingPointError) else None


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status: 1 for a failed check, 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="moe-gg", description="Fine-tune, train, check and time MoE models.")
    parser.add_argument("--version", action="version", version=f"moe-gg {__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)
    # Importing a subcommand can take seconds, so only the help loads them all.
    for name in [word for word in argv if word in _COMMANDS][:1] or _COMMANDS:
        module = importlib.import_module(f"moe_gg.cli.{_COMMANDS[name]}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parser.refuse_empty(argv)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        return 141
    except Exception as error:
        if args.traceback or (cause := _cause(error)) is None:
            raise
        print(f"moe-gg {args.command}:", *cause.splitlines(), file=sys.stderr)
        return 2
