"""The runner of CI cannot lose a failure."""

import re
import subprocess
import sys

import pytest

from tests import ROOT

MAKEFILE = "good other:\n\t@echo $@ speaks\nbad:\n\t@exit 3\nkilled:\n\t@kill -9 $$PPID\n"


def run(folder, *lines):
    (folder / "Makefile").write_text(MAKEFILE, encoding="utf-8")
    command, text = [sys.executable, ROOT / ".ci/side_by_side.py"], "\n".join(lines)
    done = subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True)
    outcomes = re.findall(r"^(\w+) +(passed|FAILED|not run) ", done.stdout, re.MULTILINE)
    return done.returncode, dict(outcomes), done.stdout


def test_a_target_waits_for_those_that_it_names(tmp_path):
    status, outcomes, output = run(tmp_path, "make good", "make other after good")
    assert (status, outcomes) == (0, {"good": "passed", "other": "passed"})
    assert output.index("good speaks") < output.index("started: make other")


@pytest.mark.parametrize("fault", ["bad", "killed"])
def test_a_failure_fails_the_run_and_stops_only_what_waits_for_it(tmp_path, fault):
    status, outcomes, _ = run(tmp_path, f"make {fault}", f"make other after {fault}", "make good")
    assert (status, outcomes) == (1, {fault: "FAILED", "other": "not run", "good": "passed"})


def test_no_commands_is_a_failure(tmp_path):
    assert run(tmp_path)[0] == 1
