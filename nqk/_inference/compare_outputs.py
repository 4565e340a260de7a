"""How far ONNX models' outputs are from the original's, on the arrays of an .npz file."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nqk._containers.registry import export_of
from nqk._errors import NAME_THE_ORIGINAL, CheckpointError, OptionError, keyword
from nqk._inference.differences import largest_error, relative_error
from nqk._inference.onnx_session import Session
from nqk._model.reading import SourceFile
from nqk._model.tensors import Model

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 4, 100, 1.0
_HOW_TO_SAVE = "save each input under its name, as `numpy.savez(file, name=array)` does"

Arrays = dict[str, Any]


@dataclass(frozen=True)
class OutputError:
    """An output of floats has errors, and any other the share of its elements that are equal."""

    name: str
    relative_error: float | None = None
    largest_error: float | None = None
    agreement: float | None = None


@dataclass(frozen=True)
class OutputComparison:
    model: str
    bytes: int
    relative_error: float | None
    """The largest of its outputs'."""
    outputs: tuple[OutputError, ...]
    original_seconds: float
    seconds: float
    notes: tuple[str, ...]


def compare_outputs(
    models: Sequence[tuple[str, Model]], inputs: Path, progress: Callable[[str, int, int], None]
) -> list[OutputComparison]:
    """The first model is the original. One session is open at a time."""
    exports = [(name, export) for name, model in models if (export := export_of(model))]
    for name in (name for name, _ in models if name not in dict(exports)):
        raise OptionError(
            f"{keyword('inputs')} applies only to ONNX, and {name} is not that; pass"
            f" {keyword('text')} instead"
        )
    arrays, runs = _read(inputs), list[tuple[Arrays, Arrays, float]]()
    for name, export in exports:
        progress("Comparing", len(runs), len(exports))
        runs.append(_timed(Session(name, export), arrays, inputs))
    (expected, again, original_seconds), (original, first) = runs[0], exports[0]
    noise = max((e.relative_error or 0 for e in _errors(expected, again, original, [])), default=0)
    notes, results = [*first.notes], []
    if noise:
        notes.append(
            f"{original} draws random numbers, so an error may be chance: two of its own runs"
            f" differ by {noise:.2%}."
        )
    for (name, export), (outputs, _, seconds) in zip(exports[1:], runs[1:], strict=True):
        own = [*notes, *export.notes]
        errors = tuple(_errors(expected, outputs, name, own))
        worst = max((e.relative_error or 0.0 for e in errors if e.agreement is None), default=None)
        nbytes = sum(file.size for file in export.files)
        results.append(
            OutputComparison(name, nbytes, worst, errors, original_seconds, seconds, tuple(own))
        )
    return results


def _read(path: Path) -> Arrays:
    with SourceFile.at(path).open() as file:
        try:
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except Exception as error:  # Those of zipfile, zlib and NumPy share no other class.
            raise CheckpointError(
                f"{path} is not an .npz file of plain arrays ({error!s:.200}); {_HOW_TO_SAVE}"
            ) from None


def _feed(session: Session, arrays: Arrays, path: Path) -> Arrays:
    """Each input's array, in the input's type."""
    if absent := [given for name, given in session.inputs.items() if name not in arrays]:
        wanted = ", ".join(f"{given.name}, a {given.type} of {given.shape}" for given in absent[:8])
        raise CheckpointError(
            f"{path} holds {', '.join(arrays) or 'nothing':.300}, and {session.name} also takes"
            f" {wanted}{' and more' * bool(absent[8:])}; {_HOW_TO_SAVE}"
        )
    feed = {}
    for name in session.inputs:
        array, dtype = np.asarray(arrays[name]), session.dtype_of(name)
        if (array.dtype.kind == "U") == (dtype.kind == "O") and array.dtype.kind in "biufU":
            with np.errstate(all="ignore"):
                cast = array.astype(dtype)
            if dtype.kind == "f" or np.array_equal(cast, array):
                feed[name] = cast
                continue
        raise CheckpointError(
            f"{path}: the {array.dtype} values of {name} do not fit the {dtype} that {session.name}"
            " takes; save them in that type"
        )
    return feed


def _timed(session: Session, arrays: Arrays, path: Path) -> tuple[Arrays, Arrays, float]:
    """The outputs of the first run and of the last, and the time of a run."""
    feed = _feed(session, arrays, path)
    first, end = session.run(feed), time.monotonic() + _SECONDS
    for count in range(2, _MOST_RUNS + 1):
        last = session.run(feed)
        if count >= _FEWEST_RUNS and time.monotonic() > end:
            break
    return first, last, session.seconds()


def _errors(expected: Arrays, found: Arrays, model: str, notes: list[str]) -> Iterator[OutputError]:
    """Adds a note for each output that cannot be compared."""
    for name, ours in expected.items():
        if name not in found:
            raise CheckpointError(
                f"{model} has no output {name}, so it is not the same model; {NAME_THE_ORIGINAL}"
            )
        if not (isinstance(ours, np.ndarray) and isinstance(theirs := found[name], np.ndarray)):
            notes.append(f"The output {name} is not a tensor, so it was not compared.")
        elif ours.shape != theirs.shape:
            notes.append(
                f"The output {name} of {model} has the shape {theirs.shape}, and the original's"
                f" {ours.shape}, so it was not compared."
            )
        elif ours.dtype.kind != "f":
            yield OutputError(name, agreement=float(np.mean(ours == theirs)) if ours.size else 1.0)
        else:
            finite = np.isfinite(ours)  # A mask may hold infinities.
            pair = ours[finite].astype(np.float64), theirs[finite].astype(np.float64)
            if not np.isfinite(pair[1]).all() or (ours.size and np.isnan(ours).all()):
                raise CheckpointError(
                    f"{model} gives NaN or infinity in {name} on this input; check the inputs, or"
                    " if it is the quantized model, choose a larger format"
                )
            yield OutputError(name, relative_error(*pair), largest_error(*pair))
