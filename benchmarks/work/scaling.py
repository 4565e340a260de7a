"""The same job beside fewer peers: for its scaling with threads and with size."""

import nqk
from benchmarks.case import Call, Work


def beside_one_thread(work: Work) -> Work:
    def on_one_thread(side: int) -> Call:
        call, threads = work.contenders["nqk"](side), nqk.get_num_threads()

        def run() -> object:
            nqk.set_num_threads(1)
            try:
                return call()
            finally:
                nqk.set_num_threads(threads)

        return run

    return Work({"nqk": work.contenders["nqk"], "one thread": on_one_thread})


def beside(work: Work, *peers: str) -> Work:
    return Work({name: work.contenders[name] for name in ("nqk", *peers)})
