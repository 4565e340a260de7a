"""Fills the shards' files, here or on an executor's workers."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, as_completed
from pathlib import Path

from nqk._calibration.outcome import Calibration
from nqk._files.errors import CheckpointError
from nqk._files.results import Progress
from nqk._files.safetensors.plan import Shard
from nqk._files.safetensors.slabs import write_tensor
from nqk._files.safetensors.writer import Writer
from nqk._files.tally import Tally


def write_shards(
    shards: Mapping[Path, Shard],
    executor: Executor | None,
    progress: Progress | None,
    calibration: Calibration,
) -> dict[str, Tally]:
    """The tally of each tensor that was converted."""
    done, total = 0, sum(shard.weights for shard in shards.values())

    def advance(weights: int) -> None:
        nonlocal done
        done += weights
        if progress:
            progress(done, total)

    tallies: dict[str, Tally] = {}
    for path in shards:
        path.touch()  # Workers create nothing, so a late one leaves nothing after a failure.
    if executor is None:
        for path, shard in shards.items():
            tallies |= write_shard(path, shard, calibration, advance)
        return tallies
    futures = {}
    try:
        for path, shard in shards.items():
            futures[executor.submit(write_shard, path, shard, calibration)] = shard
        advance(0)
        for future in as_completed(futures):
            tallies |= future.result()
            advance(futures[future].weights)
    finally:
        for future in futures:
            future.cancel()
    return tallies


def write_shard(
    path: Path, shard: Shard, calibration: Calibration, advance: Callable[[int], None] | None = None
) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    _check_wanted(path)
    with path.open("r+b") as file:
        writer = Writer(file, shard.entries(), shard.metadata)
        for planned in shard.tensors:
            total = Tally()
            for tally in write_tensor(writer, planned, calibration.tensor(planned.source.name)):
                total += tally
                _check_wanted(path)
                if advance:
                    advance(tally.weights)
            if not planned.reason:
                tallies[planned.source.name] = total
        writer.check_filled()
    return tallies


def _check_wanted(path: Path) -> None:
    """A run that fails removes its files, which also tells its workers to stop."""
    if not path.exists():
        raise CheckpointError(f"{path} was removed, or is on storage that a worker does not share")
