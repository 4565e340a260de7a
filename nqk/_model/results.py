"""What `quantize_file` tells its caller."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TensorResult:
    """What became of one tensor.

    >>> result = nqk.quantize_file("model.gguf", "out.gguf", "Q4_K_M", dry_run=True)
    >>> result.tensors[0].name, result.tensors[0].format
    ('output.weight', 'q6_k')
    """

    __module__ = "nqk"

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
    """The same with round-to-nearest."""
    raised_damp: float | None = None
    """The damping, if it needed more than was asked for."""


@dataclass(frozen=True, kw_only=True)
class FileResult:
    """What `quantize_file` wrote, or would write in a dry run.

    >>> result = nqk.quantize_file("model.gguf", "out.gguf", "Q8_0", dry_run=True)
    >>> round(result.bytes / result.source_bytes, 2)
    0.53
    """

    __module__ = "nqk"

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
    source_file_bytes: int | None = None
    """Of the source's files that the output stands for."""
    file_bytes: int | None = None
    """Of the output on disk: the file, or all the files of the folder."""
    kl_divergence: float | None = None
    """If it was calibrated: from the source, on held-out text."""
    uncalibrated_kl_divergence: float | None = None
    """The same with the same types and round-to-nearest."""
    files: tuple["FileResult", ...] = ()
    """Of a release: the result for each of its model files."""

    def __repr__(self) -> str:
        return f"<FileResult: {self.destination!r}, {self.format}, {self.bytes:,} bytes>"


@dataclass(frozen=True)
class PresetSize:
    """The file that a preset would give a model."""

    preset: str
    file_bytes: int
    bits_per_weight: float
    needs_importance: bool
