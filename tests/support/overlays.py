"""Run Python with an older release of one package ahead of the installed one."""

import os
import subprocess
import sys
from pathlib import Path

from tests import ROOT


def run_under(overlay, *arguments):
    """The output of `python *arguments`, which must succeed. The Makefile names the overlays."""
    folder = Path(sys.prefix, "overlays", overlay)
    assert (folder / ".done").exists(), f"{folder} is missing: `make test-hosts` installs it"
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
