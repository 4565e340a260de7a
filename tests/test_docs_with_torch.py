"""The manual's examples that need a host library."""

import pytest
import torch

from tests.support.docstrings import assert_example_runs, public_objects
from tests.support.examples import assert_runs, examples

pytestmark = [pytest.mark.torch, pytest.mark.patched_libraries]


@pytest.mark.parametrize("code", examples(needing_a_host=True))
def test_example(code, tmp_path):
    assert_runs(code, tmp_path)


DROP_INS = [f"nqk.compat.{host}" for host in ("bitsandbytes", "coremltools", "keras", "torch")]


@pytest.mark.filterwarnings("ignore")  # the hosts' own, as they are imported
@pytest.mark.parametrize(("value", "module"), list(public_objects(*DROP_INS)))
def test_every_docstring_has_an_example_that_runs(value, module, tmp_path, monkeypatch):
    assert_example_runs(value, module, tmp_path, monkeypatch, torch=torch)
