"""The manual's examples run, and its make targets exist."""

import re

import pytest

from tests import ROOT
from tests.support.examples import assert_runs, examples


@pytest.mark.parametrize("code", examples(needing_a_host=False))
def test_example(code, tmp_path):
    assert_runs(code, tmp_path)


def test_make_targets_exist():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    named = set(re.findall(r"(?:^|`)make ([a-z0-9-]+)", readme, re.MULTILINE))
    rules = re.findall(r"^([a-z0-9 -]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    targets = set(" ".join(rules).split())
    assert {"demo", "test"} <= named <= targets
