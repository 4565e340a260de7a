"""Programs in new processes, and what those programs import."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager, suppress

import numpy as np

import nqk
from nqk._runtime.parallel import parallel_for
from tests import ROOT

PATIENCE = 600
"""Seconds until a process counts as hung."""


@contextmanager
def started(program, *, cwd=ROOT, **variables):
    """A running program. A variable that is None is left out of its environment."""
    inherited = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program)],
        env={k: str(v) for k, v in (inherited | variables).items() if v is not None},
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def output_of(process):
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, err
    return out.strip()


def run_python(program, **options):
    """Runs a program in a new process, and returns what it printed."""
    with started(program, **options) as process:
        return output_of(process)


@contextmanager
def compiled_kernels():
    """Yields a list that gets the name of each function that Numba compiles."""
    from numba.core import event

    names = []
    with event.install_recorder("numba:compile") as recorder:
        yield names
    names += [e.data["dispatcher"].py_func.__name__ for _, e in recorder.buffer if e.is_end]


def floors_rightly(seed):
    """Whether a call that is large enough for several threads gives NumPy's result."""
    x = np.random.default_rng(seed).random(1 << 21, np.float32) * 100
    return np.array_equal(nqk.round(x, "floor"), np.floor(x))


def threads_that_work(count=3):
    """How many threads take part in a call that is given `count`. It fails if one never comes."""
    everyone, seen = threading.Barrier(count, timeout=PATIENCE / 2), set()

    def body(start, stop):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            everyone.wait()

    nqk.set_num_threads(count)
    parallel_for(body, 10**7)
    return len(seen)


def use_in_a_worker(seed):
    return threads_that_work(), floors_rightly(seed)
