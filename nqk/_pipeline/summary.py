"""What `quantize_file` returns, from the plan and from what writing it measured."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nqk._errors import some_of
from nqk._formats import NVFP4_WARNING_ERROR
from nqk._model.plan import Plan, Step, targets_of
from nqk._model.request import Request
from nqk._model.results import FileResult, TensorResult
from nqk._pipeline.encode import Tally

_UNSCALED = {"nvfp4": "iq4_nl has the same size", "f8_e4m3": "q8_0 is nearly as small"}
"""ggml's types that have no scale for a whole tensor, and what to use instead."""


def summarize(plan: Plan, request: Request, tallies: Mapping[str, Tally]) -> FileResult:
    measured = {name: tallies[name] for name in targets_of(plan.steps) if name in tallies}
    tensors = tuple(_result(plan, step, measured.get(step.tensor.name)) for step in plan.steps)
    total = sum(measured.values(), Tally())
    sources = {*plan.model.files, *plan.blueprint.copies.values()}
    destination, shards = Path(request.destination), plan.blueprint.shards
    return FileResult(
        source=request.source,
        destination=str(destination.with_name(shards[0]) if shards else destination),
        format=plan.format,
        dry_run=request.dry_run,
        source_bytes=sum(tensor.source_bytes for tensor in tensors),
        bytes=sum(tensor.bytes for tensor in tensors),
        source_file_bytes=sum(file.size for file in sources),
        file_bytes=plan.blueprint.nbytes,
        relative_error=total.relative_error if total.weights else None,
        largest_error=total.largest_error if total.weights else None,
        kl_divergence=plan.divergences[0],
        uncalibrated_kl_divergence=plan.divergences[1],
        tensors=tensors,
        notes=(*plan.notes, *_out_of_range(tensors)),
    )


def summarize_release(
    request: Request, files: Sequence[FileResult], texts: Mapping[str, str], notes: Sequence[str]
) -> FileResult:
    """Sizes are sums over the files. Tensors and errors are each file's own."""
    beside = sum(len(text.encode()) for text in texts.values())
    return FileResult(
        source=request.source,
        destination=request.destination,
        format=",".join(file.format for file in files),
        dry_run=request.dry_run,
        source_bytes=files[0].source_bytes,
        bytes=sum(file.bytes for file in files),
        source_file_bytes=files[0].source_file_bytes,
        file_bytes=beside + sum(file.file_bytes or 0 for file in files),
        relative_error=None,
        largest_error=None,
        tensors=(),
        notes=tuple(notes),
        files=tuple(files),
    )


def _out_of_range(tensors: Sequence[TensorResult]) -> Iterator[str]:
    for format, advice in _UNSCALED.items():
        errors = {t.name: t.relative_error or 0 for t in tensors if t.format == format}
        if names := [name for name in errors if errors[name] > NVFP4_WARNING_ERROR]:
            names.sort(key=errors.__getitem__, reverse=True)
            yield (
                f"ggml's {format} has no scale for a whole tensor, and loses up to"
                f" {errors[names[0]]:.0%} of {some_of(names)}, whose weights are out of its range."
                f" {advice}."
            )


def _result(plan: Plan, step: Step, tally: Tally | None) -> TensorResult:
    tensor, slot = step.tensor, plan.blueprint.slots[step.tensor.name]
    fit = step.calibrated.fit if step.calibrated else None
    return TensorResult(
        name=tensor.name,
        shape=tensor.shape,
        source_format=tensor.type.label,
        format=slot.format,
        source_bytes=tensor.nbytes,
        bytes=slot.nbytes,
        quantized=step.storage is not None,
        reason=step.reason,
        relative_error=tally.relative_error if tally else None,
        largest_error=tally.largest_error if tally else None,
        output_error=fit.error if fit else None,
        plain_output_error=fit.round_to_nearest_error if fit else None,
        raised_damp=fit.damp if fit and fit.was_damp_raised else None,
    )
