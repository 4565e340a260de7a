"""`make demo` with no network."""

import shlex
import shutil
import sys

import pytest

from tests import ROOT
from tests.cli.support import run_process


@pytest.fixture
def demo(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)

    def run(*settings):
        # This interpreter stands in for the environment, and --old-file skips its set-up.
        make = ["make", "--silent", "-C", str(tmp_path), "--old-file=.venv/.installed", "demo"]
        return run_process(
            *(f"RUN={shlex.quote(sys.executable)}", "VENV=.venv", "ARGS=--pure", *settings),
            command=make,
            MAKEFLAGS="",
            PYTHONPATH=str(ROOT),
            HF_HUB_CACHE=str(tmp_path / "cache"),
        )

    return run


def test_says_so_and_uses_a_generated_checkpoint(demo, tmp_path):
    (tmp_path / "build").mkdir()
    (written := tmp_path / "build" / "demo.gguf").touch()  # as an earlier run leaves it
    outcome = demo()
    assert outcome.status == 0, outcome.err
    assert "No network" in outcome.err
    assert "$ nqk quantize build/generated" in outcome.err
    rows = [line.split()[0] for line in outcome.out.splitlines()[2:6]]
    assert rows == ["original", "Q8_0", "Q4_K_M", "Q4_0"]
    assert outcome.out.endswith("llama-cli -m build/demo.gguf\n")
    assert written.read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("model", ["owner/modle", "my modle.safetensors"])
def test_a_model_that_was_asked_for_has_no_stand_in(demo, model):
    outcome = demo(f"MODEL={model}")
    assert outcome.status == 2  # make's, when a recipe fails
    assert model in outcome.err
    assert outcome.out == ""
