"""From a safetensors checkpoint to a cast or a compressed-tensors one."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nqk._calibration.outcome import Calibration
from nqk._calibration.settings import Settings
from nqk._calibration.start import calibrate_folder
from nqk._files.checkpoint import locate, open_checkpoint
from nqk._files.destination import check_destination, is_spelled_as_folder
from nqk._files.errors import CheckpointError, OptionError
from nqk._files.output import atomic_output
from nqk._files.rehearsals import Conversion, rehearsals
from nqk._files.results import FileResult, Progress, TensorResult, some_of, summarize
from nqk._files.safetensors import config as configs
from nqk._files.safetensors.folder import companion_notes, find_companions, start_folder
from nqk._files.safetensors.plan import PlannedTensor, plan_shards, plan_tensors
from nqk._files.safetensors.scheme import Scheme
from nqk._files.safetensors_file import read_tensors
from nqk._files.shards import check_whole
from nqk._files.signatures import PICKLE_SUFFIXES
from nqk._files.tally import Tally
from nqk._files.tensors import StoredTensor
from nqk._runtime.ahead import compile_meanwhile, compile_together

# Not every suffix, since folders have names such as Qwen2.5-0.5B and model.int4.
_OTHER_FILES = (
    *PICKLE_SUFFIXES,
    *(".safetensor", ".sft", ".st", ".ggml", ".onnx", ".npy", ".npz", ".h5", ".hdf5", ".keras"),
    *(".msgpack", ".pb", ".tflite", ".mlmodel", ".json", ".zip", ".tar", ".gz", ".tgz"),
)
_RESTORED_NOTE = (
    "Some quantized matrices are not plain linear layers, so config.json has transformers restore"
    " all weights as it loads them. Other loaders, and releases of transformers without that"
    " `dequantize` setting, cannot read this checkpoint."
)


def quantize_safetensors(
    source: str,
    output: str,
    scheme: Scheme,
    *,
    include: Sequence[str],
    exclude: Sequence[str],
    dry_run: bool,
    force: bool,
    executor: Executor | None,
    progress: Progress | None,
    calibration: Settings | None,
) -> FileResult:
    destination, to_folder = Path(output), _is_folder(output, scheme)
    if include and scheme.is_cast:
        raise OptionError(f"--include does not apply to {scheme}: a cast takes every float tensor")
    if calibration and not scheme.is_integer:
        raise OptionError(f"--calibrate does not apply to {scheme.format}; it takes int4 or int8")
    if not Path(source).exists():  # Before a download, which may take hours.
        check_destination(destination, [], force=force, folder=to_folder)
    converts_here = not (dry_run or calibration or executor)

    def compile_for(dtype: "np.dtype[Any]") -> None:
        if converts_here and dtype.name != scheme.format:
            compile_meanwhile(rehearsals([Conversion(dtype, scheme.recipe(dtype.name))]))

    place = locate(source, companions=to_folder, before_download=compile_for)
    folder = place.folder
    # Workers have current folders of their own.
    tensors = [replace(t, path=t.path.absolute()) for t in open_checkpoint(str(place.path))]
    if not tensors:
        raise CheckpointError(f"{source} holds no tensors")
    config = configs.read_config(folder) if to_folder else None
    if not scheme.is_cast:
        config = configs.check_loadable(config, folder, scheme)
    planned = plan_tensors(tensors, scheme, config or {}, include, exclude)
    shards = plan_shards(planned, merge=not to_folder)
    # A lone file's neighbours are not its own, unless a config says that they are.
    has_companions = to_folder and (config is not None or place.path.is_dir())
    companions = find_companions(folder) if has_companions else []
    sources = [place.path, *dict.fromkeys(tensor.path for tensor in tensors), *companions]
    sources += [calibration.text] if calibration and calibration.text else []
    check_destination(destination, sources, force=force, folder=to_folder)

    notes = _unlisted_notes(tensors)
    notes += companion_notes(place, companions) if has_companions else []
    if config is not None:
        check_whole(place.path)
        config, config_notes = _new_config(config, scheme, planned)
        notes += config_notes
    tallies, job = {}, Calibration()
    if calibration:
        job = calibrate_folder(folder, planned, calibration, destination)
    if not dry_run:
        from nqk._files.safetensors.shard_files import write_shards  # This loads Numba.

        if converts_here:
            compile_together(rehearsals(_conversions(planned)))
        job.run()
        with atomic_output(destination, sources, force=force, folder=to_folder) as partial:
            files = {partial: shards[0]}
            if to_folder:
                files = start_folder(partial, shards, companions, config)
            tallies = write_shards(files, executor, progress, job)
        job.finish()
    notes += job.notes
    results = [job.annotated(_result(tensor, tallies)) for tensor in planned]
    in_order = [tallies[result.name] for result in results if result.name in tallies]
    return summarize(
        source, destination, str(scheme), results, in_order, dry_run=dry_run, notes=notes
    )


def _conversions(planned: Sequence[PlannedTensor]) -> Iterator[Conversion]:
    for tensor in planned:
        if tensor.source.dtype is not None and not tensor.reason:
            yield Conversion(tensor.source.dtype, tensor.recipe)


def _is_folder(name: str, scheme: Scheme) -> bool:
    if is_spelled_as_folder(name):
        return True
    suffix = Path(name).suffix.lower()
    if suffix == ".gguf":
        raise OptionError(
            f"{name}: GGUF is written only from GGUF; convert the model with llama.cpp first"
        )
    if suffix == ".safetensors" and not scheme.is_cast:
        raise OptionError(
            f"{name}: {scheme.format} needs a config.json beside it, so name a folder"
        )
    if suffix in _OTHER_FILES and not Path(name).is_dir():
        advice = "end the name in .safetensors for one file, or" if scheme.is_cast else "end it"
        raise OptionError(f"{name}: nqk writes no {suffix} file; {advice} in / for a folder")
    return suffix != ".safetensors"


def _unlisted_notes(tensors: Sequence[StoredTensor]) -> list[str]:
    held = {t.name for path in {tensor.path for tensor in tensors} for t in read_tensors(path)}
    if unlisted := sorted(held - {tensor.name for tensor in tensors}):
        return [f"Left out, since the source's index does not list them: {', '.join(unlisted)}."]
    return []


def _new_config(
    config: configs.Config, scheme: Scheme, planned: Sequence[PlannedTensor]
) -> tuple[configs.Config, list[str]]:
    """With the notes on it."""
    quantized = [tensor.source for tensor in planned if not tensor.reason]
    kept = [tensor.source for tensor in planned if tensor.reason]
    if not scheme.is_cast:
        config = configs.with_quantization(config, scheme, quantized, kept)
        return config, [_RESTORED_NOTE] if configs.must_restore(config, quantized) else []
    changed = configs.with_dtype(config, scheme.format)
    rounded = [tensor.name for tensor in kept if configs.would_round(scheme.format, tensor)]
    if not rounded or changed == config:
        return changed, []
    return config, [
        f"config.json keeps its dtype, since loading the model as {scheme.format} would round"
        f" what --exclude kept: {some_of(rounded)}."
    ]


def _result(planned: PlannedTensor, tallies: Mapping[str, Tally]) -> TensorResult:
    tensor, tally = planned.source, tallies.get(planned.source.name)
    stored_as = tensor.stored_as.lower() if tensor.dtype is None else tensor.dtype.name
    return TensorResult(
        name=tensor.name,
        shape=tensor.shape,
        source_format=stored_as,
        format=stored_as if planned.reason else str(planned.scheme),
        source_bytes=tensor.nbytes,
        bytes=sum(entry.nbytes for entry in planned.entries()),
        quantized=not planned.reason,
        reason=planned.reason,
        relative_error=tally.relative_error if tally else None,
        largest_error=tally.largest_error if tally else None,
    )
