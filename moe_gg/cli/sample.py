"""Continue a text with the model that `moe-gg train` has trained."""

import argparse
import codecs
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from moe_gg.cli.arguments import add_device_arguments, check_seed, device_from
from moe_gg.cli.train import checkpoint
from moe_gg.cli.train.config import Config
from moe_gg.cli.train.model import ByteModel
from moe_gg.cli.train.settings import config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="a run's folder, or a step-N in it")
    add("--prompt", default="\n", help="the text to continue (default: a line break)")
    add("--length", type=int, default=400, help="bytes to add (default: 400)")
    add("--temperature", type=float, default=0.8, help="0 takes the likeliest byte (default: 0.8)")
    add("--seed", type=int, default=0, help="seeds the sampling (default: 0)")
    add_device_arguments(parser)


def load(folder: Path, device: torch.device, backend: str) -> tuple[ByteModel, Config]:
    """Loads the last checkpoint with the run's recipe. Nothing is written, so the run may be going on."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; give the one that moe-gg train wrote, such as runs/NAME")
    path = folder.resolve() if (folder / checkpoint.RECORD).is_file() else checkpoint.latest(folder)
    if path is None:
        raise ValueError(
            f"{folder} holds no checkpoint step-N; a run saves one at each evaluation, "
            "unless train.checkpoint is false"
        )
    try:
        config = config_of(checkpoint.read_record(path)["settings"])
        with device:
            model = ByteModel(config, backend)
        checkpoint.load(path, {"model": model.state_dict()})
    except ValueError as error:
        raise ValueError(str(error).removesuffix(f"; {checkpoint.TO_RESUME}")) from error
    return model.eval(), config


@torch.no_grad()
def continuation(model: ByteModel, prompt: bytes, window: int, temperature: float) -> Iterator[int]:
    """Yields bytes without end. The model sees the last `window` bytes, as many as in a training sequence."""
    text = list(prompt)
    while True:
        context = torch.tensor([text[-window:]], device=model.head.weight.device)
        logits = model.logits(context)[0, -1].double()
        if temperature:
            text.append(int(((logits - logits.max()) / temperature).softmax(-1).multinomial(1)))
        else:
            text.append(int(logits.argmax()))
        yield text[-1]


def _printable(text: str) -> str:
    """Replaces control characters, with which a barely trained model would command the terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else "\ufffd" for each in text)


def run(args: argparse.Namespace) -> int:
    if args.length < 1:
        raise ValueError(f"--length must be positive, got {args.length}")
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature must be zero or positive, and finite; got {args.temperature}")
    check_seed(args.seed)
    model, config = load(args.folder, device_from(args), args.backend)
    torch.manual_seed(args.seed)
    drawn = continuation(model, args.prompt.encode(), config.train.sequence_length, args.temperature)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    print(args.prompt, end="")
    for left in reversed(range(args.length)):
        print(_printable(decoder.decode(bytes([next(drawn)]), final=not left)), end="", flush=True)
    print()
    return 0
