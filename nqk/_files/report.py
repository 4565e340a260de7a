"""The report on a checkpoint, as plain data that can be printed or written as JSON."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import nqk
from nqk._files.errors import CheckpointError
from nqk._files.measure import measure, reason_to_skip
from nqk._files.recipes import Recipe
from nqk._files.tally import Tally
from nqk._files.tensors import StoredTensor


@dataclass(frozen=True)
class TensorError:
    name: str
    shape: tuple[int, ...]
    relative_error: float
    largest_error: float


@dataclass(frozen=True)
class FormatResult:
    format: str
    scale_dtype: str | None
    bits_per_weight: float
    model_bytes: int
    relative_error: float
    largest_error: float
    weights_per_second: float
    tensors: list[TensorError]
    """Worst first."""


@dataclass(frozen=True)
class SkippedTensor:
    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass(frozen=True)
class Report:
    model: str
    nqk_version: str
    threads: int
    matrices: int
    weights: int
    bits_per_weight: float
    model_bytes: int
    formats: list[FormatResult]
    skipped: list[SkippedTensor]


def make_report(
    model: str,
    tensors: Sequence[StoredTensor],
    recipes: Sequence[Recipe],
    progress: Callable[[int, int], None],
) -> Report:
    """Measures every matrix. `progress` is given the weights just done, and the total."""
    matrices, skipped = [], []
    for tensor in tensors:
        if reason := reason_to_skip(tensor):
            skipped.append(SkippedTensor(tensor.name, tensor.shape, tensor.nbytes, reason))
        else:
            matrices.append(tensor)
    if not matrices:
        example = f" ({skipped[0].name} is {skipped[0].reason})" if skipped else ""
        raise CheckpointError(f"{model} holds no matrix of floats to quantize{example}")
    weights = sum(tensor.size for tensor in matrices)
    matrix_bytes = sum(tensor.nbytes for tensor in matrices)
    kept_bytes = sum(tensor.bytes for tensor in skipped)
    tallies = measure(matrices, recipes, lambda done: progress(done, weights))
    return Report(
        model=model,
        nqk_version=nqk.__version__,
        threads=nqk.get_num_threads(),
        matrices=len(matrices),
        weights=weights,
        bits_per_weight=8 * matrix_bytes / weights,
        model_bytes=matrix_bytes + kept_bytes,
        formats=[_summarize(recipe, matrices, tallies[recipe], kept_bytes) for recipe in recipes],
        skipped=skipped,
    )


def _summarize(
    recipe: Recipe, matrices: list[StoredTensor], tallies: dict[str, Tally], kept_bytes: int
) -> FormatResult:
    total = sum(tallies.values(), Tally())
    errors = [
        TensorError(m.name, m.shape, tallies[m.name].relative_error, tallies[m.name].largest_error)
        for m in matrices
    ]
    return FormatResult(
        format=str(recipe),
        scale_dtype=recipe.scale_dtype,
        bits_per_weight=total.bits_per_weight,
        model_bytes=total.nbytes + kept_bytes,
        relative_error=total.relative_error,
        largest_error=total.largest_error,
        weights_per_second=total.weights / total.seconds,
        tensors=sorted(errors, key=lambda error: (-error.relative_error, error.name)),
    )
