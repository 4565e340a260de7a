"""GGUF to GGUF: plans, checks, and then streams every tensor into the new file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._calibration.outcome import Calibration
from nqk._calibration.settings import Settings
from nqk._calibration.start import calibrate_gguf
from nqk._files.destination import check_destination
from nqk._files.gguf.checks import check_is_model, check_sources, importance_notes, weighted_names
from nqk._files.gguf.imatrix import Imatrix, read_imatrix
from nqk._files.gguf.metadata import Metadata, first_integer, uint32_value
from nqk._files.gguf.model import Model, open_model
from nqk._files.gguf.plan import Request, Step, compile_pattern, idle_options, make_plan
from nqk._files.gguf.presets import Preset, find_preset
from nqk._files.gguf.tensor_types import find_writable
from nqk._files.gguf.writer import write_gguf
from nqk._files.output import atomic_output
from nqk._files.recipes import Recipe
from nqk._files.rehearsals import Conversion, rehearsals
from nqk._files.results import FileResult, Progress, TensorResult, summarize
from nqk._files.tally import Tally
from nqk._runtime.ahead import compile_together

_QUANTIZATION_VERSION = 2


def quantize_gguf(
    source: Path,
    destination: Path,
    preset: str,
    *,
    pure: bool = False,
    imatrix: Path | None = None,
    tensor_types: Sequence[tuple[str, str]] = (),
    token_embedding_type: str | None = None,
    output_tensor_type: str | None = None,
    allow_requantize: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    calibration: Settings | None = None,
) -> FileResult:
    """Writes what llama-quantize would. `tensor_types` pairs a regular expression with a type."""
    request = Request(
        find_preset(preset),
        pure,
        imatrix is not None or calibration is not None,
        [(compile_pattern(pattern), find_writable(name)) for pattern, name in tensor_types],
        None if token_embedding_type is None else find_writable(token_embedding_type),
        None if output_tensor_type is None else find_writable(output_tensor_type),
    )
    model = open_model(source)
    check_is_model(model)
    sources = model.files if imatrix is None else [*model.files, imatrix]
    sources = [*sources, calibration.text] if calibration and calibration.text else sources
    check_destination(destination, sources, force=force)
    steps = make_plan(model, request)
    check_sources(steps, allow_requantize=allow_requantize)
    matrix = None if imatrix is None else read_imatrix(imatrix)
    weighted = set() if matrix is None else weighted_names(steps, matrix)
    notes, job = list(idle_options(model, request)), Calibration()
    if calibration:
        job = calibrate_gguf(model, steps, calibration, destination)
    else:
        notes += importance_notes(steps, request.preset, matrix, weighted, dry_run=dry_run)
    encoder = _MeasuringEncoder(steps, matrix, weighted, job, progress)
    if not dry_run:
        if not calibration:
            compile_together(rehearsals(_conversions(steps, weighted)))
        job.run()
        metadata = output_metadata(model, request.preset, matrix)
        with atomic_output(destination, sources, force=force) as partial:
            write_gguf(partial, metadata, model.alignment, steps, encoder)
        job.finish()
    tallies = encoder.tallies
    results = [job.annotated(tensor_result(step, tallies.get(step.tensor.name))) for step in steps]
    name, notes = request.preset.name, [*notes, *job.notes]
    return summarize(
        source, destination, name, results, tallies.values(), dry_run=dry_run, notes=notes
    )


def _conversions(steps: Sequence[Step], weighted: set[str]) -> Iterator[Conversion]:
    for step in steps:
        tensor, target = step.tensor, step.target
        if tensor.size and not step.is_copy:
            recipe = Recipe(nqk.FORMATS[target.dtype.name if target.dtype else target.name])
            yield Conversion(tensor.dtype or np.dtype(np.float32), recipe, tensor.name in weighted)


def output_metadata(model: Model, preset: Preset, imatrix: Imatrix | None) -> Metadata:
    """The source's, with the keys that llama-quantize sets moved to the end, as it does."""
    changed = {"general.quantization_version": uint32_value(_QUANTIZATION_VERSION)}
    if preset.file_type is not None:
        changed["general.file_type"] = uint32_value(preset.file_type)
    elif first_integer(model.metadata, "general.file_type") is not None:
        changed["general.file_type"] = model.metadata["general.file_type"]
    changed |= imatrix.provenance() if imatrix else {}
    return {key: value for key, value in model.metadata.items() if key not in changed} | changed


def tensor_result(step: Step, tally: Tally | None) -> TensorResult:
    return TensorResult(
        name=step.tensor.name,
        shape=step.tensor.shape,
        source_format=step.tensor.stored_as,
        format=step.target.name,
        source_bytes=step.tensor.nbytes,
        bytes=step.nbytes,
        quantized=not step.is_copy,
        reason=step.reason,
        relative_error=tally.relative_error if tally else None,
        largest_error=tally.largest_error if tally else None,
    )


class _MeasuringEncoder:
    """Gives the writer each tensor's bytes, and keeps the figures of those that it quantized."""

    def __init__(
        self,
        steps: Sequence[Step],
        imatrix: Imatrix | None,
        weighted: set[str],
        calibration: Calibration,
        progress: Progress | None,
    ) -> None:
        self.tallies: dict[str, Tally] = {}
        self._imatrix, self._weighted, self._progress = imatrix, weighted, progress
        self._calibration = calibration
        self._done, self._total = 0, sum(step.tensor.size for step in steps)

    def __call__(self, step: Step) -> Iterator[NDArray[np.uint8]]:
        from nqk._files.gguf.encode import encode_tensor  # Refusals need not wait for Numba.

        name, importance = step.tensor.name, None
        if self._imatrix and name in self._weighted:
            importance = self._imatrix.importance(name, step.tensor.shape[-1])
        fitted = self._calibration.tensor(name)
        solved = fitted.data if isinstance(fitted, nqk.BlockTensor) else None
        for data, tally in encode_tensor(step, importance, solved):
            yield data
            if not step.is_copy:
                self.tallies[name] = self.tallies.get(name, Tally()) + tally
            self._done += tally.weights
            if self._progress:
                self._progress(self._done, self._total)
