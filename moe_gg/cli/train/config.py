"""A training run as data: the `[precision]`, `[model]` and `[train]` tables of a TOML file."""

import argparse
import math
import typing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from moe_gg.cli.arguments import add_device_arguments
from moe_gg.formats import choose
from moe_gg.layers.router.config import RoutingConfig
from moe_gg.recipe import PRESETS, Recipe, recipe_from_table, toml_tables

# Far above any model's sizes, and low enough that a slip of the keyboard is refused at once.
_MOST = {"layers": 2**10} | dict.fromkeys(
    ("dim", "hidden_dim", "shared_hidden_dim", "num_experts", "batch_size", "sequence_length"), 2**24
)
# For each type of field: the types that it accepts, the stored one first, and their name in a message.
_ACCEPTED: dict[object, tuple[tuple[type, ...], str]] = {
    float: ((float, int), "a number"),
    float | None: ((float, int), "a number"),
    tuple[int, ...]: ((tuple, list), "a list of integers"),
    bool: ((bool,), "true or false"),
    int: ((int,), "an integer"),
    str: ((str,), "a string"),
}


def _check_ranges(config: object, table: str, may_be_zero: tuple[str, ...]) -> None:
    for key, value in vars(config).items():
        if type(value) in (int, float) and not (0 < value < math.inf or (value == 0 and key in may_be_zero)):
            wanted = "zero or positive" if key in may_be_zero else "positive"
            raise ValueError(f"{table}.{key} must be {wanted} and finite, got {value}")
        if type(value) is int and value > (most := _MOST.get(key, 2**64 - 1)):
            raise ValueError(f"{table}.{key} must be at most {most}, got {value}")


@dataclass(frozen=True)
class ModelConfig:
    dim: int = 128
    layers: int = 2
    heads: int = 4
    hidden_dim: int = 128
    num_experts: int = 8
    top_k: int = 2
    shared_hidden_dim: int = 0
    activation: str = "swiglu"
    bf16_layers: tuple[int, ...] = ()
    routing: RoutingConfig = RoutingConfig(balance_loss=0.01, z_loss=0.001, bias_rate=0.001)

    def __post_init__(self) -> None:
        _check_ranges(self, "model", may_be_zero=("shared_hidden_dim",))
        if self.dim % (2 * self.heads):
            raise ValueError(f"model.dim ({self.dim}) must be a multiple of twice model.heads ({self.heads})")
        for key, value in vars(self.routing).items():
            if type(value) is float and value > torch.finfo(torch.float32).max:
                raise ValueError(f"model.routing.{key} is too large for float32, got {value}")
        for layer in self.bf16_layers:
            if not -self.layers <= layer < self.layers:
                raise ValueError(
                    f"model.bf16_layers has {layer}; valid choices are {-self.layers} to {self.layers - 1}"
                )


@dataclass(frozen=True)
class TrainConfig:
    steps: int = 300
    batch_size: int = 16
    sequence_length: int = 128
    micro_batches: int = 1
    learning_rate: float = 3e-3
    warmup_steps: int = 20
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    seed: int = 0
    freeze_experts: bool = False
    eval_every: int = 100
    eval_batches: int = 8
    checkpoint: bool = True
    cuda_graph: bool = False
    expert_parallel: int = 1

    def __post_init__(self) -> None:
        _check_ranges(self, "train", may_be_zero=("warmup_steps", "weight_decay", "seed"))


@dataclass(frozen=True)
class Config:
    precision: Recipe = PRESETS["bf16"]
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()

    @staticmethod
    def load(path: Path) -> "Config":
        with toml_tables(path) as tables:
            if not tables:
                raise ValueError("the file is empty; it needs a [precision], [model] or [train] table")
            return override(Config(), tables)

    def check_router_learns(self) -> None:
        if self.model.top_k == 1 and self.model.routing.renormalizes_by_default:
            raise ValueError(
                "with model.top_k = 1, renormalising makes every weight 1, so the loss cannot train the "
                "router; set renormalize = false under [model.routing], or true if that is intended"
            )

    def renormalize_resolved(self) -> "Config":
        """Makes a default `renormalize` explicit, so that release 0.1.0's runs with `top_k = 1` resume."""
        routing = replace(self.model.routing, renormalize=bool(self.model.routing.renormalize))
        return replace(self, model=replace(self.model, routing=routing))


_Table = TypeVar("_Table", bound=Config | ModelConfig | TrainConfig | RoutingConfig)


def flattened(table: dict[str, object]) -> dict[str, object]:
    """Merges nested tables into one, with dotted keys."""
    flat: dict[str, object] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in flattened(value).items()}
        else:
            flat[key] = value
    return flat


def override(defaults: _Table, table: dict[str, Any], prefix: str = "") -> _Table:
    """Returns `defaults` with a TOML table's values, each checked against its field's type."""
    kinds = typing.get_type_hints(type(defaults))
    changes: dict[str, Any] = {}
    for key, value in table.items():
        key = choose(f"a key of [{prefix[:-1]}]" if prefix else "a top-level key", key, kinds)
        if key in changes:
            raise ValueError(f"{prefix}{key} is given twice, in different letter case")
        if (kind := kinds[key]) is Recipe:
            changes[key] = recipe_from_table(value)
            continue
        accepted, wanted = _ACCEPTED.get(kind, ((dict,), "a table"))
        if type(value) not in accepted or (type(value) is list and any(type(v) is not int for v in value)):
            raise ValueError(f"{prefix}{key} must be {wanted}, got {value!r}")
        if type(value) is int and abs(value) >= 2**64:
            raise ValueError(f"{prefix}{key} is too large: an integer has 64 bits at most")
        if type(value) is dict:
            changes[key] = override(getattr(defaults, key), value, f"{prefix}{key}.")
        else:
            changes[key] = value.lower() if type(value) is str else accepted[0](value)
    return replace(defaults, **changes)


def add_run_arguments(parser: argparse.ArgumentParser, **of_recipe: Any) -> None:
    """Adds the arguments that `train` and `parity` share."""
    add = parser.add_argument
    add("config", nargs="?", type=Path, help="a TOML file such as those under recipes/")
    add("--recipe", help="a preset name or TOML file, in place of the config's [precision]", **of_recipe)
    data = "a UTF-8 file or a folder of them; may be repeated (default: Python's library)"
    add("--data", type=Path, action="append", default=[], help=data)
    add("--steps", type=int, help="optimizer steps")
    add("--seed", type=int, help="seeds the weights, the batches and stochastic rounding")
    add_device_arguments(parser)


def _with_recipe_file(config: Config, path: str, flags: dict[str, object]) -> Config:
    """Applies a file's `[precision]` and `bf16_layers`, and refuses any other change that it asks for."""
    with toml_tables(path) as tables:
        if "precision" not in tables:
            raise ValueError(f"there is no [precision] table, only {list(tables)}")
        asked = override(override(config, tables), {"train": flags})
        model = replace(config.model, bf16_layers=config.model.bf16_layers or asked.model.bf16_layers)
        config = replace(config, precision=asked.precision, model=model)
        wanted, used, defaults = (flattened(asdict(c)) for c in (asked, config, Config(asked.precision)))
        if lost := [key for key in wanted if wanted[key] not in (used[key], defaults[key])]:
            raise ValueError(f"--recipe would not apply its {', '.join(lost)}; set that in the config")
    return config


def config_from(args: argparse.Namespace) -> Config:
    if str(args.config).lower() in PRESETS and not args.config.is_file():
        raise ValueError(f"{args.config} is a recipe, not a config file; pass --recipe {args.config}")
    flags = {key: getattr(args, key, None) for key in ("steps", "seed", "freeze_experts")}
    flags = {key: value for key, value in flags.items() if value is not None}
    config = override(Config.load(args.config) if args.config else Config(), {"train": flags})
    if args.recipe is None:
        return config
    if args.recipe.lower() not in PRESETS and Path(args.recipe).is_file():
        return _with_recipe_file(config, args.recipe, flags)
    return replace(config, precision=Recipe.load(args.recipe))
