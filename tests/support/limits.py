"""Runs the command line under caps on memory and time, to show that a refusal is quick."""

import os
import subprocess
import sys

# The cap is on processor time, which a busy machine does not stretch.
_CAPPED = """
import resource, runpy, sys
seconds, size = int(sys.argv.pop(1)), int(sys.argv.pop(1))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
resource.setrlimit(resource.RLIMIT_DATA, (size, size))
runpy.run_module("nqk", run_name="__main__")
"""


def run_capped(*arguments, seconds=15, megabytes=1000):
    """Runs `nqk ARGUMENTS` on one thread, and returns the finished process."""
    caps = seconds, megabytes * 10**6
    return subprocess.run(
        [sys.executable, "-c", _CAPPED, *map(str, (*caps, *arguments))],
        env=os.environ | {"NQK_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=20 * seconds,
        check=False,
    )


def capped_refusal(*arguments, status=1, **caps):
    """The message with which `nqk ARGUMENTS` refuses its input, within the caps."""
    done = run_capped(*arguments, **caps)
    assert done.returncode == status, (done.returncode, done.stderr)
    assert "Traceback" not in done.stderr, done.stderr
    assert "memory" not in done.stderr.lower(), done.stderr
    return done.stderr
