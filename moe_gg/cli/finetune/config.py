"""The options of a fine-tuning run. Each is a flag, and also a key of the run's TOML file."""

import argparse
import math
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from moe_gg.cli.text_files import read_utf8
from moe_gg.formats import choose
from moe_gg.integrations.packed.packing import Request
from moe_gg.lora import MAX_RANK

OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit"}  # and Trainer's names for them
_KINDS = {int: "an integer", float: "a number", str: "a string"}


def _option(kind: type, default: object, help: str, least: int = 0, below: float = 2**31) -> Any:
    """Declares an option. A number must be at least `least`, and less than `below`."""
    return field(default=default, metadata={"kind": kind, "help": help, "least": least, "below": below})


@dataclass(frozen=True)
class Config:
    """An option that is None gets a value that suits the model, the data or the device."""

    model: str = _option(str, "", "a model's name or folder, or a TOML file like those in recipes/finetune")
    data: tuple[str, ...] = _option(str, (), "a file, or a dataset's name or folder; may be repeated")
    subset: str | None = _option(str, None, "the configuration of a dataset that has several")
    split: str = _option(str, "train", "the split of a dataset")
    held_out: str = _option(str, "0.05", "the share of the examples to hold out, or a file of others")
    experts: str | None = _option(
        str, None, "bf16, fp8_128x128, nvfp4 or mxfp4 (default: as stored, if that fits)"
    )
    recipe: str = _option(str, "bf16", "the precision of the experts' GEMMs: a preset or a TOML file")
    rank: int = _option(int, 16, "the rank of LoRA; 0 trains every weight", below=MAX_RANK + 1)
    length: int = _option(int, 2048, "the most tokens in a sequence", least=2)
    batch: int | None = _option(int, None, "sequences in a pass (default: 4 on a GPU, 1 on a CPU)", least=1)
    accumulate: int = _option(int, 1, "passes in an optimizer step", least=1)
    epochs: int = _option(int, 1, "how often to go through the data", least=1)
    steps: int | None = _option(int, None, "optimizer steps, in place of --epochs", least=1)
    learning_rate: float | None = _option(float, None, "its peak (default: 2e-4, or 2e-5 with --rank 0)")
    optimizer: str = _option(str, "adamw", "adamw, or adamw_8bit, which needs bitsandbytes")
    seed: int = _option(int, 0, "seeds the adapter, the held-out examples and the order", below=2**32)
    eval_every: int | None = _option(
        int, None, "steps between held-out losses (default: a quarter of the run, at most 200)", least=1
    )
    save_minutes: float = _option(float, 10, "minutes between checkpoints", below=math.inf)
    out: str | None = _option(str, None, "the run's folder (default: runs/MODEL-HASH)")

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            least, below = option.metadata["least"], option.metadata["below"]
            if isinstance(value, int | float) and not least <= value < below:
                most = f" and under {below}" if value >= least else ""
                raise ValueError(f"{_flag(option.name)} must be at least {least}{most}, got {value}")
        if not self.data:
            raise ValueError("--data is needed: a file of conversations, or a dataset's name")
        if Request.load(self.experts).format and not self.rank:
            raise ValueError(f"--experts {self.experts} freezes the experts, so --rank 0 cannot train them")
        if (share := self.held_out_share) is not None and not 0 <= share < 1:
            raise ValueError(f"--held-out must be a file, or a share from 0 to under 1; got {self.held_out}")
        object.__setattr__(self, "optimizer", choose("--optimizer", self.optimizer, OPTIMIZERS))
        object.__setattr__(self, "experts", self.experts and self.experts.lower())

    @property
    def held_out_share(self) -> float | None:
        """The share of the examples that is held out, or None if `held_out` names a file."""
        try:
            return float(self.held_out)
        except ValueError:
            return None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(parser: argparse.ArgumentParser) -> None:
    model, *options = fields(Config)
    parser.add_argument("model", help=model.metadata["help"])
    for option in options:
        help = option.metadata["help"] + (f" (default: {option.default})" if option.default else "")
        action = "append" if option.name == "data" else "store"
        parser.add_argument(_flag(option.name), type=option.metadata["kind"], action=action, help=help)


def _read_toml(path: Path) -> dict[str, Any]:
    kinds, values = {option.name: option.metadata["kind"] for option in fields(Config)}, {}
    text = read_utf8(path)
    try:
        for key, value in tomllib.loads(text).items():
            kind = kinds[name := choose("a key", key.replace("-", "_"), kinds)]
            if name in values:
                raise ValueError(f"{name} is given twice")
            if type(value) in (int, float) and (kind is float or name == "held_out"):
                value = kind(value)
            items = value if name == "data" and isinstance(value, list) else [value]
            if any(type(item) is not kind or item == "" for item in items):
                raise ValueError(f"{key} must be {_KINDS[kind]}, got {value!r}")
            values[name] = items if name == "data" else value
        if "model" not in values:
            raise ValueError('it names no model. Add a line such as model = "Qwen/Qwen3-30B-A3B"')
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return values


def config_from(args: argparse.Namespace) -> Config:
    """Returns the options of the command line. A flag replaces the TOML file's value."""
    given = {each.name: value for each in fields(Config) if (value := getattr(args, each.name)) is not None}
    if args.model.lower().endswith(".toml"):
        in_file = _read_toml(Path(given.pop("model")))
        if "epochs" in given:
            in_file.pop("steps", None)
        given = in_file | given
    if Path(given["model"]).is_dir():  # The adapter records its base, and must find it from any folder.
        given["model"] = str(Path(given["model"]).resolve())
    given["data"] = tuple(given.get("data", ()))
    return Config(**given)
