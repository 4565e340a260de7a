"""The manual's examples that need a host library."""

import pytest

from tests.support.examples import assert_runs, examples


@pytest.mark.parametrize("code", examples(needing_a_host=True))
def test_example(code, tmp_path):
    assert_runs(code, tmp_path)
