"""A worker's side: sets up and times nqk's part of a case, one line of JSON at a time."""

import json
import os
import sys
import traceback
from contextlib import ExitStack

import nqk
from benchmarks.functions import at_half_speed, wrapped
from benchmarks.suites import BY_NAME
from benchmarks.timing import Contender, wait_for_idle_threads


class Server:
    def __init__(self) -> None:
        self._slowing, self._contender = ExitStack(), None

    def start(self, threads: int) -> str:
        nqk.set_num_threads(threads)
        return nqk.__file__

    def prepare(self, case: str, side: int, slowed: str | None) -> None:
        self._contender = None
        self._slowing.close()
        if slowed:
            self._slowing.enter_context(wrapped(slowed, at_half_speed))
        call = BY_NAME[case].work.contenders["nqk"](side)
        call()  # Compiles.
        wait_for_idle_threads()
        self._contender = Contender(call)

    def turn(self) -> float:
        return self._contender()


def main() -> None:
    replies, server = os.fdopen(os.dup(1), "w"), Server()
    os.dup2(2, 1)  # What a host prints is no reply.
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(server, method)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
