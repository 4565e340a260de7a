"""The report on a checkpoint, as plain data that can be printed or written as JSON."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import nqk
from nqk._files.damage import Damage
from nqk._files.errors import CheckpointError
from nqk._files.gguf.damage import find_damage
from nqk._files.measure import measure, reason_to_skip
from nqk._files.recipes import Recipe
from nqk._files.safetensors.damage import find_bad_scales, scale_tensors
from nqk._files.tally import Tally
from nqk._files.tensors import StoredTensor


@dataclass(frozen=True)
class TensorError:
    name: str
    shape: tuple[int, ...]
    relative_error: float
    largest_error: float


@dataclass(frozen=True)
class SkippedTensor:
    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass(frozen=True)
class StoredType:
    stored_as: str
    tensors: int
    weights: int
    bytes: int


@dataclass(frozen=True)
class FormatResult:
    """The figures cover the matrices that fit the format, and are None if none does."""

    format: str
    scale_dtype: str | None
    weights: int
    bits_per_weight: float | None
    model_bytes: int
    """The whole model, with what was skipped or left out as it is stored."""
    relative_error: float | None
    largest_error: float | None
    weights_per_second: float | None
    tensors: list[TensorError]
    """Worst first."""
    left_out: list[SkippedTensor]


@dataclass(frozen=True)
class Report:
    model: str
    nqk_version: str
    threads: int
    matrices: int
    weights: int
    bits_per_weight: float | None
    model_bytes: int
    formats: list[FormatResult]
    """Empty if there is no matrix to measure."""
    skipped: list[SkippedTensor]
    stored: list[StoredType]
    """Largest first."""
    damaged: list[Damage] | None
    """None if the file was not searched."""


def make_report(
    model: str,
    tensors: Sequence[StoredTensor],
    recipes: Sequence[Recipe],
    progress: Callable[[int, int], None],
    *,
    is_gguf: bool = False,
) -> Report:
    """Measures every matrix. `progress` is given the weights just done, and the total."""
    scales = [] if is_gguf else scale_tensors(list(tensors))
    searched, search = (tensors, find_damage) if is_gguf else (scales, find_bad_scales)
    set_aside = dict.fromkeys((tensor.name for tensor in scales), "a quantized matrix's scales")
    work = sum(t.size for t in searched)
    work += sum(t.size for t in tensors if t.name not in set_aside and reason_to_skip(t) is None)

    def advance(done: int) -> None:
        progress(done, work)

    damaged = [found for t in searched for found in search(t, advance)] if searched else None
    set_aside |= dict.fromkeys((damage.name for damage in damaged or ()), "damaged")
    matrices, skipped = [], []
    for tensor in tensors:
        if reason := reason_to_skip(tensor) or set_aside.get(tensor.name):
            skipped.append(SkippedTensor(tensor.name, tensor.shape, tensor.nbytes, reason))
        else:
            matrices.append(tensor)
    if is_gguf and not tensors:
        raise CheckpointError(f"{model} is a GGUF file with no tensors")
    if not matrices and not searched:
        example = f" ({skipped[0].name} is {skipped[0].reason})" if skipped else ""
        raise CheckpointError(f"{model} holds no matrix of floats to quantize{example}")
    weights = sum(tensor.size for tensor in matrices)
    matrix_bytes = sum(tensor.nbytes for tensor in matrices)
    kept_bytes = sum(tensor.bytes for tensor in skipped)
    tallies = measure(matrices, recipes, advance) if matrices else {}
    return Report(
        model=model,
        nqk_version=nqk.__version__,
        threads=nqk.get_num_threads(),
        matrices=len(matrices),
        weights=weights,
        bits_per_weight=8 * matrix_bytes / weights if matrices else None,
        model_bytes=matrix_bytes + kept_bytes,
        formats=[_summarize(recipe, matrices, tallies[recipe], kept_bytes) for recipe in tallies],
        skipped=skipped,
        stored=_stored_types(tensors),
        damaged=damaged,
    )


def _stored_types(tensors: Sequence[StoredTensor]) -> list[StoredType]:
    groups: dict[str, list[StoredTensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.stored_as, []).append(tensor)
    rows = (
        StoredType(name, len(group), sum(t.size for t in group), sum(t.nbytes for t in group))
        for name, group in groups.items()
    )
    return sorted(rows, key=lambda row: -row.bytes)


def _summarize(
    recipe: Recipe, matrices: list[StoredTensor], tallies: dict[str, Tally], kept_bytes: int
) -> FormatResult:
    total = sum(tallies.values(), Tally())
    errors = [
        TensorError(m.name, m.shape, tallies[m.name].relative_error, tallies[m.name].largest_error)
        for m in matrices
        if m.name in tallies
    ]
    reason = f"rows are not a multiple of {recipe.row_multiple} long"
    left_out = [
        SkippedTensor(m.name, m.shape, m.nbytes, reason) for m in matrices if m.name not in tallies
    ]
    return FormatResult(
        format=str(recipe),
        scale_dtype=recipe.scale_dtype,
        weights=total.weights,
        bits_per_weight=total.bits_per_weight if tallies else None,
        model_bytes=total.nbytes + kept_bytes + sum(tensor.bytes for tensor in left_out),
        relative_error=total.relative_error if tallies else None,
        largest_error=total.largest_error if tallies else None,
        weights_per_second=total.weights / total.seconds if tallies else None,
        tensors=sorted(errors, key=lambda error: (-error.relative_error, error.name)),
        left_out=left_out,
    )
