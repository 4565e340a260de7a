"""What the user asks of a calibration. This file needs no torch."""

import importlib.util
import numbers
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nqk._errors import MissingExtraError, OptionError, whole_number

StageProgress = Callable[[str, int, int], None]
"""Takes a stage's name, the work done in it so far, and its total."""

SAMPLES, CONTEXT = 64, 512
SHORTEST_CONTEXT = 4
_LARGEST_DAMP = 100
_EXTRA = ("torch", "transformers", "greenlet", "filelock", "pyarrow")


@dataclass(frozen=True)
class Settings:
    text: Path | None
    """None to sample the text from the model."""
    samples: int
    context: int
    seed: int
    damp: float | None
    """None to let held-out tokens choose for each layer."""
    progress: StageProgress = field(repr=False)


def _at_least(least: int, value: object, name: str) -> int:
    if (number := whole_number(value, name)) < least:
        raise OptionError(f"{name} must be at least {least}, not {number}")
    return number


def choose_settings(
    calibrate: bool | str | os.PathLike[str] | None,
    samples: int | None,
    context: int | None,
    seed: int | None,
    damp: float | None,
    progress: StageProgress | None,
) -> Settings | None:
    if calibrate is None or calibrate is False:
        given = {"samples": samples, "context": context, "seed": seed, "damp": damp}
        for name in (name for name, value in given.items() if value is not None):
            raise OptionError(f"--{name} applies only with --calibrate")
        return None
    if calibrate is not True and not os.fspath(calibrate):
        raise OptionError("--calibrate: the text file's name is empty")
    if calibrate is not True and seed is not None:
        raise OptionError("--seed applies only to text that is sampled, not to a file")
    if damp is not None and not (isinstance(damp, numbers.Real) and 0 < damp <= _LARGEST_DAMP):
        raise OptionError(f"damp must be above 0 and at most {_LARGEST_DAMP}, not {damp!r}")
    require_extra("--calibrate")
    if calibrate is not True and stat.S_ISDIR(Path(calibrate).stat().st_mode):  # Before a download.
        raise OptionError(f"--calibrate: {calibrate} is a folder; name a text file")
    return Settings(
        None if calibrate is True else Path(calibrate),
        _at_least(1, SAMPLES if samples is None else samples, "samples"),
        _at_least(SHORTEST_CONTEXT, CONTEXT if context is None else context, "context"),
        _at_least(0, seed or 0, "seed"),
        None if damp is None else float(damp),
        progress or (lambda stage, done, total: None),
    )


def require_extra(feature: str) -> None:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise MissingExtraError(
            f"{feature} needs {', '.join(missing)}; in nqk's folder, run"
            ' `pip install ".[calibrate]"`'
        )
