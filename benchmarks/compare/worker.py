"""A child process that imports nqk from a given folder, and the benchmarks from this tree."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nqk
from devtools import ROOT


class WorkerError(Exception):
    """The code in that folder could not do what it was asked."""


class Worker:
    """Starts at the first request, and again after it has died or was closed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._process: subprocess.Popen | None = None

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "benchmarks.compare.serve"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (self._folder, ROOT)))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if not Path(found := self.ask("start", nqk.get_num_threads())).is_relative_to(
            self._folder / "nqk"
        ):
            self.close()
            raise WorkerError(f"nqk came from {found}, and not from {self._folder}")

    def ask(self, method: str, *arguments: object):
        """Calls a method of `serve.Server`."""
        if not self._process:
            self._start()
        with suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise WorkerError(f"its process ended with status {self.close()}")
        if "error" in (reply := json.loads(line)):
            raise WorkerError(reply["error"])
        return reply["result"]

    def close(self) -> int | None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError):
                process.stdin.close()
            process.stdout.close()
        return process and process.wait()
