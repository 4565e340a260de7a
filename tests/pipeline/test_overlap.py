"""Slabs are encoded side by side, while the calling thread reads, writes and reports."""

import errno
import os
import threading
from contextlib import closing
from contextvars import ContextVar
from functools import partial

import numpy as np
import pytest

import nqk
from devtools.gguf_models import save_llama
from nqk._api.error import squared_error, squared_error_of_blocks
from nqk._pipeline.overlap import overlapped
from tests.support.cases import weights
from tests.support.compare import threads

PATIENCE = 20  # seconds, which only a failing test waits


@pytest.mark.parametrize(("count", "shares"), [(1, [1]), (2, [1, 1]), (10, [2, 2, 3, 3])])
def test_calls_run_at_once_and_share_the_threads_and_the_context(count, shares):
    together, setting = threading.Barrier(len(shares), timeout=PATIENCE), ContextVar("setting")
    setting.set("kept")

    def call():
        together.wait()
        return nqk.get_num_threads(), setting.get()

    with threads(count):
        assert sorted(overlapped([(1, call)] * len(shares))) == [(n, "kept") for n in shares]
        assert nqk.get_num_threads() == count


@threads(6)
def test_a_lone_call_has_every_thread():
    assert list(overlapped([(1, nqk.get_num_threads)])) == [6]


@threads(64)
def test_results_come_in_order_and_few_calls_wait():
    made = []
    calls = ((5, made.append(number) or partial(int, number)) for number in range(200))
    for expected, number in enumerate(overlapped(calls)):
        assert number == expected and len(made) <= number + 8
    assert number == 199


@threads(2)
def test_the_first_error_in_order_is_raised_though_a_later_one_came_sooner():
    has_failed = threading.Event()

    def first():
        assert has_failed.wait(PATIENCE)
        raise ValueError("first")

    def second():
        has_failed.set()
        raise ValueError("second")

    with pytest.raises(ValueError, match="first"):
        list(overlapped([(1, first), (1, second)]))


@threads(2)
def test_closing_waits_for_the_calls_that_began_and_drops_the_rest():
    has_begun, may_end, ended = threading.Event(), threading.Event(), []

    def slow():
        has_begun.set()
        ended.append(may_end.wait(PATIENCE))

    def calls():
        yield from [(1, slow), (1, partial(ended.append, "dropped"))]
        assert has_begun.wait(PATIENCE)
        threading.Timer(0.2, may_end.set).start()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), closing(overlapped(calls())) as results:
        next(results)
    assert ended == [True]


def test_the_file_and_the_summary_are_the_same_on_any_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("nqk._model.tensors.SLAB_WEIGHTS", 50 * 256)
    source, out, callers, runs = save_llama(tmp_path / "in.gguf"), tmp_path / "out.gguf", set(), []

    def progress(*_):
        callers.add(threading.get_ident())

    for count in (1, 2, 7):
        with threads(count):
            result = nqk.quantize_file(source, out, "Q8_0", force=True, progress=progress)
        runs.append((result, out.read_bytes()))
    assert runs[0] == runs[1] == runs[2]
    assert callers == {threading.get_ident()}


def test_a_failed_early_sync_fails_the_run(tmp_path, monkeypatch):
    """Linux reports a lost write to one sync only, so the final one would succeed."""
    source, real, failures = save_llama(tmp_path / "in.gguf"), os.fsync, [errno.EIO]
    has_failed = threading.Event()

    def fsync(descriptor):
        if threading.current_thread() is not threading.main_thread() and failures:
            has_failed.set()
            raise OSError(failures.pop(), "lost")
        real(descriptor)

    monkeypatch.setattr("nqk._model.output._BYTES_BETWEEN_SYNCS", 1)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"lost.*out\.gguf"):
        nqk.quantize_file(
            source, tmp_path / "out.gguf", "Q8_0", progress=lambda *_: has_failed.wait(PATIENCE)
        )
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("rows", [1, 9 * 256 + 3])
@pytest.mark.parametrize("format", ["q8_0", "q4_k"])
def test_the_error_of_blocks_is_that_of_their_values(format, rows, dtype):
    q = nqk.quantize(x := np.asarray(weights((rows, 256)), dtype), format)
    assert squared_error_of_blocks(x, q) == squared_error(x, nqk.dequantize(q, dtype="float64"))
