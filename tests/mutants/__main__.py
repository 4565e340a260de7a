"""Runs each mutant's tests on a broken copy of the package. Arguments pick mutants by name."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import ROOT
from tests.mutants.table import MUTANTS, Mutant

_COPIED = ("nqk", "tests", "devtools", "reference_c")
# A mutant that does not compile, or that crashes a test's setup, has shown nothing.
_SIGNS_OF_A_WRONG_RESULT = ("AssertionError", "DID NOT RAISE", "QuantizationError", "assert ")


def verdict(mutant: Mutant) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for name in _COPIED:
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__py*"))
        for name in ("pyproject.toml", "conftest.py"):
            shutil.copy(ROOT / name, folder)
        mutant.path(Path(folder)).write_text(mutant.broken_source(ROOT), encoding="utf-8")
        options = "-x", "-q", "--tb=line", "-m", "not slow", "-k", mutant.cases
        run = subprocess.run(
            [sys.executable, "-m", "pytest", *options, f"tests/{mutant.tests}"],
            cwd=folder,
            env=os.environ | {"NQK_CACHE_DIR": folder, "COLUMNS": "400"},
            capture_output=True,
            text=True,
            check=False,
        )
    if run.returncode == 0:
        return "SURVIVED"
    failure = next((line for line in run.stdout.splitlines() if line.startswith("FAILED")), "")
    test, _, reason = failure.removeprefix("FAILED ").partition(" - ")
    if any(sign in reason for sign in _SIGNS_OF_A_WRONG_RESULT):
        return f"caught by {test}"
    return f"BROKEN\n{run.stdout[-2000:]}{run.stderr[-2000:]}"


def main(words: list[str]) -> int:
    chosen = [m for m in MUTANTS if not words or any(word in m.name for word in words)]
    caught = 0
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        for mutant, outcome in zip(chosen, pool.map(verdict, chosen), strict=True):
            print(f"{mutant.name}: {outcome}", flush=True)
            caught += outcome.startswith("caught")
    print(f"{caught} of {len(chosen)} mutants were caught")
    return 0 if caught == len(chosen) > 0 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
