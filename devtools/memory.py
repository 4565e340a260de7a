"""The peak memory of `nqk quantize`. Needs Linux."""

import os
import subprocess
import sys


def peak_bytes(*arguments: object) -> int:
    """All resident memory, shared libraries included, so no less than the private part."""
    command = [sys.executable, "-m", "nqk", "quantize", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("nqk quantize failed")
    return 1024 * usage.ru_maxrss
