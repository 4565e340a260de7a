"""Fills the output, a few slabs at a time, here or on an executor's workers."""

import pickle
import queue
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

import nqk
from nqk._model.blueprint import Slot
from nqk._model.output import atomic_output, early_syncs
from nqk._model.plan import Plan, Step
from nqk._model.remote_shard import in_turn
from nqk._model.request import Request
from nqk._model.tensors import Bytes
from nqk._pipeline.encode import Encoder, Tally, hiding_warnings, rehearsals
from nqk._pipeline.overlap import overlapped
from nqk._runtime.ahead import compile_together
from nqk._storage import Encoded

_SECONDS_WITHOUT_WORKERS = 20  # long enough for Dask to restart one that died
# Once it has freed a block of this size, glibc reuses freed slabs, and their pages fault only once.
_KEPT_BY_THE_HEAP = 24 << 20

_T = TypeVar("_T")
_Done: TypeAlias = "tuple[int, Encoded, Tally]"


def write(plan: Plan, request: Request, sources: Sequence[Path]) -> dict[str, Tally]:
    """Makes the output whole or not at all. Returns each tensor's tally."""
    destination = Path(request.destination)
    beside = {destination.with_name(name): other for name, other in plan.beside.items()}
    return write_together(beside | {destination: plan}, request, sources)[destination]


def write_together(
    plans: Mapping[Path, Plan], request: Request, sources: Sequence[Path]
) -> dict[Path, dict[str, Tally]]:
    """A shard from the hub serves all the files in its turn. None is named until all are whole."""
    steps = [(path, step) for path, plan in plans.items() for step in plan.steps]
    done, total = 0, sum(step.tensor.size for _, step in steps)

    def advance(weights: int) -> None:
        nonlocal done
        done += weights
        if request.progress:
            request.progress(done, total)

    calls = list(rehearsals(step for _, step in steps)) if request.executor is None else []
    if request.compiles_ahead:
        compile_together(calls)
    for call in calls:  # What is left compiles on this thread, where Ctrl-C can stop it.
        call()
    with ExitStack() as stack:
        roots, force = {}, request.force
        for path, plan in plans.items():
            output = atomic_output(path, sources, plan.blueprint, force=force, origins=plan.origins)
            roots[path] = stack.enter_context(output)
            # Workers create nothing, so a late one leaves nothing behind.
            plan.blueprint.create(roots[path])
        if (executor := request.executor) is not None:
            return {p: dict(_write_on(executor, plans[p], roots[p], advance)) for p in plans}
        tasks = [(s, plans[path].blueprint.slots[s.tensor.name], roots[path]) for path, s in steps]
        tallies: dict[Path, dict[str, Tally]] = {path: {} for path in plans}
        for (path, step), tally in zip(steps, _write_tensors(tasks, advance), strict=True):
            tallies[path][step.tensor.name] = tally
        return tallies


def write_tensor(step: Step, slot: Slot, root: Path) -> Tally:
    """A worker's task."""
    return _write_tensors([(step, slot, root)])[0]


def _write_tensors(
    tasks: Sequence[tuple[Step, Slot, Path]], advance: Callable[[int], None] | None = None
) -> list[Tally]:
    """This thread reads and writes the slabs in order, and all threads encode those in between.

    A worker has no `advance`. It syncs what it wrote, since its machine may fail afterwards.
    """
    steps, totals = [step for step, _, _ in tasks], [Tally()] * len(tasks)

    def encode(number: int, encoder: Encoder, first: int, slab: Bytes) -> _Done:
        return number, *encoder.encode(first, slab)

    def calls() -> Generator[tuple[int, Callable[[], _Done]], None, None]:
        for number in in_turn(range(len(steps)), lambda number: steps[number].tensor.file):
            encoder = Encoder(steps[number])
            for first, slab in encoder.slabs():
                yield len(slab), partial(encode, number, encoder, first, slab)

    np.empty(_KEPT_BY_THE_HEAP, np.uint8)
    with (
        hiding_warnings(step.storage for step in steps),
        early_syncs() as note_written,
        closing(calls()) as waiting,
        closing(overlapped(waiting)) as results,
    ):
        for number, own in groupby(results, itemgetter(0)):
            _, slot, root = tasks[number]
            with slot.filling(root, sync=advance is None) as append:
                for _, encoded, tally in own:
                    append(encoded)
                    note_written(root / slot.file, encoded.nbytes)
                    totals[number] += tally
                    if advance:
                        advance(tally.weights)
    return totals


class _Task:
    """Unpickling it runs it. So a scheduler sees only bytes, and needs no nqk."""

    def __init__(self, step: Step, slot: Slot, root: Path) -> None:
        self._arguments = pickle.dumps((step, slot, root))

    def __reduce__(self) -> tuple[Callable[..., Tally], tuple[str, bytes]]:
        return _run_task, (nqk.__version__, self._arguments)


def _run_task(version: str, arguments: bytes) -> Tally:
    if version != nqk.__version__:
        raise ValueError(
            f"a worker has nqk {nqk.__version__}, and this run needs {version};"
            " install that on every worker"
        )
    return write_tensor(*pickle.loads(arguments))


def _write_on(
    executor: Executor, plan: Plan, root: Path, advance: Callable[[int], None]
) -> Iterator[tuple[str, Tally]]:
    """`executor` may also be a Dask client, whose own futures outlive a lost worker."""
    pending: dict[Future[Any], Step] = {}
    finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    try:
        # The largest first, so that the workers finish together.
        for step in sorted(plan.steps, key=lambda step: -step.tensor.size):
            task = pickle.dumps(_Task(step, plan.blueprint.slots[step.tensor.name], root))
            pending[future := executor.submit(pickle.loads, task)] = step
            future.add_done_callback(finished.put)
        advance(0)
        while pending:
            future = _wait_for(finished.get, executor)
            outcome = _wait_for(partial(_outcome, future), executor)
            if isinstance(outcome, BaseException):
                raise outcome
            yield pending.pop(future).tensor.name, outcome
            advance(outcome.weights)
    finally:
        for future in pending:
            future.cancel()


def _outcome(future: Future[Tally], timeout: float) -> Tally | BaseException:
    """Dask leaves a result on its worker until it is asked for, so a finished one may be lost."""
    return future.exception(timeout) or future.result(timeout)


def _wait_for(get: Callable[..., _T], executor: Any) -> _T:
    """Dask would wait for ever with no workers. A client with its own cluster may start some."""
    is_remote_cluster = hasattr(executor, "nthreads") and executor.cluster is None
    last_seen = time.monotonic()
    while time.monotonic() - last_seen < _SECONDS_WITHOUT_WORKERS:
        with suppress(queue.Empty, TimeoutError):
            return get(timeout=_SECONDS_WITHOUT_WORKERS / 4)
        if not is_remote_cluster or executor.nthreads():
            last_seen = time.monotonic()
    raise ValueError(
        f"the Dask cluster has had no workers for {_SECONDS_WITHOUT_WORKERS} seconds;"
        " start some, and run this again"
    )
