"""Inside a program that has its own threads, children and signals."""

import pytest

from tests.support.flush import flushed_subnormals


def test_many_threads_make_their_first_calls_at_once(python, tmp_path):
    program = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, nqk
        from tests.runtime.support import floors_rightly

        def casts_rightly(seed):
            x = np.random.default_rng(seed).random(1 << 20, np.float32)
            return np.array_equal(nqk.cast(x, "float16"), x.astype(np.float16))

        def work(seed):
            together.wait()
            check = casts_rightly if seed % 2 else floors_rightly
            return sum(check(seed + 16 * turn) for turn in range(3))

        nqk.set_num_threads(3)
        together = threading.Barrier(16)
        with ThreadPoolExecutor(16) as pool:
            print(sum(pool.map(work, range(16))))
    """
    assert python(program, NQK_CACHE_DIR=tmp_path) == "48"


def test_a_fork_after_use(python):
    program = """
        import os, sys
        from tests.runtime.support import use_in_a_worker

        print(*use_in_a_worker(0), flush=True)
        if not (child := os.fork()):
            print(*use_in_a_worker(1))
            sys.exit()
        print(os.waitpid(child, 0)[1], *use_in_a_worker(2))
    """
    assert python(program).splitlines() == ["3 True", "3 True", "0 3 True"]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_multiprocessing(python, method):
    program = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        from tests.runtime.support import use_in_a_worker

        use_in_a_worker(0)
        with ProcessPoolExecutor(2, multiprocessing.get_context({method!r})) as pool:
            print(list(pool.map(use_in_a_worker, range(4))))
    """
    assert python(program) == str([(3, True)] * 4)


def test_a_limit_of_one_starts_no_thread_and_can_be_lifted(python):
    program = """
        import threading, nqk
        from tests.runtime.support import floors_rightly

        print(floors_rightly(0), threading.active_count())
        nqk.set_num_threads(2)
        print(floors_rightly(0), threading.active_count())
        nqk.set_num_threads(None)
        print(nqk.get_num_threads())
    """
    assert python(program, NQK_NUM_THREADS=1).splitlines() == ["True 1", "True 2", "1"]


def test_calls_with_no_thread_to_be_had_and_at_exit(python):
    program = """
        import atexit, threading, nqk
        from unittest import mock
        from tests.runtime.support import floors_rightly

        nqk.set_num_threads(3)
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
            print(floors_rightly(0))
        atexit.register(lambda: print(floors_rightly(1)))
    """
    assert python(program).split() == ["True", "True"]


def test_a_process_that_flushes_subnormals_from_its_start(python):
    with flushed_subnormals():
        pass  # skips where the CPU cannot flush
    program = """
        import numpy as np, nqk
        from tests.support.flush import flushed_subnormals

        least = np.ones(1 << 22, np.uint32).view(np.float32)
        nqk.set_num_threads(3)
        with flushed_subnormals():
            print(np.unique(nqk.round(least, "ceil")))
    """
    assert python(program) == "[1.]"


@pytest.mark.parametrize("lands_after", [1, 2])
def test_ctrl_c_while_threads_start_stops_the_work_and_lets_the_process_end(python, lands_after):
    program = f"""
        import threading, time, nqk
        from nqk._runtime import float_mode
        from nqk._runtime.parallel import parallel_for

        start, threads, ranges, pressed = threading.Thread.start, [], [], threading.Event()

        def interrupted_start(thread):
            start(thread)
            threads.append(thread)
            if len(threads) == {lands_after}:
                pressed.set()
                raise KeyboardInterrupt

        def body(start, stop):
            pressed.wait()
            time.sleep(0.05)
            ranges.append(start)

        threading.Thread.start = interrupted_start
        nqk.set_num_threads(3)
        try:
            parallel_for(body, 1 << 38)  # 1,024 ranges and more
        except KeyboardInterrupt:
            at_return = len(ranges)
            time.sleep(0.3)
            print(at_return < 1000, len(ranges) == at_return)
    """
    assert python(program) == "True True"


def test_ctrl_c_during_a_long_gptq(python):
    """Judged by the work done after the signal, which a busy machine does not change."""
    program = """
        import signal, threading, numpy as np, nqk
        from nqk._api import solver
        from nqk._runtime import parallel

        signal.signal(signal.SIGINT, signal.default_int_handler)
        weight = np.tile(np.linspace(-1, 1, 2048, dtype=np.float32), (256 * 64, 1))
        hessian = np.eye(2048, dtype=np.float32)
        solve_panel, wait = solver.solve_panel, parallel.wait
        panels, pressed, caller_stopped = [], threading.Event(), threading.Event()

        def small_loss():
            return nqk.gptq(weight[:2, :64], hessian[:64, :64], "int4", block=32).loss

        def watched_panel(*arguments):
            panels.append(None)
            if threading.current_thread() is threading.main_thread():
                pressed.set()
                signal.raise_signal(signal.SIGINT)
            caller_stopped.wait()  # or it could finish while the caller waits for a core
            return solve_panel(*arguments)

        def watched_wait(helpers):
            if pressed.is_set():
                caller_stopped.set()
            wait(helpers)

        nqk.set_num_threads(2)
        before = small_loss()
        solver.solve_panel, parallel.wait = watched_panel, watched_wait
        try:
            nqk.gptq(weight, hessian, "int4", block=32)
        except KeyboardInterrupt:
            solver.solve_panel = solve_panel
            print(len(panels), small_loss() == before)
    """
    panels, still_works = python(program).split()
    assert still_works == "True"
    multiply_adds = int(panels) * 64 * 2048**2 // 2
    assert multiply_adds < 5e9  # well under a second of one core; the whole layer has 3.4e10


@pytest.mark.parametrize(
    ("callback", "is_finished"),
    [("add_ir_module", False), ("_raw_object_cache_notify", True)],
    ids=["while lowering", "inside a callback of LLVM's"],
)
def test_ctrl_c_stops_the_compiler_and_leaves_it_whole(python, tmp_path, callback, is_finished):
    program = f"""
        import os, signal, sys
        from nqk import round

        def press(frame, *_):
            if frame.f_code.co_name == {callback!r}:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stderr = sys.stdout
        sys.setprofile(press)
        try:
            round([1.5])
        except KeyboardInterrupt:
            print(bool(os.listdir({str(tmp_path)!r})), round([1.5]))
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert python(program, NQK_CACHE_DIR=tmp_path).splitlines() == [f"{is_finished} [2.]", "True"]


def test_a_host_that_turns_numba_off_is_told_so(python):
    program = """
        from nqk import *
        try:
            round([1.5])
        except RuntimeError as error:
            print(error)
    """
    assert "unset NUMBA_DISABLE_JIT" in python(program, NUMBA_DISABLE_JIT=1)
