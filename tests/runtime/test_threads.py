import os
import threading
import time

import pytest

import nqk
from nqk._runtime.parallel import parallel_for

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
SHOW = "import nqk; print(nqk.get_num_threads())"


@pytest.fixture(autouse=True)
def default_threads():
    yield
    nqk.set_num_threads(None)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, CORES),
        ({"NQK_NUM_THREADS": 1}, 1),
        ({"NUMBA_NUM_THREADS": 1}, 1),
        ({"NQK_NUM_THREADS": 999, "NUMBA_NUM_THREADS": 1}, CORES),
        ({"NQK_NUM_THREADS": ""}, CORES),
    ],
)
def test_the_environment_limits_the_default(python, variables, expected):
    assert python(SHOW, **variables) == str(expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity here")
def test_the_default_follows_affinity(python):
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert python(pin + SHOW) == "1"


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5"])
def test_a_bad_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("NQK_NUM_THREADS", text)
    with pytest.raises(ValueError, match=f"NQK_NUM_THREADS .* not '{text}'"):
        nqk.get_num_threads()


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_exactly_the_threads_that_were_set_cover_the_range(threads):
    nqk.set_num_threads(threads)
    everyone, seen = threading.Barrier(threads, timeout=30), set()

    def body(start, stop):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            everyone.wait()
        return start, stop

    starts, stops = zip(*parallel_for(body, 10**7 + 1, multiple=48), strict=True)
    assert len(seen) == threads
    assert (*starts, 10**7 + 1) == (0, *stops)
    assert all(start % 48 == 0 for start in starts)


def test_small_work_stays_on_the_calling_thread():
    nqk.set_num_threads(3)
    assert parallel_for(lambda *_: threading.get_ident(), 100_000) == [threading.get_ident()]


def test_an_error_waits_for_the_other_threads():
    nqk.set_num_threads(2)
    caller, both, finished = threading.get_ident(), threading.Barrier(2, timeout=30), []

    def body(start, stop):
        both.wait()
        if threading.get_ident() == caller:
            raise KeyError
        time.sleep(0.2)
        finished.append(start)

    with pytest.raises(KeyError):
        parallel_for(body, 10**8)
    assert len(finished) == 1
