"""Child processes that make small calls for their parent, and end when it does.

They are new interpreters: a fork is unsafe beside threads, and `multiprocessing` would run the
program's main module again. A child that fails costs only time, since the parent compiles whatever
is missing when it needs it.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import BinaryIO, NoReturn

_START = "import sys; sys.path[:] = sys.argv[1:]; from nqk._runtime.children import serve; serve()"
_ONE_THREAD = {"NQK_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_READY = b"ready\n"
_SECONDS_BETWEEN_LOOKS = 0.02  # On Windows, Ctrl-C ends no wait that lacks a timeout.


class Children:
    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        self._waiting, self._total = deque(calls), len(calls)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._feeders: list[threading.Thread] = []
        self._busy: set[int] = set()

    def start(self, count: int) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            return
        with contextlib.suppress(OSError, RuntimeError):  # no process or thread to be had
            for _ in range(count):
                process = subprocess.Popen(
                    [sys.executable, "-c", _START, *map(str, sys.path)],
                    env=os.environ | _ONE_THREAD,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
                self._processes.append(process)
                feeder = threading.Thread(target=self._feed, args=(process,), daemon=True)
                feeder.start()
                self._feeders.append(feeder)

    def _feed(self, process: "subprocess.Popen[bytes]") -> None:
        """A child gets a call only when it is ready, so nobody waits for one that starts slowly."""
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(OSError, IndexError), process.stdin, process.stdout:
                for line in process.stdout:
                    if line.endswith(_READY):
                        self._busy.add(process.pid)
                        pickle.dump(pickle.dumps(self._waiting.popleft()), process.stdin)
                        process.stdin.flush()
        finally:
            self._busy.discard(process.pid)

    def finish(self, progress: Callable[[int, int], None] = lambda *_: None) -> None:
        """Make the calls that no child has taken, and wait for the others."""
        while self._waiting:
            try:
                call = self._waiting.popleft()
            except IndexError:
                break
            call()
            progress(max(self._total - len(self._waiting) - len(self._busy), 0), self._total)
        for process, feeder in zip(self._processes, self._feeders, strict=False):
            while process.pid in self._busy:
                feeder.join(_SECONDS_BETWEEN_LOOKS)
        self.end()

    def end(self) -> None:
        self._waiting.clear()
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


def serve() -> NoReturn:
    """A child's whole life."""
    calls: SimpleQueue[bytes] = SimpleQueue()
    try:
        # On Windows, loading a library can hang while another thread reads standard input itself.
        pipe = os.fdopen(os.dup(0), "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        threading.Thread(target=_listen, args=(pipe, calls), daemon=True).start()
        import nqk._runtime.jit  # noqa: F401

        while True:
            os.write(sys.stdout.fileno(), _READY)
            pickle.loads(calls.get())()
    finally:
        os._exit(1)


def _listen(pipe: BinaryIO, calls: "SimpleQueue[bytes]") -> NoReturn:
    """The pipe closes however the parent ends, even if it is killed."""
    try:
        while True:
            calls.put(pickle.load(pipe))
    finally:
        os._exit(0)
