"""The kernel cache, in a copy of the package that a test may edit."""

import shutil
from contextlib import ExitStack

import pytest

from tests import ROOT
from tests.runtime.support import output_of, run_python, started

# What floor gives for 1.5, and whether that took a compilation.
FLOOR = """
import numpy as np, nqk
from tests.runtime.support import compiled_kernels
with compiled_kernels() as compiled:
    result = nqk.round(np.float32([1.5]), "floor")
print(result[0], "compiled" if compiled else "loaded")
"""
AGAIN = FLOOR.replace("np.float32", "np.float64")  # which takes another kernel
WARMUP = """
import contextlib, sys
from nqk._cli import main
with contextlib.redirect_stderr(sys.stdout):
    print(main(["warmup", "--format=float32", "--dtype=float32", "--plain"]))
"""
# Each makes floor add 1 to its result, and the file longer, as Python's own cache needs.
EDITS = {
    "_kernels/floats.py": ("lambda stored: stored\n", "lambda stored: stored + 1\n"),
    "_runtime/arithmetic.py": ('_llvm_function("floor")', '_llvm_function("ceil")  # edited'),
}


class Install:
    def __init__(self, folder):
        self.package, self.home = folder / "nqk", folder / "home"
        shutil.copytree(ROOT / "nqk", self.package, ignore=shutil.ignore_patterns("__pycache__"))
        unset = dict.fromkeys(("NQK_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"))
        self.options = {"cwd": folder, "PYTHONPATH": f"{folder}:{ROOT}", "HOME": self.home, **unset}

    def run(self, program):
        return run_python(program, **self.options)

    def kernels(self):
        return list(self.package.parent.rglob("*.bin"))

    def make_read_only(self):
        """A file in a folder's place stops root too, where permissions would not."""
        (self.package / "__pycache__").touch()


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_importing_every_name_compiles_nothing(install):
    program = """
        from tests.runtime.support import compiled_kernels
        with compiled_kernels() as compiled:
            from nqk import *
        print(compiled)
    """
    assert (install.run(program), install.kernels()) == ("[]", [])


@pytest.mark.parametrize("has_a_home", [True, False])
def test_kernels_go_into_the_package_only_without_a_home(install, has_a_home):
    if not has_a_home:
        install.home.touch()
    assert [install.run(FLOOR) for _ in range(2)] == ["1.0 compiled", "1.0 loaded"]
    [kernel] = install.kernels()
    assert kernel.is_relative_to(install.home / ".cache/nqk" if has_a_home else install.package)


def test_with_nothing_writable_calls_work_and_warmup_says_why(install):
    install.make_read_only()
    install.home.touch()
    assert (install.run(FLOOR), install.kernels()) == ("1.0 compiled", [])
    message, status = install.run(WARMUP).splitlines()
    assert status == "1"
    assert message.startswith("nqk: error: kernels cannot be cached in ")
    assert all(str(part) in message for part in (install.package, install.home, "NQK_CACHE_DIR"))


def test_warmup_fails_when_a_kernel_does_not_fit(install):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    install.options["PYTHONDONTWRITEBYTECODE"] = 1  # Python would keep its own cut-off files
    message, status = install.run(limit + WARMUP).splitlines()
    assert (status, install.kernels()) == ("1", [])
    assert message.startswith("nqk: error: a kernel could not be cached in ")


def test_several_processes_fill_an_empty_cache_at_once(install):
    wait = "import sys, nqk; nqk.round; print(flush=True); sys.stdin.readline()"
    with ExitStack() as stack:
        racers = [stack.enter_context(started(wait + FLOOR, **install.options)) for _ in range(3)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            print(file=racer.stdin, flush=True)
        assert [output_of(racer).split()[0] for racer in racers] == ["1.0"] * 3
    [kernel] = install.kernels()
    assert list(kernel.parent.iterdir()) == [kernel]
    assert install.run(FLOOR) == "1.0 loaded"


def editing(name):
    """A line of Python that edits a helper, in another file than the kernel's."""
    path = f"pathlib.Path('nqk/{name}')"
    return f"import pathlib; {path}.write_text({path}.read_text().replace(*{EDITS[name]!r}))\n"


def test_edits_to_shared_helpers_take_effect_and_leave_no_stale_kernel(install):
    edit = editing("_runtime/arithmetic.py")
    assert install.run(FLOOR + edit + AGAIN).splitlines() == ["1.0 compiled"] * 2
    assert install.run(FLOOR + AGAIN).splitlines() == ["2.0 compiled"] * 2
    assert install.run(editing("_kernels/floats.py") + FLOOR) == "3.0 compiled"
