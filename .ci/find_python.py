"""Prints the oldest or the newest CPython that can run nqk, from PATH and pyenv's versions."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

# Fails in a pyenv shim that is not selected, and where Debian's python3-venv is missing.
PROBE = """\
import ensurepip, sys, sysconfig
assert sys.implementation.name == "cpython" and sys.version_info.releaselevel == "final"
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
print(sys.version_info.minor, sys.executable)
"""


def least_minor_version() -> int:
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    return int(tomllib.loads(text)["project"]["requires-python"].removeprefix(">=3."))


def candidates(least: int) -> list[str]:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [sys.executable]
    for folder in [*map(Path, os.get_exec_path()), *sorted(pyenv.glob("versions/*/bin"))]:
        for path in sorted(folder.glob("python3.*")):
            named = re.fullmatch(r"python3\.(\d+)", path.name)
            if named and int(named[1]) >= least and os.access(path, os.X_OK):
                found.append(str(path))
    return found


def working_pythons() -> dict[int, str]:
    """The first that is found of each minor version."""
    pythons: dict[int, str] = {}
    for path in candidates(least_minor_version()):
        run = subprocess.run([path, "-I", "-c", PROBE], capture_output=True, text=True, check=False)
        if run.returncode == 0:
            minor, executable = run.stdout.strip().split(maxsplit=1)
            pythons.setdefault(int(minor), executable)
    return pythons


if __name__ == "__main__":
    choose = {"oldest": min, "newest": max}[sys.argv[1]]
    pythons = working_pythons() or sys.exit("no CPython with the venv module was found")
    print(pythons[choose(pythons)])
