"""Fills the output, a tensor at a time, here or on an executor's workers."""

import pickle
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import nqk
from nqk._model.blueprint import Slot
from nqk._model.output import atomic_output
from nqk._model.plan import Plan, Request, Step
from nqk._pipeline.encode import Encoder, Tally, rehearsals
from nqk._runtime.ahead import compile_together

_SECONDS_WITHOUT_WORKERS = 20  # long enough for Dask to restart one that died


def write(plan: Plan, request: Request) -> dict[str, Tally]:
    """Makes the output whole or not at all. Returns each tensor's tally."""
    done, total = 0, sum(step.tensor.size for step in plan.steps)

    def advance(weights: int) -> None:
        nonlocal done
        done += weights
        if request.progress:
            request.progress(done, total)

    if request.compiles_ahead:
        compile_together(rehearsals(plan.steps))
    destination, sources = Path(request.destination), plan.sources(request)
    blueprint = plan.blueprint
    with atomic_output(
        destination,
        sources,
        force=request.force,
        names=blueprint.names,
        shards=blueprint.shards,
        origins=plan.origins,
    ) as root:
        blueprint.create(root)  # Workers create nothing, so a late one leaves nothing behind.
        if request.executor is not None:
            return dict(_write_on(request.executor, plan, root, advance))
        return {
            step.tensor.name: write_tensor(step, blueprint.slots[step.tensor.name], root, advance)
            for step in plan.steps
        }


def write_tensor(
    step: Step, slot: Slot, root: Path, advance: Callable[[int], None] | None = None
) -> Tally:
    """A worker has no `advance`. It syncs what it wrote, since its machine may fail afterwards."""
    total, encoder = Tally(), Encoder(step)
    with slot.filling(root, sync=advance is None) as append:
        for first, slab in encoder.slabs():
            encoded, tally = encoder.encode(first, slab)
            append(encoded)
            total += tally
            if advance:
                advance(tally.weights)
    return total


class _Task:
    """Unpickling it runs it. So a scheduler sees only bytes, and needs no nqk."""

    def __init__(self, step: Step, slot: Slot, root: Path) -> None:
        self._arguments = pickle.dumps((step, slot, root))

    def __reduce__(self) -> tuple[Callable[..., Tally], tuple[str, bytes]]:
        return _run_task, (nqk.__version__, self._arguments)


def _run_task(version: str, arguments: bytes) -> Tally:
    if version != nqk.__version__:
        raise ValueError(f"a worker has nqk {nqk.__version__}, and this run needs {version}")
    return write_tensor(*pickle.loads(arguments))


def _write_on(
    executor: Executor, plan: Plan, root: Path, advance: Callable[[int], None]
) -> Iterator[tuple[str, Tally]]:
    pending: dict[Future[Any], Step] = {}
    finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    repeated: set[str] = set()

    def submit(step: Step) -> None:
        task = pickle.dumps(_Task(step, plan.blueprint.slots[step.tensor.name], root))
        pending[future := executor.submit(pickle.loads, task)] = step
        future.add_done_callback(finished.put)

    try:
        # The largest first, so that the workers finish together.
        for step in sorted(plan.steps, key=lambda step: -step.tensor.size):
            submit(step)
        advance(0)
        while pending:
            step = pending.pop(future := _next_finished(finished, executor))
            # Dask's executor gives this error if a worker dies just after handing over a result.
            if isinstance(future.exception(), TypeError) and step.tensor.name not in repeated:
                repeated.add(step.tensor.name)
                submit(step)
                continue
            yield step.tensor.name, (tally := future.result())
            advance(tally.weights)
    finally:
        for future in pending:
            future.cancel()


def _next_finished(finished: "queue.SimpleQueue[Future[Any]]", executor: Executor) -> Future[Any]:
    staffed = time.monotonic()
    while time.monotonic() - staffed < _SECONDS_WITHOUT_WORKERS:
        try:
            return finished.get(timeout=1)
        except queue.Empty:
            staffed = time.monotonic() if _has_workers(executor) else staffed
    raise ValueError(f"the Dask cluster has had no workers for {_SECONDS_WITHOUT_WORKERS} seconds")


def _has_workers(executor: Executor) -> bool:
    """Only Dask waits for ever without any. A cluster that adapts is about to start some."""
    client = getattr(executor, "_client", None)
    if client is None or not hasattr(client, "nthreads"):
        return True
    return bool(getattr(client.cluster, "_adaptive", None) or client.nthreads())
