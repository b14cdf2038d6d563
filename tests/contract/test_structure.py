"""The package's shape: the direction of its imports, and where other libraries' private names may stand."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "moe_gg"
FILES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
# A file imports from its own part, and from those on later lines.
LEVELS = [
    "__init__ __main__",
    "cli",
    "integrations.transformers integrations.torchao integrations.torchao_tensors integrations.torchtitan",
    "stored integrations.__init__",
    "integrations.export integrations.parity integrations.step",
    "integrations.replay",
    "integrations.checkpoints",
    "integrations.swap",
    "integrations.packed",
    "layers.parallel layers.explain layers.operators layers.grouped_gemm layers.__init__",
    "layers.moe layers.quantize",
    "layers.router layers.peft",
    "layers.experts",
    "layers.checks layers.initial layers.modules",
    "kernels.operators kernels.router",
    "kernels.gemm",
    "kernels.epilogue",
    "kernels.cast",
    "kernels",
    "runtime",
    "recipe",
    "formats activation lora reference",
]
PARTS = {part: level for level, line in enumerate(LEVELS) for part in line.split()}
TORCH_PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._[a-zA-Z]|\._(modules|parameters|buffers|version|\w*hooks)\b"
    r"|^from torch\S* import .*\b_[a-z]"
)
TRITON_PRIVATE = re.compile(
    r"triton\.__version__|triton\.backends|packed_metadata|\._(keep_alive|reinterpret)"
)


def part_of(module):
    return max((part for part in PARTS if f"{module}.".startswith(f"{part}.")), key=len)


def imports(path):
    """The package's own names that a file imports, at any depth."""
    nodes = [
        node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
    ]
    names = [f"{node.module}.{alias.name}" for node in nodes for alias in node.names]
    return [name[7:] for name in names if name.startswith("moe_gg.") and name != "moe_gg.__version__"]


def test_imports_point_one_way():
    edges = {(part_of(module), part_of(name)) for module, path in FILES.items() for name in imports(path)}
    assert ("layers.experts", "kernels.gemm") in edges and not imports(FILES["reference"])
    assert [(a, b) for a, b in edges if a != b and PARTS[a] >= PARTS[b]] == []


def test_only_select_and_the_casts_import_hoppers_kernels():
    importers = {module for module, path in FILES.items() if any("sm90" in name for name in imports(path))}
    assert {name for name in importers if "sm90" not in name} == {
        "kernels.gemm.select",
        "kernels.cast.launcher",
        "kernels.epilogue.casting",
    }


@pytest.mark.parametrize(
    ("pattern", "home"),
    [(TORCH_PRIVATE, "runtime.torch_private"), (TRITON_PRIVATE, "runtime.triton_private")],
)
def test_private_names_have_one_home(pattern, home):
    def code(path):
        return re.sub(r"""(["']).*?\1""", "", ast.unparse(ast.parse(path.read_text("utf-8")))).splitlines()

    assert [module for module, path in FILES.items() if any(map(pattern.search, code(path)))] == [home]


def test_no_files_import_each_other():
    def file_of(name):
        return name if name in FILES else name.rpartition(".")[0]

    graph = {module: {file_of(name) for name in imports(path)} - {module} for module, path in FILES.items()}
    order = [*graphlib.TopologicalSorter(graph).static_order()]
    assert order.index("layers.experts.passes") < order.index("integrations.swap.swap")


def test_nothing_reads_the_heap_a_call_stack_a_closure_or_source_text():
    spying = re.compile(r"gc\.get_|currentframe|_getframe|walk_stack|getsource|__closure__|comptime")
    assert [module for module, path in FILES.items() if spying.search(path.read_text("utf-8"))] == []


@pytest.mark.slow
def test_a_private_name_that_torch_lacks_costs_one_feature():
    script = """if True:
        import re, sys, pkgutil, pytest, torch
        names = re.findall(r'_bind\\(\\s*"(.*?)"', open(sys.argv[1]).read())
        assert 10 < len(names)
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda name: resolve(name + "_renamed" * (name in names))
        import moe_gg
        layer, x = moe_gg.MoE(16, 8, 4, 2), torch.randn(5, 16)
        want = moe_gg.reference.moe(x, layer.router.weight, *layer.experts.weights()[:2], 2)
        assert torch.allclose(layer(x), want, atol=1e-6) and want.any()
        with pytest.raises(ImportError, match="run the torch backend in bf16 with torch .*_grouped_mm"):
            layer.bfloat16()(x.bfloat16())
    """
    subprocess.run(
        [sys.executable, "-c", script, FILES["runtime.torch_private"]], cwd=PACKAGE.parent, check=True
    )
