"""Under `make test-sanitized`, a fault in C that is built as the reference is ends the process."""

import subprocess
import sys

import pytest

from devtools.c_library import compile_library

FAULTS = """
#include <stdlib.h>
int read_past_the_end(int n) { char *volatile bytes = calloc(n, 1); return bytes[n]; }
int shift_too_far(int n) { return 1 << n; }
int convert_too_large(int n) { return (int)(n * 1e30f); }
"""


@pytest.mark.parametrize(
    ("function", "report"),
    [
        ("read_past_the_end", "heap-buffer-overflow"),
        ("shift_too_far", "shift exponent 40"),
        ("convert_too_large", "outside the range of representable values"),
    ],
)
def test_a_fault_is_fatal(tmp_path, function, report):
    folder = tmp_path / "faults"
    folder.mkdir()
    (folder / "faults.c").write_text(FAULTS, encoding="utf-8")
    program = f"import ctypes, sys; ctypes.CDLL(sys.argv[1]).{function}(40)"
    command = [sys.executable, "-c", program, compile_library(folder)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode != 0
    assert report in run.stderr
