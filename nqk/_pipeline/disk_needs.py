"""The room that a run will take on each disk, from its plan and before any download."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nqk._calibration.settings import Settings
from nqk._calibration.store import Store
from nqk._errors import keyword
from nqk._formats import ROW
from nqk._model.container import Container, MixedContainer
from nqk._model.disk_space import Need
from nqk._model.plan import Plan, Step
from nqk._model.reading import SourceFile
from nqk._model.remote_shard import RemoteShard
from nqk._model.request import Request

_BLOCK_NUMBER = re.compile(r"\.\d+\.")


def largest_output(
    container: Container, candidates: Sequence[Sequence[Step]], smallest: Plan
) -> int:
    """The output's bytes. Under a budget, the most that it may take."""
    blueprint, budget = smallest.blueprint, container.request.budget
    if not (budget and isinstance(container, MixedContainer)):
        return blueprint.nbytes
    stored = container.stored_as
    largest = blueprint.nbytes + sum(stored(own[-1])[1] - stored(own[0])[1] for own in candidates)
    tensors = int((budget.bits or 0) * sum(step.tensor.size for step in smallest.steps) / 8)
    return min(largest, budget.size or blueprint.nbytes - blueprint.tensor_bytes + tensors)


def disk_needs(
    plan: Plan, request: Request, settings: Settings, outputs: Sequence[int]
) -> Iterator[Need]:
    """`outputs` has the bytes of each model that the run writes."""
    destination = Path(request.destination)
    beside = Path(os.path.realpath(destination)).parent
    if not request.dry_run:
        further = sum(other.blueprint.nbytes for other in plan.beside.values())
        yield Need(beside, sum(outputs) + further, "the output")
        if request.is_calibrated:
            work = _calibration_bytes(plan, settings, outputs) - _saved_bytes(destination)
            yield Need(beside, work, "the calibration's work")
    shards, copies = _remote_sizes(plan.model.files), _remote_sizes(plan.blueprint.copies.values())
    if not (shards or copies) or (request.dry_run and not request.budget):
        return
    if request.shard_by_shard:
        held = (f.size for f in plan.model.files if isinstance(f, RemoteShard) and f.is_here)
        yield Need(beside, max(shards, default=0) - max(held, default=0), "one shard")
        yield Need(beside, sum(copies), "the files beside the weights")
        return
    from nqk._model.hub import cache_need  # The hub's client is slow to import.

    need = cache_need(sum(shards) + sum(copies))
    if shards[1:] and not (request.is_calibrated or request.executor):
        advice = f"{keyword('shard_by_shard')} downloads only {max(shards):,} at a time"
        need = need._replace(advice=f"{advice}; or {need.advice}")
    yield need


def _remote_sizes(files: Iterable[SourceFile]) -> list[int]:
    return [f.size for f in set(files) if f.location is None or isinstance(f, RemoteShard)]


def _calibration_bytes(plan: Plan, settings: Settings, outputs: Sequence[int]) -> int:
    """About the most by which the store adds to the room that the outputs will take."""
    from nqk._calibration.corpus import BACKWARD_TOKENS, HELD_OUT_SHARE  # It imports torch.
    from nqk._calibration.row_feedback import FEEDBACK_ROWS

    matrices = [step.tensor for step in plan.steps if step.tensor.shape[1:]]
    # Most matrices read the residual stream.
    widths = Counter(tensor.shape[-1] for tensor in matrices)
    width = max(widths, key=widths.__getitem__, default=0)
    blocks = len({found[0] for t in matrices if (found := _BLOCK_NUMBER.search(t.name))})
    tokens = math.prod(settings.shape) * (HELD_OUT_SHARE + 1) // HELD_OUT_SHARE
    streams = 4 * tokens * width * (len(outputs) + 1)
    integers = sum(map(_unpacked_bytes, plan.steps))
    walk = (integers or sum(outputs)) + streams
    backward = 4 * min(tokens, BACKWARD_TOKENS) * width * blocks
    feedback = sum(4 * min(t.shape[0], FEEDBACK_ROWS) ** 2 for t in matrices if not t.shape[2:])
    # The backward pass's inputs, and the streams that are being replaced, go before any output.
    return feedback + max(walk, max(walk + streams, backward) - sum(outputs))


def _unpacked_bytes(step: Step) -> int:
    """Integer codes are stored a byte each, with a float32 scale and a zero point for a group."""
    if not (step.storage and step.storage.is_integer):
        return 0
    group = step.tensor.columns if step.storage.block == ROW else step.storage.block
    return step.tensor.size + 5 * step.tensor.size // (group or 1)


def _saved_bytes(destination: Path) -> int:
    """Of the unfinished work for this destination, from which the run may go on."""
    pattern = re.escape(Store.stem(destination)) + Store.ENDING
    with suppress(OSError):  # Another run may remove its files meanwhile.
        beside = destination.resolve().parent.glob("*.calibration")
        stores = (folder for folder in beside if re.fullmatch(pattern, folder.name))
        return max((sum(f.stat().st_size for f in s.glob("*.npz")) for s in stores), default=0)
    return 0
