"""Imports point one way, down the layers."""

import ast
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from tests import ROOT

# From the top down. The package's own __init__ offers the layers below it by name.
LAYERS = [
    {"__main__"},
    {"_cli"},
    {"compat", "_files", "_calibration"},
    {"__init__"},
    {"_api"},
    {"_formats"},
    {"_kernels"},
    {"_runtime"},
    {"_errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
SOURCES = sorted(path.relative_to(ROOT) for path in (ROOT / "nqk").rglob("*.py"))


def imported_by(path):
    """Dotted names, from imports anywhere in the file."""
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(path.parts[:-1]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=str)
def test_no_import_points_up(path):
    layer = path.parts[1].removesuffix(".py")
    assert layer in DEPTH, f"give {layer} a place in LAYERS"
    for name in imported_by(path):
        package, part, *_ = [*name.split("."), "__init__"]
        assert package not in ("tests", "benchmarks", "cffi"), f"{path} imports {name}"
        # The package also offers `patch` and `quantize_file` from above. They load on first use.
        if package == "nqk" and not (layer == "__init__" and part in ("compat", "_files")):
            assert DEPTH.get(part, DEPTH["__init__"]) >= DEPTH[layer], f"{path} imports {name}"


@pytest.mark.parametrize(("module", "absent"), [("nqk", "numba"), ("tests.reference", "nqk")])
def test_importing_one_does_not_load_the_other(module, absent):
    code = f"import sys, {module}; sys.exit({absent!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
