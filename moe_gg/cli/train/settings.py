"""The settings that make a run the same run: how they are recorded, compared, and hashed into its name."""

import json
import re
import zlib
from dataclasses import asdict
from typing import Any

from moe_gg.cli.train.config import Config, flattened, override
from moe_gg.recipe import Recipe

Settings = dict[str, Any]

_MAY_CHANGE = ("steps", "eval_every", "eval_batches", "checkpoint", "cuda_graph", "expert_parallel")
# Existing folders are named by these keys in this order, so the lists never change. Any other option counts
# only away from its default, which must therefore do what was done before there was such an option.
_HASHED = """
    model.dim model.layers model.heads model.hidden_dim model.num_experts model.top_k model.shared_hidden_dim
    model.activation model.bf16_layers model.routing train.batch_size train.sequence_length
    train.micro_batches train.learning_rate train.warmup_steps train.weight_decay train.max_grad_norm
    train.seed train.freeze_experts
""".split()
_HASHED_ROUTING = """
    score renormalize scale groups top_groups capacity_factor balance_loss sequence_loss z_loss bias_rate
    group_top
""".split()


def _options(config: Config) -> Settings:
    options = {f"model.{key}": value for key, value in asdict(config.model).items()}
    options |= {f"train.{key}": v for key, v in asdict(config.train).items() if key not in _MAY_CHANGE}
    return json.loads(json.dumps(options))


def _listed_or_changed(values: Settings, defaults: Settings, listed: list[str]) -> Settings:
    changed = sorted(key for key in values if values[key] != defaults[key])
    return {key: values[key] for key in (*listed, *changed)}


def settings_of(config: Config, data_checksum: int) -> Settings:
    """Returns the settings that a resumed run must share with its checkpoint, in JSON's types."""
    options, defaults = _options(config), _options(Config())
    routing = _listed_or_changed(options["model.routing"], defaults["model.routing"], _HASHED_ROUTING)
    options = _listed_or_changed(options, defaults, _HASHED) | {"model.routing": routing}
    return {"precision": config.precision.spec, "data (CRC-32)": data_checksum, **options}


def config_of(settings: Settings) -> Config:
    """Rebuilds a config from its settings. Options that a resumed run may change get their defaults."""
    tables: dict[str, Any] = {}
    try:
        for key, value in flattened(settings).items():
            *path, name = key.split(".")
            if path and value is not None:
                table = tables
                for part in path:
                    table = table.setdefault(part, {})
                table[name] = value
        return override(Config(Recipe.from_spec(settings["precision"])), tables)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"the run's settings cannot be read by this release: {error}") from error


def _identity(settings: Settings) -> Settings:
    """Spells the square blocks of wgrad's x as release 0.1.0's `fp8` did, so that its runs still match."""
    square = re.compile(r'("wgrad": \[\[[^]]*\], \["\w+ \w+) 128 128"')
    return settings | {"precision": square.sub(r'\1 1 128"', str(settings.get("precision")))}


def digest(settings: Settings) -> str:
    return f"{zlib.crc32(json.dumps(_identity(settings)).encode()):08x}"


def differences(ours: Settings, theirs: Settings) -> list[str]:
    """Returns the keys whose values differ. A missing option counts as its default."""
    defaults = flattened(_options(Config()))
    ours, theirs = (defaults | flattened(_identity(each)) for each in (ours, theirs))
    keys = dict.fromkeys(["precision", *ours, *theirs])
    return [key for key in keys if ours.get(key) != theirs.get(key)]
