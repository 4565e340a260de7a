"""Fixtures for the tests that run the command on whole models."""

import functools

import pytest

from tests.cli.support import run_here
from tests.support.checkpoints import save_llama


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, request):
    """No test depends on its terminal. Only those with torch may download a model."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    if not request.node.get_closest_marker("torch"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_VERBOSITY", "error")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture
def quantize(capsys):
    """Runs `nqk quantize` in this process."""
    return functools.partial(run_here, capsys, "quantize")


@pytest.fixture
def report(capsys):
    """Runs `nqk report` in this process."""
    return functools.partial(run_here, capsys, "report")


@pytest.fixture
def llama(tmp_path):
    return save_llama(tmp_path / "llama")


@pytest.fixture
def out(tmp_path):
    """A destination in a folder that holds nothing else."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work" / "out"
