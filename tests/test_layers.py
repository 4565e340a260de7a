"""Rules on imports beyond the layers, which `make lint` checks with import-linter."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.util import resolve_name

import pytest

from tests import ROOT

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


def test_no_file_imports_the_init_of_a_package_that_holds_it():
    """That could close a circle, and import-linter looks for circles only among siblings."""
    modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in SOURCES}
    found = []
    for path in SOURCES:
        holders = {".".join(folder.parts) for folder in path.parents[:-2]}
        for name in imported_by(path):
            if (name if name in modules else name.rpartition(".")[0]) in holders:
                found.append((path, name))
    assert found == []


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
