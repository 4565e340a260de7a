"""`make demo` with no network."""

import shlex
import shutil
import sys

import pytest

from tests import ROOT
from tests.cli.support import run_process

pytestmark = pytest.mark.torch


@pytest.fixture
def demo(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)

    def run(*settings):
        # This interpreter stands in for the environment, and --old-file skips its set-up.
        make = ["make", "--silent", "-C", str(tmp_path), "--old-file=.venv/.installed-demo", "demo"]
        return run_process(
            *(f"RUN={shlex.quote(sys.executable)}", "VENV=.venv", *settings),
            command=make,
            MAKEFLAGS="",
            PYTHONPATH=str(ROOT),
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE="1",
        )

    return run


def test_says_so_and_uses_a_generated_checkpoint(demo, tmp_path):
    (tmp_path / "build").mkdir()
    (written := tmp_path / "build" / "demo.gguf").touch()  # as an earlier run leaves it
    outcome = demo("ARGS=--types q4_0,q4_k,q8_0")
    assert outcome.status == 0, outcome.err
    assert "No network" in outcome.out
    preset = written.with_name("demo-q4_k_m.gguf")
    size = preset.stat().st_size
    assert f"build/generated build/demo.gguf --size {size} --force --types" in outcome.out
    assert 0.9 * size < written.stat().st_size <= size
    rows = [line.split() for line in outcome.out.splitlines() if "+/-" in line]
    assert [row[0] for row in rows] == [f"build/{file.name}" for file in (preset, written)]


@pytest.mark.parametrize("model", ["owner/modle", "my modle.safetensors"])
def test_a_model_that_was_asked_for_has_no_stand_in(demo, model):
    outcome = demo(f"MODEL={model}")
    assert outcome.status == 2  # make's, when a recipe fails
    assert model in outcome.err
    assert "generated" not in outcome.out
