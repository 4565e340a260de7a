"""What `quantize_file` tells its caller, whatever the kind of file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nqk._files.tally import Tally

Progress = Callable[[int, int], None]
"""Takes the weights written so far, and their total. It is called on the caller's thread."""


@dataclass(frozen=True, kw_only=True)
class TensorResult:
    """What became of one tensor."""

    name: str
    shape: tuple[int, ...]
    source_format: str
    format: str
    source_bytes: int
    bytes: int
    """With its scales and zero points."""
    quantized: bool
    """False if it was copied as it stood."""
    reason: str | None = None
    """Why it was copied, or did not get the format that was asked for."""
    relative_error: float | None = None
    """None if it was copied, and in a dry run."""
    largest_error: float | None = None
    output_error: float | None = None
    """If it was calibrated: the relative error that rounding gives its layer's output."""
    plain_output_error: float | None = None
    """The same without calibration."""
    raised_damp: float | None = None
    """The damping, if it needed more than was asked for."""


@dataclass(frozen=True, kw_only=True)
class FileResult:
    """What `quantize_file` wrote, or would write in a dry run."""

    source: str
    destination: str
    format: str
    dry_run: bool
    source_bytes: int
    """Of all the tensors, without headers and other files; so is `bytes`."""
    bytes: int
    relative_error: float | None
    """Over the quantized tensors."""
    largest_error: float | None
    tensors: tuple[TensorResult, ...]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<FileResult: {self.destination!r}, {self.format}, {self.bytes:,} bytes>"


def some_of(names: Sequence[str]) -> str:
    """For a note: the first name, and a count of the rest."""
    return f"{names[0]} and {len(names) - 1:,} more" if names[1:] else names[0]


def summarize(
    source: object,
    destination: object,
    format: str,
    tensors: Iterable[TensorResult],
    tallies: Iterable[Tally],
    *,
    dry_run: bool,
    notes: Iterable[str] = (),
) -> FileResult:
    """`tallies` are those of the tensors that were quantized and measured."""
    tensors, total = tuple(tensors), sum(tallies, Tally())
    return FileResult(
        source=str(source),
        destination=str(destination),
        format=format,
        dry_run=dry_run,
        source_bytes=sum(tensor.source_bytes for tensor in tensors),
        bytes=sum(tensor.bytes for tensor in tensors),
        relative_error=total.relative_error if total.weights else None,
        largest_error=total.largest_error if total.weights else None,
        tensors=tensors,
        notes=tuple(notes),
    )
