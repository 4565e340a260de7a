"""The manual's examples run, and its make targets exist."""

import re

import pytest

from tests.support.examples import ROOT, assert_runs, examples


@pytest.mark.parametrize("code", examples(needing_a_host=False))
def test_example(code, tmp_path):
    assert_runs(code, tmp_path)


def test_make_targets_exist():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    named = set(re.findall(r"(?:^|`)make ([a-z-]+)", readme, re.MULTILINE))
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert {"demo", "test"} <= named <= targets
