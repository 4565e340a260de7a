"""Memory follows neither the size of a tensor nor the depth of a model."""

import re

import pytest

from benchmarks.tests.support import run_python


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int4", "float16"])
def test_tensor_larger_than_the_limit(format):
    sizes = "--layers=0", "--width=6144"
    output = run_python("-m", "benchmarks.checkpoint_memory", *sizes, "--format", format).stdout
    sentence = " ".join(output.split())
    assert "302 million weights in one tensor" in sentence
    assert int(re.search(r"peaks at (\d+) MB", sentence)[1]) < 500


@pytest.mark.torch
def test_twice_the_depth_takes_no_more_memory():
    sizes = "--layers=4", "--width=512", "--samples=2", "--context=16"
    # glibc would otherwise keep a varying amount of freed memory, which hides so small a change.
    done = run_python(
        "-m", "benchmarks.calibration_memory", *sizes, MALLOC_MMAP_THRESHOLD_="131072"
    )
    shallow, deep = (int(line.split()[-2]) for line in done.stdout.splitlines())
    assert deep - shallow < 9, done.stdout  # One block has 9 MB of floats, and 4 were added.
