"""What goes wrong with a checkpoint. Each message names the file and the cause."""

from collections.abc import Sequence


class CheckpointError(ValueError):
    """The checkpoint is missing, damaged or of a kind that nqk does not read.

    >>> nqk.quantize_file("absent.gguf", "out.gguf", "Q4_K_M")
    Traceback (most recent call last):
    nqk.CheckpointError: absent.gguf: no such file
    """

    __module__ = "nqk"


class HubUnreachableError(CheckpointError):
    """The model hub did not answer, and the model is not in its local cache."""


class OptionError(ValueError):
    """An option is misspelled, or does not apply to this input or format."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def some_of(names: Sequence[str]) -> str:
    """For a message: the first name, and a count of the rest."""
    return f"{names[0]} and {len(names) - 1:,} more" if names[1:] else names[0]
