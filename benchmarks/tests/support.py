"""Runs a benchmark as its user would."""

import os
import subprocess
import sys

from devtools import ROOT


def run_python(*arguments, status=0, **environment):
    """The finished process of `python ARGUMENTS`, which must end with `status`."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
