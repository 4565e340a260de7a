"""The report on a checkpoint, as plain data that can be printed or written as JSON."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import nqk
from nqk._containers.registry import container_of_model, outputs_for
from nqk._errors import USE_THE_ORIGINAL, CheckpointError
from nqk._formats import short_name
from nqk._model.damage import Damage, find_damage
from nqk._model.plan import Step
from nqk._model.results import PresetSize
from nqk._model.tensors import Model, QuantizedMatrix, StoredTensor
from nqk._pipeline.encode import Encoder, Tally, hiding_warnings, rehearsals
from nqk._runtime.ahead import compile_meanwhile, compile_together
from nqk._storage import Storage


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
class StoredTotal:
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
    stored: list[StoredTotal]
    """Largest first."""
    damaged: list[Damage] | None
    """None if the file was not searched."""
    presets: list[PresetSize]
    notes: list[str]
    """How the model was read, such as which base an adapter was merged into."""


def downloaded(model: Model, storages: Sequence[Storage]) -> Model:
    """The model with its weights here. The kernels compile meanwhile."""
    if model.is_remote:
        compile_meanwhile(rehearsals(_steps(filter(_is_matrix, model.tensors), storages)))
    return model.downloaded()


def make_report(
    source: str, model: Model, storages: Sequence[Storage], progress: Callable[[int, int], None]
) -> Report:
    """Measures every matrix. `progress` is given the weights just done, and the total."""
    tensors, coded = model.tensors, model.quantized_matrices()
    searches_all = model.is_searched_for_damage
    if searches_all and not tensors:
        raise CheckpointError(f"{source} holds no tensors; name the model's weights")
    scales = [tensor for matrix in coded for tensor in matrix.scales]
    searched = tensors if searches_all else scales
    set_aside = dict.fromkeys((tensor.name for tensor in scales), "a quantized matrix's scales")
    work = sum(t.size for t in searched)
    work += sum(t.size for t in tensors if t.name not in set_aside and _is_matrix(t))

    def advance(done: int) -> None:
        progress(done, work)

    damaged = [
        found for t in searched for found in find_damage(t, advance, is_scales=not searches_all)
    ]
    set_aside |= dict.fromkeys((damage.name for damage in damaged), "damaged")
    matrices, skipped = [], []
    for tensor in tensors:
        if reason := _reason_to_skip(tensor) or set_aside.get(tensor.name):
            skipped.append(SkippedTensor(tensor.name, tensor.shape, tensor.nbytes, reason))
        else:
            matrices.append(tensor)
    if not matrices and not searched:
        example = f" ({skipped[0].name} is {skipped[0].reason})" if skipped else ""
        raise CheckpointError(
            f"{source} holds no matrix of floats to quantize{example}; {USE_THE_ORIGINAL}"
        )
    kept_bytes = sum(tensor.bytes for tensor in skipped)
    with hiding_warnings(storages):
        tallies = _measure(matrices, storages, advance) if matrices else {}
    counted = coded if matrices or not searches_all else []
    weights = sum(tensor.size for tensor in matrices) + sum(matrix.size for matrix in counted)
    nbytes = sum(tensor.nbytes for tensor in matrices) + sum(matrix.nbytes for matrix in counted)
    return Report(
        model=source,
        nqk_version=nqk.__version__,
        threads=nqk.get_num_threads(),
        matrices=len(matrices),
        weights=sum(tensor.size for tensor in matrices),
        bits_per_weight=8 * nbytes / weights if weights else None,
        model_bytes=sum(tensor.nbytes for tensor in tensors),
        formats=[
            _summarize(how, _label(how, storages), matrices, tallies[how], kept_bytes)
            for how in tallies
        ],
        skipped=skipped,
        stored=_stored_totals(tensors, coded),
        damaged=damaged if searched else None,
        presets=_preset_sizes(source, model) if matrices else [],
        notes=list(model.notes),
    )


def _preset_sizes(source: str, model: Model) -> list[PresetSize]:
    kinds = outputs_for(container_of_model(source, model))
    sizes = (size for kind in kinds for size in kind.preset_sizes(model))
    return sorted(sizes, key=lambda size: size.file_bytes)


def _reason_to_skip(tensor: StoredTensor) -> str | None:
    is_flat = sum(length > 1 for length in tensor.shape) < 2
    return tensor.reason_to_leave or ("a vector or a scalar, not a matrix" if is_flat else None)


def _is_matrix(tensor: StoredTensor) -> bool:
    return _reason_to_skip(tensor) is None


def _steps(matrices: Iterable[StoredTensor], storages: Sequence[Storage]) -> list[Step]:
    return [Step(m, how) for m in matrices for how in storages if m.columns % how.row_multiple == 0]


def _measure(
    matrices: Sequence[StoredTensor], storages: Sequence[Storage], advance: Callable[[int], None]
) -> dict[Storage, dict[str, Tally]]:
    """Each storage's tally for each matrix that fits it. A slab is read once for them all."""
    compile_together(rehearsals(_steps(matrices, storages)))
    tallies: dict[Storage, dict[str, Tally]] = {storage: {} for storage in storages}
    compiled = set()
    for tensor in matrices:
        steps = _steps([tensor], storages)
        encoders = {step.storage: Encoder(step, saturate=True) for step in steps if step.storage}
        for first, slab in tensor.slabs(tensor.columns):
            for storage, encoder in encoders.items():
                # A new type or shape may need a new kernel, whose compiling must not be timed.
                if (kind := (storage, tensor.type, tensor.columns, len(slab))) not in compiled:
                    encoder.encode(first, slab)
                    compiled.add(kind)
                before = tallies[storage].get(tensor.name, Tally())
                tallies[storage][tensor.name] = before + encoder.encode(first, slab)[1]
            advance(len(slab) // tensor.type.block_bytes)
    return tallies


def _stored_totals(
    tensors: Sequence[StoredTensor], coded: Sequence[QuantizedMatrix]
) -> list[StoredTotal]:
    """A quantized matrix counts as one tensor, with its scales and zero points."""
    within = {tensor.name for matrix in coded for tensor in matrix.tensors}
    items = [(t.type.name, t.size, t.nbytes) for t in tensors if t.name not in within]
    groups: dict[str, list[tuple[int, int]]] = {}
    for name, size, nbytes in (*items, *((m.format, m.size, m.nbytes) for m in coded)):
        groups.setdefault(name, []).append((size, nbytes))
    rows = (
        StoredTotal(name, len(group), *map(sum, zip(*group, strict=True)))
        for name, group in groups.items()
    )
    return sorted(rows, key=lambda row: -row.bytes)


def _label(storage: Storage, among: Sequence[Storage]) -> str:
    """Names a format, with its scales' type where nothing else tells two apart."""
    is_shared = sum(str(other) == str(storage) for other in among) > 1
    return f"{storage}:{short_name(str(storage.scale_dtype))}" if is_shared else str(storage)


def _summarize(
    storage: Storage,
    label: str,
    matrices: list[StoredTensor],
    tallies: dict[str, Tally],
    kept_bytes: int,
) -> FormatResult:
    total = sum(tallies.values(), Tally())
    errors = [
        TensorError(m.name, m.shape, tallies[m.name].relative_error, tallies[m.name].largest_error)
        for m in matrices
        if m.name in tallies
    ]
    reason = f"rows are not a multiple of {storage.row_multiple} long"
    left_out = [
        SkippedTensor(m.name, m.shape, m.nbytes, reason) for m in matrices if m.name not in tallies
    ]
    return FormatResult(
        format=label,
        scale_dtype=storage.scale_dtype,
        weights=total.weights,
        bits_per_weight=8 * total.nbytes / total.weights if tallies else None,
        model_bytes=total.nbytes + kept_bytes + sum(tensor.bytes for tensor in left_out),
        relative_error=total.relative_error if tallies else None,
        largest_error=total.largest_error if tallies else None,
        weights_per_second=total.weights / total.seconds if tallies else None,
        tensors=sorted(errors, key=lambda error: (-error.relative_error, error.name)),
        left_out=left_out,
    )
