"""Precision recipes as data: how the two operands of each of a layer's three GEMMs are cast."""

import contextlib
import functools
import json
import os
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from moe_gg.formats import FORMATS, HADAMARD_SIZES, Format, choose

Table = dict[str, Any]  # as TOML gives it
ROUNDINGS = ("nearest", "stochastic")
OPERANDS = {"forward": ("x", "w"), "dgrad": ("dy", "w"), "wgrad": ("dy", "x")}
_OPERAND_KEYS = ("format", "element", "scale_rule", "rounding")
_RECIPE_KEYS = {"precision", "recipe", "preset", "hadamard", "x", "w", "dy", *OPERANDS, *_OPERAND_KEYS}
# Parsing a dotted key takes time and memory that grow with the square of its length.
_MOST_CHARACTERS = 2**14
_MODIFIED = " (modified)"  # follows the name of a preset that a file has changed


@dataclass(frozen=True)
class Cast:
    """Says how one operand is cast. `seed` picks the signs of the Hadamard transform, if there is one.

    With `via`, `rounding` takes the values to that MX format, and the result is then rewritten in `format`.
    """

    format: Format
    rounding: str = "nearest"
    hadamard: int | None = None
    seed: int = 0
    via: Format | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", Format.load(self.format))
        if self.format.element == "int4":
            raise ValueError(
                "nothing is cast to int4: it only holds weights as a checkpoint stores them. "
                'For four bits, use "nvfp4" or "mxfp4"'
            )
        object.__setattr__(self, "rounding", choose("rounding", self.rounding, ROUNDINGS))
        if self.hadamard is not None:
            object.__setattr__(self, "hadamard", choose("hadamard", self.hadamard, HADAMARD_SIZES))

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def headroom(self) -> bool:
        """Whether values shrink by 3/4 before rounding, which `global_scale` undoes.

        The floor rule lets a block's largest values clip, and that would bias stochastic rounding.
        """
        return self.stochastic and self.format.scale_rule == "floor"

    def steps(self) -> tuple["Cast", "Cast"]:
        """Splits a cast with `via` into the MX cast, and the cast that rewrites its values."""
        assert self.via is not None
        return replace(self, format=self.via, via=None), Cast(self.format)


@dataclass(frozen=True)
class Product:
    """The casts of one GEMM's operands: (x, w) in forward, (dy, w) in dgrad, or (dy, x) in wgrad."""

    left: Cast
    right: Cast

    def __post_init__(self) -> None:
        left, right = self.left, self.right
        if left.format.span != right.format.span:
            raise ValueError(
                "both operands need blocks of one length along the contraction, "
                f"got {left.format.block!r} and {right.format.block!r}"
            )
        if left.hadamard != right.hadamard or (left.hadamard and left.seed != right.seed):
            raise ValueError("both operands need the same Hadamard transform, or it would not cancel")

    def as_fp8(self, name: str) -> "Product":
        """Rewrites the named GEMM's MX operands as E4M3, with a power of two for 128 values, or 128x128 of w.

        Only values under 2^-14 of their new block's largest can change. Real activations span more than that
        across channels, so wgrad's x gets no squares. E5M2 would lose its range, and is left as it is.
        """
        if any(cast.format.span != 32 or cast.format.element == "e5m2" for cast in (self.left, self.right)):
            return self

        def rewritten(cast: Cast, operand: str) -> Cast:
            # MXFP8's nearest value is the same under any power of two that leaves it normal: one step does.
            via = None if cast.format == FORMATS["mxfp8"] and not cast.stochastic else cast.format
            return replace(cast, format=Format("e4m3", (128 if operand == "w" else 1, 128), "pow2"), via=via)

        return Product(*map(rewritten, (self.left, self.right), OPERANDS[name]))


@dataclass(frozen=True)
class Recipe:
    """The casts of the three GEMMs; None leaves a GEMM in the layer's own dtype.

    `seed` fixes the Hadamard signs. `spec` is the recipe as a string, for `from_spec`.
    """

    name: str
    forward: Product | None = None
    dgrad: Product | None = None
    wgrad: Product | None = None
    seed: int = 0
    spec: str = field(init=False, repr=False, compare=False)
    stochastic: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if type(self.seed) is not int or not 0 <= self.seed < 2**22:
            raise ValueError(f"seed must be an integer from 0 to {2**22 - 1}, got {self.seed!r}")
        is_ours = self.name == "bf16" or str(self.name).endswith(_MODIFIED)
        if not (is_ours or self.forward or self.dgrad or self.wgrad):
            raise ValueError(f"Recipe({self.name!r}) would cast nothing; call Recipe.load({self.name!r})")
        described: dict[str, object] = {"name": self.name, "seed": self.seed}
        stochastic = False
        for index, (name, operands) in enumerate(OPERANDS.items()):
            if (gemm := getattr(self, name)) is None:
                continue
            seed = 3 * self.seed + index if gemm.left.hadamard else 0
            casts = [replace(cast, seed=seed) for cast in (gemm.left, gemm.right)]
            for operand, cast in zip(operands, casts, strict=True):
                square = operand == "w" or ((name, operand) == ("wgrad", "x") and cast.format.span == 128)
                if cast.format.block_rows > 1 and not square:
                    raise ValueError(
                        f"square blocks are for w, and those of 128 also for wgrad's x; "
                        f"but {name} gives {operand} blocks of {cast.format.block}"
                    )
                stochastic |= cast.stochastic
            object.__setattr__(self, name, Product(*casts))
            described[name] = [(c.format.spec, c.rounding, c.hadamard) for c in casts]
        object.__setattr__(self, "spec", json.dumps(described))
        object.__setattr__(self, "stochastic", stochastic)

    def __hash__(self) -> int:
        return hash(self.spec)

    @staticmethod
    def load(recipe: "str | os.PathLike[str] | Recipe") -> "Recipe":
        """Loads a preset by name, or the `[precision]` table of a TOML file."""
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, str) and recipe.lower() in PRESETS:
            return PRESETS[recipe.lower()]
        if not isinstance(recipe, str | os.PathLike) or not os.path.isfile(recipe):
            raise ValueError(
                f"recipe must be one of {', '.join(PRESETS)}, or the path of a TOML file that exists; "
                f"got {str(recipe)!r}"
            )
        with toml_tables(recipe) as tables:
            if "precision" not in tables:
                raise ValueError(f"there is no [precision] table, only {list(tables)}")
            table = tables.pop("precision")
            for name, other in tables.items():
                _refuse_precision_in(name, other)
            return recipe_from_table(table)

    @staticmethod
    @functools.cache
    def from_spec(spec: str) -> "Recipe":
        fields = json.loads(spec)
        for name in OPERANDS.keys() & fields:
            fields[name] = Product(*(Cast(Format.from_spec(format), *rest) for format, *rest in fields[name]))
        return Recipe(**fields)


@functools.cache
def as_fp8(recipe: Recipe) -> Recipe:
    """Returns the recipe with its MX GEMMs rewritten for fp8 tensor cores."""
    gemms = {name: gemm.as_fp8(name) for name in OPERANDS if (gemm := getattr(recipe, name))}
    return replace(recipe, **gemms)


def _preset(name: str, x: Format, w: Format, dy: Format) -> Recipe:
    return Recipe(name, Product(Cast(x), Cast(w)), Product(Cast(dy), Cast(w)), Product(Cast(dy), Cast(x)))


def _presets() -> dict[str, Recipe]:
    fp8, rowwise, tensorwise = FORMATS["fp8"], FORMATS["fp8_rowwise"], FORMATS["fp8_tensorwise"]
    mxfp8, nvfp4, nvfp4_weight = FORMATS["mxfp8"], FORMATS["nvfp4"], Cast(FORMATS["nvfp4_16x16"])
    mxfp4 = Cast(Format("e2m1", 32, "floor"), "stochastic", 64)
    by_squares = Product(Cast(fp8), Cast(FORMATS["fp8_128x128"]))
    recipes = [
        Recipe("bf16"),
        Recipe("fp8", by_squares, by_squares, by_squares),
        _preset("fp8_rowwise", rowwise, rowwise, rowwise),
        _preset("fp8_tensorwise", tensorwise, tensorwise, Format("e5m2", "tensor")),
        _preset("mxfp8", mxfp8, mxfp8, mxfp8),
        Recipe("mxfp4", None, Product(mxfp4, mxfp4), Product(mxfp4, mxfp4)),
        Recipe(
            "nvfp4",
            Product(Cast(nvfp4), nvfp4_weight),
            Product(Cast(nvfp4, "stochastic"), nvfp4_weight),
            Product(Cast(nvfp4, "stochastic", 16), Cast(nvfp4, "nearest", 16)),
        ),
    ]
    return {recipe.name: recipe for recipe in recipes}


PRESETS = _presets()


@contextlib.contextmanager
def toml_tables(path: "str | os.PathLike[str]") -> Iterator[Table]:
    """Yields a recipe's or config's tables. A ValueError inside the `with` block gains the file's name."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"a recipe or config may have {_MOST_CHARACTERS} characters at most")
        yield _table("the top level", tomllib.loads(text), ("precision", "model", "train"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, which TOML must be: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _refuse_precision_in(name: str, table: object) -> None:
    """Refuses precision settings in the tables of `moe-gg train`, which `Recipe.load` does not read."""
    if not isinstance(table, dict):
        raise ValueError(f"{name} must be a table, got {table!r}")
    for key, value in table.items():
        if key.lower() in _RECIPE_KEYS:
            raise ValueError(f"{key} has no effect under [{name}]; it belongs in [precision]")
        if key.lower() == "bf16_layers" and value != []:
            raise ValueError(
                f"{key} applies only to the model of moe-gg train; "
                'empty it, and give those layers recipe="bf16" or name them in swap\'s skip'
            )
        if isinstance(value, dict):
            _refuse_precision_in(f"{name}.{key}", value)


def recipe_from_table(given: object) -> Recipe:
    """Builds the recipe that a `[precision]` table describes."""
    table = _table("[precision]", given, ("preset", "seed", *OPERANDS))
    preset = PRESETS[choose("preset in [precision]", table.get("preset"), PRESETS)]
    changes: dict[str, Any] = {}
    for name in OPERANDS:
        if name in table:
            try:
                changes[name] = _gemm_casts(name, table[name], preset)
            except ValueError as error:
                raise ValueError(f"in [precision.{name}], {error}") from None
    recipe = replace(preset, name=preset.name + _MODIFIED, **changes)
    unchanged = all(getattr(recipe, name) == getattr(preset, name) for name in OPERANDS)
    return replace(preset if unchanged else recipe, seed=table.get("seed", 0))


def _table(what: str, table: object, keys: Collection[str]) -> Table:
    if not isinstance(table, dict):
        raise ValueError(f"{what} must be a table with keys among {', '.join(keys)}; got {table!r}")
    checked = {choose(f"a key of {what}", key, keys): value for key, value in table.items()}
    if len(checked) < len(table):
        raise ValueError(f"{what} has keys that differ only in letter case: {', '.join(table)}")
    return checked


def _gemm_casts(name: str, given: object, preset: Recipe) -> Product | None:
    given = {"preset": given} if isinstance(given, str) else given
    table = _table("the GEMM", given, ("preset", "hadamard", *OPERANDS[name]))
    base = getattr(PRESETS[choose("preset", table.pop("preset", preset.name), PRESETS)], name)
    if not table:
        return base
    usual = base and base.left.hadamard or 0
    hadamard = choose("hadamard", table.get("hadamard", usual), (0, *HADAMARD_SIZES))
    casts = (base.left, base.right) if base else (None, None)
    left, right = (
        _cast(operand, table.get(operand, {}), cast, hadamard or None)
        for operand, cast in zip(OPERANDS[name], casts, strict=True)
    )
    return Product(left, right)


def _cast(operand: str, given: object, base: Cast | None, hadamard: int | None) -> Cast:
    table = _table(operand, {"format": given} if isinstance(given, str) else given, _OPERAND_KEYS)
    if empty := [key for key, value in table.items() if not value]:
        raise ValueError(f"{operand}.{empty[0]} is empty; give it a name, or leave it out")
    format = table.pop("format", base and base.format)
    if format is None:
        raise ValueError(f"the preset casts nothing here, so {operand} needs a format: {', '.join(FORMATS)}")
    rounding = table.pop("rounding", base.rounding if base else "nearest")
    return Cast(replace(Format.load(format), **table), rounding, hadamard)
