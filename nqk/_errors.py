"""The library's exceptions and warnings, and the wording that its messages share."""

import difflib
import operator
import re
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any


class QuantizationError(ValueError):
    """The data cannot be quantized: it holds a NaN, say, or its scale does not fit.

    >>> nqk.quantize([1.0, float("nan")], "int8")
    Traceback (most recent call last):
    nqk.QuantizationError: x holds NaN at index (1,), which cannot be quantized; replace it first
    """

    __module__ = "nqk"


class QuantizationWarning(RuntimeWarning):
    """The result is valid, but lost much or was not reached in the way that was asked for.

    >>> import warnings
    >>> with warnings.catch_warnings(action="always", record=True) as caught:
    ...     q = nqk.quantize(np.full(64, 0.001, np.float32), "nvfp4")
    >>> caught[0].category
    <class 'nqk.QuantizationWarning'>
    """

    __module__ = "nqk"


class CheckpointError(ValueError):
    """The checkpoint is missing, damaged or of a kind that nqk does not read.

    >>> nqk.quantize_file("absent.gguf", "out.gguf", "Q4_K_M")
    Traceback (most recent call last):
    nqk.CheckpointError: absent.gguf: no such file; check the path
    """

    __module__ = "nqk"


class HubUnreachableError(CheckpointError):
    """The model hub did not answer, and its local cache lacks the model. Another try may work.

    >>> issubclass(nqk.HubUnreachableError, nqk.CheckpointError)
    True
    """

    __module__ = "nqk"


class OptionError(ValueError):
    """An option is misspelt, or does not apply to this input or format.

    >>> nqk.quantize_file("model.gguf", "out.gguf")
    Traceback (most recent call last):
    nqk.OptionError: pass one of `format`, `size` and `bits`
    """

    __module__ = "nqk"


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message has the command that installs it.

    >>> issubclass(nqk.MissingExtraError, ImportError)
    True
    """

    __module__ = "nqk"


NO_SUCH_FILE = "no such file; check the path"
FETCH_AGAIN = "download or copy it again"
EXPORT_AGAIN = "download or export the model again"
MEND_CONFIG = "use the config.json that was saved with these weights, or mend it"
USE_THE_ORIGINAL = "start from the model's float weights"
WRITE_SAFETENSORS = "write safetensors instead"
NAME_THE_ORIGINAL = "name first the model that the others were made from"
CHECK_IT_RUNS = "see whether it runs outside nqk, and if not, use an undamaged copy"
OVERFLOW = f"the model's activations overflow float32; {CHECK_IT_RUNS}"


def _as_in_python(name: str, value: object) -> str:
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


SPELLING: ContextVar[Callable[[str, object], str]] = ContextVar("spelling", default=_as_in_python)
"""How messages write an option. The command line sets it, to have its flags."""


def keyword(name: str, value: object = None) -> str:
    """An option, and perhaps a value for it, as the caller would write them."""
    return SPELLING.get()(name, value)


def damage_error(cause: str) -> CheckpointError:
    """For a file that is damaged, or a model that lacks a part."""
    return CheckpointError(f"{cause}; {FETCH_AGAIN}")


def limit_error(cause: str) -> CheckpointError:
    """For a file that is past one of the limits that guard memory."""
    return CheckpointError(f"{cause}; no option lifts that limit, so check that the file is right")


def config_error(cause: str) -> CheckpointError:
    """For a checkpoint whose config is malformed, or contradicts its weights."""
    return CheckpointError(f"{cause}; {MEND_CONFIG}")


def cannot_run_error(cause: str) -> CheckpointError:
    """For a model that may be sound, but that nqk cannot run."""
    return CheckpointError(
        f"{cause}; quantize it without {keyword('calibrate')}, and judge it in its own runtime"
    )


def how_to_install(extra: str) -> str:
    """The command names the extra's packages, since nqk may have come with no checkout."""
    from importlib import metadata

    try:
        requirements = metadata.requires("nqk") or []
    except metadata.PackageNotFoundError:
        requirements = []
    found = (re.fullmatch(rf'(.+?) *; extra == "{extra}"', line) for line in requirements)
    if packages := " ".join(f'"{match[1]}"' for match in found if match):
        return f"to install nqk's `{extra}` extra, run `pip install {packages}`"
    return f'in nqk\'s folder, run `pip install ".[{extra}]"`'


def some_of(names: Sequence[str]) -> str:
    """For a message: the first name, and a count of the rest."""
    return f"{names[0]} and {len(names) - 1:,} more" if names[1:] else names[0]


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out so that no terminal obeys them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def whole_number(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None


def unknown_name(kind: str, name: object, known: Collection[str]) -> ValueError:
    """The error for a name that is not among `known`, with the nearest ones."""
    nearest = difflib.get_close_matches(str(name).lower(), known, n=4, cutoff=0.5)
    if nearest and len(known) > 8:
        return ValueError(f"unknown {kind} {name!r}; the nearest are {', '.join(nearest)}")
    return ValueError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")
