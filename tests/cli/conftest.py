import pytest

import nqk
from nqk._cli import main
from tests.cli.support import Outcome, matrix, save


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

    def run(*arguments):
        try:
            status = main(["report", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    yield run
    nqk.set_num_threads(None)


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model.safetensors", weight=matrix(), bias=matrix()[0])
