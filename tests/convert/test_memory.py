"""Memory does not follow the size of a tensor."""

import sys

import pytest

from tests.cli.support import run_process


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int4", "float16"])
def test_tensor_larger_than_the_limit(format):
    command = [sys.executable, "-m", "benchmarks.checkpoint_memory"]
    outcome = run_process("--layers=0", "--width=6144", "--format", format, command=command)
    assert "301,989,888 in the largest tensor" in outcome.out, outcome.err
    assert int(outcome.out.split()[-2]) < 500
