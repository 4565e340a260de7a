"""Compiling ahead in child processes."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import nqk
from devtools.gguf_models import save_llama
from nqk._runtime import ahead, cache, permission
from tests.cli.support import run_here, run_process
from tests.runtime.support import PATIENCE, started


def meet(folder):
    """Stands in for a kernel that is not cached. It ends when two processes have come."""
    cache.before_compiling()
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + PATIENCE
    while len(list(folder.iterdir())) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)


@pytest.fixture
def popen():
    with mock.patch.object(subprocess, "Popen", wraps=subprocess.Popen) as spy:
        yield spy
    nqk.set_num_threads(None)


@pytest.mark.parametrize(("threads", "calls"), [(2, 5), (8, 2)])
def test_children_share_the_work_within_the_thread_limit(popen, tmp_path, threads, calls):
    nqk.set_num_threads(threads)
    with permission.allowed(announce := mock.Mock()):
        ahead.compile_together([partial(meet, tmp_path)] * calls)
        [child] = {int(path.name) for path in tmp_path.iterdir()} - {os.getpid()}
        with pytest.raises(ProcessLookupError):
            os.kill(child, 0)
    assert popen.call_count == 1
    announce.assert_called_once_with(None)


@pytest.mark.parametrize("case", ["library", "one thread", "warm", "not writable"])
def test_no_child_starts_where_it_would_not_help(popen, tmp_path, monkeypatch, case):
    nqk.set_num_threads(1 if case == "one thread" else 2)
    calls = [int if case == "warm" else cache.before_compiling] * 3
    if case == "not writable":
        monkeypatch.setenv("NQK_CACHE_DIR", os.devnull)
    if case == "library":
        ahead.compile_together(calls)
    else:
        with permission.allowed(None):
            ahead.compile_together(calls)
    popen.assert_not_called()


@pytest.mark.parametrize("python", ["/bin/false", "absent"])
def test_the_parent_does_the_work_of_children_that_fail(popen, monkeypatch, python):
    def call():
        cache.before_compiling()
        done.append(None)

    done = []
    nqk.set_num_threads(2)
    monkeypatch.setattr(sys, "executable", python)
    with permission.allowed(None):
        ahead.compile_together([call] * 3)
    assert (popen.call_count, len(done)) == (1, 3)


def hold_open(fifo):
    """The reader sees the end of `fifo` only when this process is gone."""
    cache.before_compiling()
    with Path(fifo).open("w") as pipe:
        print("working", file=pipe, flush=True)
        time.sleep(PATIENCE)
        print("still here", file=pipe)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_busy_child_ends_with_its_parent(tmp_path, number):
    os.mkfifo(fifo := tmp_path / "fifo")
    program = f"""
        import functools, signal, sys, nqk
        from nqk._runtime import ahead, permission
        from tests.runtime.test_ahead import hold_open

        signal.signal(signal.SIGINT, signal.default_int_handler)
        nqk.set_num_threads(2)
        try:
            with permission.allowed(None):
                ahead.compile_meanwhile([functools.partial(hold_open, {str(fifo)!r})])
                sys.stdin.readline()
        except KeyboardInterrupt:
            sys.stdin.readline()  # A program that lives on keeps no child either.
    """
    with started(program) as parent, fifo.open() as pipe:
        assert pipe.readline() == "working\n"
        parent.send_signal(number)
        assert pipe.read() == ""
        assert parent.communicate() == ("", "")


def test_the_command_says_once_that_it_compiles_and_rehearses_just_what_it_needs(tmp_path):
    source, kernels = save_llama(tmp_path / "model.gguf", dtype=np.float32), tmp_path / "kernels"
    program = """if True:
        import sys
        from nqk._cli import main
        from nqk._pipeline import write
        from tests.runtime.support import compiled_kernels

        def write_tensors(*arguments, real=write._write_tensors):
            with compiled_kernels() as compiled:
                tallies = real(*arguments)
            assert not compiled, compiled
            return tallies

        write._write_tensors = write_tensors
        sys.exit(main())
    """
    arguments = "quantize", source, tmp_path / "out.gguf", "--format=Q4_0", "--pure", "--force"
    run = partial(run_process, *arguments, "--threads=2", NQK_CACHE_DIR=str(kernels))
    cold, warm = run(command=[sys.executable, "-c", program]), run()
    assert (cold.status, cold.err, cold.has_compiled) == (0, "", True)
    assert (warm.status, warm.err, warm.has_compiled) == (0, "", False)
    assert len(list(kernels.rglob("*.bin"))) == 2


def test_the_command_says_when_kernels_cannot_be_kept(capsys, monkeypatch):
    monkeypatch.setenv("NQK_CACHE_DIR", os.devnull)
    monkeypatch.setattr("nqk._cli.report.run", lambda _: cache.before_compiling())
    [line] = run_here(capsys, "report", "unused").err.splitlines()
    assert "happens on every run, since kernels cannot be cached in" in line
