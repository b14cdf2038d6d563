"""The package's shape: the direction of its imports, and where other libraries' private names may stand."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "moe_gg"
FILES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
# A file imports from its own part, and from those on later lines.
LEVELS = [
    "__init__ __main__",
    "stored",
    "cli",
    "integrations",
    "layers",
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
    assert ("layers", "kernels.gemm") in edges and not imports(FILES["reference"])
    assert [(a, b) for a, b in edges if a != b and PARTS[a] >= PARTS[b]] == []


def test_only_select_and_the_casting_epilogue_import_hoppers_kernels():
    importers = {module for module, path in FILES.items() if any("sm90" in name for name in imports(path))}
    assert {name for name in importers if "sm90" not in name} == {
        "kernels.gemm.select",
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
