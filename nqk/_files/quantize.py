"""`nqk.quantize_file`: checks that the options suit the source, and hands it to its writer."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from pathlib import Path

from nqk._calibration.settings import StageProgress, choose_settings
from nqk._files.destination import is_spelled_as_folder
from nqk._files.errors import OptionError
from nqk._files.gguf.header import is_gguf
from nqk._files.results import FileResult, Progress
from nqk._files.safetensors.scheme import choose_scheme


def quantize_file(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    format: str,
    *,
    block: int | None = None,
    symmetric: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    executor: Executor | None = None,
    pure: bool = False,
    imatrix: str | os.PathLike[str] | None = None,
    tensor_types: Mapping[str, str] | None = None,
    token_embedding_type: str | None = None,
    output_tensor_type: str | None = None,
    allow_requantize: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    calibrate: bool | str | os.PathLike[str] = False,
    samples: int | None = None,
    context: int | None = None,
    seed: int | None = None,
    damp: float | None = None,
    calibration_progress: StageProgress | None = None,
) -> FileResult:
    """Write a smaller copy of a model, which appears at `destination` whole or not at all.

    A GGUF file takes one of llama-quantize's presets as `format`, and the options from `pure` to
    `allow_requantize`. A safetensors file, folder or hub name takes int4, int8, float8 or a float
    type, and the options from `block` to `executor`. An option of the other kind is an error.
    `progress` is called with the weights written so far and their total.

    `calibrate` is a text file, or True to sample text from the model. `calibration_progress` is
    called with a stage's name, its work so far and its total.
    """
    source, destination = os.fspath(source), os.fspath(destination)
    if not isinstance(format, str):
        raise TypeError(f"format must be a name, such as 'int4' or 'Q4_K_M', not {format!r}")
    if not destination:
        raise OptionError("the destination's name is empty")
    if imatrix == "":
        raise OptionError("--imatrix: the file's name is empty")
    include, exclude = ([p] if isinstance(p, str) else list(p) for p in (include, exclude))
    calibration = choose_settings(calibrate, samples, context, seed, damp, calibration_progress)
    if calibration and imatrix is not None:
        raise OptionError("--calibrate measures all that --imatrix would tell; pass one of them")
    if calibration and executor is not None:
        raise OptionError("--calibrate runs on one machine, so it takes no --scheduler (executor=)")
    if is_gguf(Path(source)):
        given = {
            "--block": block is not None,
            "--symmetric": symmetric,
            "--include": include,
            "--exclude": exclude,
            "--scheduler (executor=)": executor is not None,
        }
        _refuse_any(given, "safetensors", f"{source} is GGUF")
        if destination.lower().endswith(".safetensors"):
            raise OptionError(f"{destination}: a GGUF source is written as GGUF")
        if is_spelled_as_folder(destination):
            raise OptionError(f"{destination}: GGUF is one file, so name a file, such as out.gguf")
        from nqk._files.gguf.quantize import quantize_gguf

        return quantize_gguf(
            Path(source),
            Path(destination),
            format,
            pure=pure,
            imatrix=None if imatrix is None else Path(imatrix),
            tensor_types=list((tensor_types or {}).items()),
            token_embedding_type=token_embedding_type,
            output_tensor_type=output_tensor_type,
            allow_requantize=allow_requantize,
            dry_run=dry_run,
            force=force,
            progress=progress,
            calibration=calibration,
        )
    from nqk._files.checkpoint import check_findable
    from nqk._files.safetensors.quantize import quantize_safetensors

    check_findable(source)  # Or else a wrong path would be blamed on the options.
    given = {
        "--pure": pure,
        "--imatrix": imatrix is not None,
        "--tensor-type": tensor_types,
        "--token-embedding-type": token_embedding_type is not None,
        "--output-tensor-type": output_tensor_type is not None,
        "--allow-requantize": allow_requantize,
    }
    _refuse_any(given, "GGUF", f"{source} is not a GGUF file")
    return quantize_safetensors(
        source,
        destination,
        choose_scheme(format, block, symmetric),
        include=include,
        exclude=exclude,
        dry_run=dry_run,
        force=force,
        executor=executor,
        calibration=calibration,
        progress=progress,
    )


def _refuse_any(given: Mapping[str, object], kind: str, fact: str) -> None:
    for option, value in given.items():
        if value:
            raise OptionError(f"{option} applies only to {kind}, and {fact}")
