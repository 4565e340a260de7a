"""Markers that say what a test needs beyond the `test` extra. pyproject.toml describes each."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

NEEDS = {"torch", "llama_cpp", "patched_libraries", "overlays"}


def _module_markers(path: Path) -> set[str]:
    """The markers in a module's `pytestmark`, read without importing it."""
    return {
        node.attr
        for statement in ast.parse(path.read_bytes()).body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "pytestmark"
        for node in ast.walk(statement.value)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pytest.mark"
    }


def pytest_ignore_collect(collection_path, config):
    """Does not import a module that `-m` excludes by its needs, since they may be missing."""
    expression = config.getoption("markexpr")
    if not (expression and collection_path.match("test_*.py")):
        return None
    if not (needs := _module_markers(collection_path) & NEEDS):
        return None
    # A marker expression is also a Python expression. Any test may be marked slow by itself.
    cases = (defaultdict(bool, dict.fromkeys(needs, True), slow=slow) for slow in (False, True))
    return None if any(eval(expression, {}, markers) for markers in cases) else True


def _fail_if_skipped(report, markers):
    """These tests prove nqk against other libraries, so one that did not run has failed."""
    if report.skipped and (needs := markers & NEEDS):
        report.outcome = "failed"
        report.longrepr = f"a test marked {min(needs)} may not be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), {marker.name for marker in item.iter_markers()})


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    markers = _module_markers(collector.path) if isinstance(collector, pytest.Module) else set()
    return _fail_if_skipped((yield), markers)
