"""Two workers that take turns at a case."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.compare.comparison import EARLIER, Trial
from benchmarks.compare.worker import Worker, WorkerError
from benchmarks.timing import Contest


class EarlierCodeError(Exception):
    """The earlier code cannot run a case, which says nothing against the tree."""


class Pair:
    def __init__(self, tree: Path, earlier: Path) -> None:
        self._tree, self._earlier = Worker(tree), Worker(earlier)

    def _ask_earlier(self, *request: object):
        try:
            return self._earlier.ask(*request)
        except WorkerError as error:
            raise EarlierCodeError(error) from None

    def contest(self, trial: Trial, rounds: int | None, is_brief: bool = False) -> Contest:
        with ThreadPoolExecutor(1) as pool:  # Both may have to import and compile.
            earlier = pool.submit(self._ask_earlier, "prepare", trial.case, trial.side, None)
            self._tree.ask("prepare", trial.case, trial.side, trial.slowed)
            earlier.result()
        turns = {
            "nqk": partial(self._tree.ask, "turn"),
            EARLIER: partial(self._ask_earlier, "turn"),
        }
        return Contest(turns, rounds, is_brief)

    def close(self) -> None:
        """A later contest gets new processes, and so new memory."""
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(Worker.close, (self._tree, self._earlier)))
