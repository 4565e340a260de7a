"""Imports point one way, down the layers."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests import ROOT

# From the top down. The package's own __init__ offers the layers below it by name.
LAYERS = [
    *("__main__", "_cli", "_convert", "_calibration", "_inference", "_architectures", "_files"),
    *("compat", "_storage", "__init__", "_api", "_formats", "_kernels", "_runtime"),
    *("_patterns", "_errors"),
]
DEPTH = {name: depth for depth, name in enumerate(LAYERS)}
SOURCES = sorted(path.relative_to(ROOT) for path in (ROOT / "nqk").rglob("*.py"))
DOCUMENTED = {
    *("numba", "numba.__version__", "numba.types", "llvmlite", "llvmlite.__version__"),
    *("llvmlite.ir", "numba.extending", "extending.models", "extending.register_model"),
    *("context.get_data_type", "context.get_value_type"),
}


def imported_by(path):
    """Dotted names, from imports anywhere in the file."""
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(path.parts[:-1]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def upward_imports(path):
    layer = path.parts[1].removesuffix(".py")
    assert layer in DEPTH, f"give {layer} a place in LAYERS"
    for name in imported_by(path):
        package, part, *_ = [*name.split("."), "__init__"]
        points_up = package == "nqk" and DEPTH.get(part, DEPTH["__init__"]) < DEPTH[layer]
        # The package also offers `patch` and `quantize_file` from above. They load on first use.
        if package in ("tests", "benchmarks", "cffi") or (points_up and layer != "__init__"):
            yield name


@pytest.mark.parametrize("path", SOURCES, ids=str)
def test_no_import_points_up(path):
    assert not list(upward_imports(path))


def test_an_import_inside_a_function_is_seen(tmp_path, monkeypatch):
    (tmp_path / "nqk" / "_files").mkdir(parents=True)
    path = Path("nqk", "_files", "late.py")
    (tmp_path / path).write_text("def f():\n    from .._calibration import job\n")
    monkeypatch.setitem(globals(), "ROOT", tmp_path)
    assert list(upward_imports(path)) == ["nqk._calibration.job"]


def private_uses(path):
    """What the file takes from Numba and llvmlite beyond their documented parts."""
    text = (ROOT / path).read_text(encoding="utf-8")
    names = [name for name in imported_by(path) if name.split(".")[0] in ("numba", "llvmlite")]
    names += re.findall(r"\b(?:numba|llvmlite|extending)\.\w+", text)
    if path.parts[1] in ("_runtime", "_kernels"):
        names += re.findall(r"\bcontext\.\w+", text)
        names += re.findall(r"(?<!self)(?<!nqk)(?<!\bos)\._(?!replace\()[a-z]\w*", text)
    return set(names) - DOCUMENTED


def test_only_internals_uses_the_private_parts_of_numba_and_llvmlite():
    users = {path: uses for path in SOURCES if (uses := private_uses(path))}
    assert {path.parent.as_posix() for path in users} == {"nqk/_runtime/internals"}, {
        path: uses for path, uses in users.items() if "internals" not in path.parts
    }


def test_numba_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert any(re.fullmatch(r"numba>=[\d.]+,<[\d.]+", line) for line in project["dependencies"])


@pytest.mark.parametrize(("module", "absent"), [("nqk", "numba"), ("tests.reference", "nqk")])
def test_importing_one_does_not_load_the_other(module, absent):
    code = f"import sys, {module}; sys.exit({absent!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
