"""Formats, presets and the recipe file."""

from dataclasses import replace

import pytest

from moe_gg import Format, Recipe
from moe_gg.formats import FORMATS
from moe_gg.recipe import PRESETS, Cast, Product

OVERRIDES = """\
[precision]
preset = "FP8"  # é
seed = 3
wgrad = "bf16"

[precision.dgrad]
hadamard = 32
dy = { element = "E5M2", rounding = "Stochastic" }
w = "fp8"

[train]
steps = 1
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        path = tmp_path / "recipe.toml"
        path.write_bytes(text.encode(encoding))
        return Recipe.load(path)

    return load


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_by_name_file_and_spec(name, load):
    recipe = Recipe.load(name.upper())
    assert recipe.name == name and recipe.stochastic == name.endswith("fp4")
    assert {recipe} == {load(f'[precision]\npreset = "{name}"'), Recipe.from_spec(recipe.spec)}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_overrides_change_only_what_they_name(encoding, newline, load):
    dgrad = Product(Cast(Format("e5m2", 128), "stochastic", 32), Cast(FORMATS["fp8"], "nearest", 32))
    wanted = Recipe("fp8 (modified)", PRESETS["fp8"].forward, dgrad, None, seed=3)
    assert load(OVERRIDES.replace("\n", newline), encoding) == wanted == Recipe.from_spec(wanted.spec)


def test_a_gemm_from_another_preset_or_from_nothing(load):
    recipe = load('[precision]\npreset = "mxfp4"\nforward = { x = "mxfp8", w = "mxfp4" }\ndgrad = "nvfp4"')
    assert recipe.forward == Product(Cast(FORMATS["mxfp8"]), Cast(FORMATS["mxfp4"]))
    assert (recipe.dgrad, recipe.wgrad) == (PRESETS["nvfp4"].dgrad, PRESETS["mxfp4"].wgrad)


def test_a_file_may_turn_off_every_cast_but_the_constructor_takes_no_name(load):
    recipe = load('[precision]\npreset = "mxfp4"\ndgrad = "bf16"\nwgrad = "bf16"')
    assert (recipe.forward, recipe.dgrad, recipe.wgrad) == (None, None, None)
    assert recipe.name == "mxfp4 (modified)" and Recipe.from_spec(recipe.spec) == recipe
    for name in "fp8", "recipes/fp8.toml":
        with pytest.raises(ValueError, match=rf"would cast nothing; call Recipe.load\('{name}'\)"):
            Recipe(name)


def test_hadamard_signs_differ_by_gemm_and_by_seed():
    recipes = PRESETS["mxfp4"], replace(PRESETS["mxfp4"], seed=1)
    gemms = [gemm for recipe in recipes for gemm in (recipe.dgrad, recipe.wgrad)]
    assert len({gemm.left.seed for gemm in gemms}) == 4
    assert all(gemm.left.seed == gemm.right.seed for gemm in gemms)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("", "preset in .precision. must be one of 'bf16', 'fp8'"),
        ('preset = "fp6"', "must be one of 'bf16', .*'nvfp4'; got 'fp6'"),
        ('preset = "fp8"\nbackward = "bf16"', "'forward', 'dgrad', 'wgrad'; got 'backward'"),
        ('preset = "fp8"\nPreset = "bf16"', "differ only in letter case"),
        ('preset = "fp8"\nseed = "1"', "seed must be an integer"),
        ('preset = "fp8"\nwgrad = false', "precision.wgrad.*must be a table"),
        ('preset = "fp8"\nwgrad.w = "fp8"', "precision.wgrad.*'dy', 'x'; got 'w'"),
        ('preset = "fp8"\nwgrad.hadamard = 8', "0, 16, 32, 64; got 8"),
        ('preset = "fp8"\ndgrad.dy.rounding = "up"', "'nearest', 'stochastic'; got 'up'"),
        ('preset = "fp8"\ndgrad.dy.element = "e2m1"', "'e4m3', 'e5m2'; got 'e2m1'"),
        ('preset = "fp8"\ndgrad.dy.scale_rule = "floor"', "'exact', 'pow2'; got 'floor'"),
        ('preset = "fp8"\ndgrad.dy.scale_rule = ""', "dy.scale_rule is empty"),
        ('preset = "fp8"\ndgrad.dy = "mxfp8"', "blocks of one length"),
        ('preset = "fp8"\nforward.x = "fp8_128x128"', "square blocks are for w, .*forward gives x"),
        ('preset = "bf16"\nforward.x = "fp8"', "w needs a format"),
        ('preset = "fp8"\n[wgrad]\npreset = "bf16"', "top level must be one of .*got 'wgrad'"),
        ('preset = "fp8"\n[Precision.wgrad]\npreset = "bf16"', "differ only in letter case"),
        ('preset = "fp8"\n[train]\nWgrad = "bf16"', r"Wgrad has no effect under \[train\]"),
        ('preset = "fp8"\n[model.routing]\nhadamard = 16', r"no effect under \[model.routing\]"),
        ('preset = "fp8"\n[[train]]\nwgrad = "bf16"', "train must be a table"),
        (
            'preset = "fp8"\n[model]\nbf16_layers = [0]',
            "bf16_layers applies only to the model of moe-gg train",
        ),
        pytest.param(f"seed = {'[' * 2000}{']' * 2000}", "nested too deeply", id="deep"),
        pytest.param("a." * 10**5 + "a = 1", "16384 characters at most", id="long"),
        ("preset = fp8", "not valid TOML.*line 2"),
    ],
)
def test_a_wrong_key_or_value_is_named_with_its_file(lines, message, load):
    with pytest.raises(ValueError, match=f"recipe.toml.*{message}"):
        load(f"[precision]\n{lines}")


def test_what_is_no_recipe_is_refused(load):
    with pytest.raises(ValueError, match="no .precision. table, only .'train'."):
        load("[train]\nsteps = 1")
    with pytest.raises(ValueError, match="not UTF-8"):
        load(OVERRIDES, "utf-16")
    for recipe in "fp9", "missing.toml", None:
        with pytest.raises(ValueError, match=f"one of bf16, fp8, .*got '{recipe}'"):
            Recipe.load(recipe)


def test_formats_have_one_spelling():
    assert Format("E4M3", (1, 32)) == Format("e4m3", 32, "RCEIL") == Format.load("mxfp8")
    assert all(Format.from_spec(format.spec) == format for format in FORMATS.values())
    with pytest.raises(ValueError, match="block must be one of .*got 64"):
        Format("e4m3", 64)
