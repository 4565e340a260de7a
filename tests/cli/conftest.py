import functools

import pytest

from tests.cli.support import matrix, run_here, save


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """No test here reaches the real hub, or depends on the terminal that runs it."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_VERBOSITY", "error")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture
def report(capsys):
    """Runs `nqk report` in this process."""
    return functools.partial(run_here, capsys, "report")


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model.safetensors", weight=matrix(), bias=matrix()[0])
