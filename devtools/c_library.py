"""Compile C sources into a cached shared library, and load it through cffi."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import cffi

from devtools import ROOT

FLAGS = ["-std=c11", "-O2", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-fPIC", "-shared"]


def compile_library(folder):
    """The library of every C file under `folder`. CC, CFLAGS and LDFLAGS are honoured."""
    command = shlex.split(os.environ.get("CC") or "cc") + FLAGS
    for name in ("CFLAGS", "LDFLAGS"):
        command += shlex.split(os.environ.get(name, ""))
    contents = [(path.name, path.read_bytes()) for path in sorted(folder.rglob("*.[ch]"))]
    digest = hashlib.sha256(repr((command, platform.machine(), contents)).encode()).hexdigest()
    library = ROOT / "build" / f"{folder.name}-{digest[:16]}.so"
    if library.exists():
        return library

    library.parent.mkdir(exist_ok=True)
    # Built aside and then renamed, so that a parallel run never loads half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch, library.name)
        command += [*map(str, sorted(folder.rglob("*.c"))), "-o", str(built), "-lm"]
        try:
            run = subprocess.run(command, capture_output=True, text=True, check=False)
        except FileNotFoundError:
            message = f"the tests need a C compiler: {command[0]} was not found; set CC"
            raise RuntimeError(message) from None
        if run.returncode:
            raise RuntimeError(f"{shlex.join(command)} failed:\n{run.stderr}")
        built.replace(library)
    return library


def load(folder):
    """(ffi, library) for `folder`, whose headers, and then its subfolders', are declarations."""
    ffi = cffi.FFI()
    for header in [*sorted(folder.glob("*.h")), *sorted(folder.glob("*/*.h"))]:
        lines = header.read_text(encoding="utf-8").splitlines()
        ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
    return ffi, ffi.dlopen(str(compile_library(folder)))
