import itertools
from xml.etree import ElementTree

import pytest

from moe_gg.cli import main
from moe_gg.cli.cost_model import GPUS, Dense, Setup, break_even, predict, remote_ranks, speed_up
from moe_gg.cli.shapes import SHAPES, parse_shape
from moe_gg.formats import Format
from moe_gg.recipe import Cast, Product, Recipe

BF16, FP8, MXFP8 = map(Recipe.load, ("bf16", "fp8", "mxfp8"))
ALL_MXFP4 = Recipe("all mxfp4", *[Product(*[Cast(Format("e2m1", 32))] * 2)] * 3)
H100, B200, LARGE = GPUS["H100"], GPUS["B200"], Dense(16384, 4096, 4096)

# torchao's roofline: bf16 GEMMs, low-precision GEMMs, casts, speed-up. Its H100 has 2.4 TB/s and
# multiplies mxfp8 natively.
TORCHAO = {
    "b200": (Setup(B200), MXFP8, LARGE, (939.75, 469.88, 128.35, 1.571)),
    "fused": (Setup(B200, fused=True), MXFP8, LARGE, (939.75, 469.88, 90.32, 1.678)),
    "gb200": (Setup(B200._replace(bandwidth=8)), MXFP8, LARGE, (939.75, 469.88, 123.09, 1.585)),
    "mxfp4": (Setup(B200), ALL_MXFP4, LARGE, (939.75, 234.94, 106.96, 2.749)),
    "h100": (Setup(H100._replace(bandwidth=2.4, fp4=1979)), MXFP8, LARGE, (2137.96, 1068.44, 410.31, 1.446)),
    "tiny": (Setup(B200), MXFP8, Dense(1024, 1024, 1024), (6.0, 6.0, 12.0, 0.333)),
}


@pytest.mark.parametrize("setup, recipe, shape, want", TORCHAO.values(), ids=TORCHAO)
def test_reproduces_torchao(setup, recipe, shape, want):
    bf16, low = predict(setup, BF16, shape), predict(setup, recipe, shape)
    assert (bf16.gemms, low.gemms, low.casts) == pytest.approx(want[:3], abs=0.006)
    assert speed_up(setup, recipe, shape) == pytest.approx(want[3], abs=0.0006)


def test_a_memory_bound_gemm_reads_its_scales():
    operands = 16 * 8192 + 8192 * 8192
    nbytes = 2 * (operands * 33 / 32 + 2 * 16 * 8192) + 2 * 16 * 8192 * 33 / 32 + 2 * 8192 * 8192
    got = predict(Setup(B200), MXFP8, Dense(16, 8192, 8192)).gemms
    assert got == pytest.approx(nbytes / (0.92 * 7.67232e6))


def test_mx_runs_at_the_fp8_rate_on_hopper():
    setup, shape = Setup(H100), SHAPES["dsv3"]
    bf16, fp8, mxfp8, mxfp4 = (predict(setup, r, shape) for r in (BF16, FP8, MXFP8, Recipe.load("mxfp4")))
    assert mxfp8 == fp8 and mxfp4.gemms == pytest.approx((bf16.gemms + 2 * fp8.gemms) / 3)


# Each recipe's speed-up over bf16, measured on an H100.
RECIPES = "fp8", "fp8_rowwise", "fp8_tensorwise", "mxfp8", "mxfp4", "nvfp4"
MEASURED = {
    "fine": (1.03, 0.73, 0.76, 1.01, 0.68, 0.47),
    "qwen3": (1.10, 0.83, 0.85, 1.07, 0.82, 0.57),
    "olmoe": (1.26, 0.98, 0.99, 1.19, 0.90, 0.66),
    "dsv3": (1.36, 1.15, 1.16, 1.31, 1.04, 0.78),
    "mixtral": (1.38, 1.15, 1.14, 1.30, 1.06, 0.80),
    "gpt-oss": (1.22, 1.06, 1.08, 1.17, 0.99, 0.74),
    "small": (0.94, 0.45, 0.46, 0.94, 0.58, 0.34),
    "4096,2048,768,128,8": (0.95, 0.57, 0.58, 0.94, 0.68, 0.42),
    "4096,2880,2880,32,4": (0.99, 0.78, 0.78, 0.96, 0.84, 0.57),
    "16384,2048,512,256,8": (0.95, 0.67, 0.68, 0.92, 0.71, 0.46),
    "16384,2816,704,128,8": (1.07, 0.87, 0.89, 1.04, 0.85, 0.59),
    "16384,2048,1408,64,6": (1.23, 0.96, 0.97, 1.18, 0.91, 0.66),
    "16384,1024,512,32,8": (1.18, 0.83, 0.85, 1.14, 0.78, 0.55),
    "8192,4096,1536,128,8": (1.025, 0.77, 0.77, 1.003, 0.84, 0.55),
    "16384,5120,8192,16,1": (1.23, 0.997, 1.004, 1.18, 1.015, 0.72),
}
# The cases that the model puts on the wrong side. Each measured within 3% of bf16.
MISSES = {
    "fine": ["fp8", "mxfp8"],
    "8192,4096,1536,128,8": ["fp8", "mxfp8"],
    "16384,5120,8192,16,1": ["fp8_tensorwise", "mxfp4"],
}


@pytest.mark.parametrize("shape", MEASURED)
def test_predicts_the_measured_side_of_bf16(shape):
    measured = dict(zip(RECIPES, MEASURED[shape], strict=True))
    gains = {name: speed_up(Setup(H100), Recipe.load(name), parse_shape(shape)) for name in RECIPES}
    missed = [name for name in RECIPES if (gains[name] > 1) != (measured[name] > 1)]
    assert missed == MISSES.get(shape, []) and all(0.97 <= measured[name] <= 1.03 for name in missed)


@pytest.mark.parametrize(("name", "fp8"), [("mxfp8", 0), ("mxfp4", 0), ("nvfp4", H100.fp8)])
def test_emulated_formats_never_pay(name, fp8):
    setup, recipe, shape = Setup(H100._replace(fp8=fp8)), Recipe.load(name), SHAPES["dsv3"]
    assert predict(setup, recipe, shape).gemms == predict(setup, BF16, shape).gemms
    assert break_even(lambda count: speed_up(setup, recipe, shape, count)) is None
    assert speed_up(Setup(B200), recipe, shape) > 1


def test_moe_gemms_are_the_layers_flops():
    shape = SHAPES["mixtral"]
    assert predict(Setup(H100), BF16, shape).gemms == pytest.approx(shape.flops / (0.78 * 989e6))


def test_break_even_is_where_the_curve_crosses_and_reuse_lowers_it():
    def curve(count, accumulate=1):
        return speed_up(Setup(H100, accumulate=accumulate), FP8, SHAPES["qwen3"], count)

    point = break_even(curve)
    assert curve(point - 1) <= 1 < curve(point)
    assert break_even(lambda count: curve(count, 8)) < point


def test_all_to_all_sends_a_token_to_a_rank_once():
    choices = list(itertools.combinations(range(8), 3))
    mean = sum(len({expert // 2 for expert in chosen} - {0}) for chosen in choices) / len(choices)
    assert remote_ranks(8, 3, 4) == pytest.approx(mean)
    shape = SHAPES["mixtral"]._replace(top_k=3)
    got = predict(Setup(H100, ranks=4, link=50), BF16, shape).all_to_all
    assert got == pytest.approx(4 * 8192 * 4096 * 2 * mean / 50e3)
    assert predict(Setup(H100), BF16, shape).all_to_all == 0


def test_command_prints_the_table_and_plots(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "plot.svg"
    assert (
        main(["roofline", "16384,4096,4096", "--gpu", "b200", "--recipe", "MXFP8", "--plot", str(path)]) == 0
    )
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("mxfp8"))
    assert row.split()[1:7] == ["469.88", "128.35", "0.00", "0.00", "598.23", "1.571"]
    assert ElementTree.parse(path).getroot().tag.endswith("svg")
    assert f"pays from {row.split()[-1]}" in path.read_text()


def test_command_labels_emulation(capsys):
    assert main(["roofline", "--recipe", "fp8", "mxfp4", "nvfp4", "--ranks", "8"]) == 0
    out = capsys.readouterr().out
    assert "nvfp4 (emulated), 8 GPUs" in out and "mxfp4 (as fp8), 8" in out and "\nfp8, 8 GPUs" in out


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--ranks 3", "experts, 128, but got 3"),
        ("--bandwidth 0", "--bandwidth must be positive"),
        ("--ranks 2 --link nan", "--link must be positive"),
        ("--link 50", "pass --ranks too"),
        ("--bandwidth 1e-320", "at least 1e-09"),
        (f"--accumulate {10**30}", "at most 1e+12"),
        ("--plot plot", "must end in one of .png"),
        ("--plot missing/plot.png", "existing directory"),
        ("--recipe bf16 --plot plot.png", "a recipe that casts"),
        ("--flop-efficiency 78", "at most 1"),
        ("--gpu b200 --fp8 0", "needs an fp8 rate"),
        ("--recipe fp6", "fp6"),
    ],
)
def test_command_refuses_bad_input(capsys, arguments, message):
    assert main(["roofline", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert message in err and err.count("\n") == 1 and not out


def test_a_repeated_flag_adds_to_the_list(capsys):
    assert main(["roofline", "--recipe", "fp8", "--recipe", "nvfp4"]) == 0
    out = capsys.readouterr().out
    assert "\nfp8 " in out and "\nnvfp4 " in out and "mxfp4" not in out
