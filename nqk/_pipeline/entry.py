"""`nqk.quantize_file`: starts the run that writes one output, or a release of several."""

import inspect
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nqk._containers import registry
from nqk._errors import OptionError, keyword
from nqk._model.container import Container
from nqk._model.results import FileResult
from nqk._pipeline.quantize_file import Conversion, PathName, option_groups
from nqk._pipeline.release import Release, Wanted

Formats = str | Sequence[str] | None

TARGETS = "format", "size", "bits"
"""The options that say what to write. A release has a file for each of their values."""


def quantize_file(
    source: PathName, destination: PathName, format: Formats = None, **options: Any
) -> FileResult:
    """Write a smaller copy of a model, which appears at `destination` whole or not at all.

    `source` is a GGUF file, or a safetensors or ONNX file, folder or hub name. The output is GGUF
    if the source is, or if `destination` ends in .gguf. Then `format` is one of llama-quantize's
    presets, and the options from `types` to `split_max_size` apply. Otherwise it is int4 or int8,
    or for safetensors a float type, MX or NVFP4, and `block`, `symmetric` and `search_scales`
    apply. An option of the other kind is an `OptionError`.
    `progress` is called with the weights written so far and their total. `revision` is a hub
    model's branch or commit. A PEFT LoRA adapter is merged into the base that its config names, or
    into `base`. `onnx_file` is a pattern that picks among a folder's or a hub model's ONNX files.

    In place of a format, `size` (bytes, or such as "4.5GB") or `bits` a weight has each GGUF
    tensor's type chosen, out of `types` if given. `measurements` is a file that keeps their costs.

    GGUF presets, sizes or bits with a folder as the destination give a release: a file for each,
    a model card and a Modelfile. Each of the three then takes a list.

    `calibrate` is a text file, or True to sample text from the model. `calibration_progress` is
    called with a stage's name, its work so far and its total.

    >>> nqk.quantize_file("model.gguf", "out.gguf", "Q8_0").relative_error < 0.01
    True
    """
    return start(source, destination, format, **options).run()


def _signature() -> inspect.Signature:
    """`quantize_file`'s signature with every declared option, for `help` and editors."""
    *first, _ = inspect.signature(quantize_file).parameters.values()
    declared = (pair[:2] for group in option_groups() for pair in group.declared())
    only = inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature(
        [*first, *(inspect.Parameter(n, only, default=d) for n, d in declared)]
    )


vars(quantize_file)["__signature__"] = _signature()


def start(source: PathName, destination: PathName, format: Formats, **options: Any) -> Conversion:
    """The run that these arguments ask for, checked and planned."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"source must be a path or a hub name, not {type(source).__name__}; save a loaded model"
            " and its tokenizer with `save_pretrained`, and name that folder"
        )
    source, destination = os.fspath(source), os.fspath(destination)
    options |= registry.implied_options(source, destination, options)
    try:
        return _start(source, destination, format, **options)
    except registry.OtherSourceError as error:
        return _start(source, destination, format, **options | error.options)


def _start(source: str, destination: str, format: Formats, **options: Any) -> Conversion:
    targets = {"format": format} | {name: options.pop(name, None) for name in TARGETS[1:]}
    wanted = list(_wanted(targets))
    if options.get("onnx_file") is None and (
        kind := release_container(source, destination, targets)
    ):
        return Release(source, destination, kind, wanted, **options)
    if len(single := dict(wanted)) < len(wanted):
        ((name, _),) = Counter(name for name, _ in wanted).most_common(1)
        raise OptionError(
            f"{keyword(name)} has several values; give one, since only a release takes more: GGUF"
            " presets or sizes, with a destination that ends in /"
        )
    return Conversion(source, destination, single.pop("format", None), **single, **options)


def release_container(
    source: str, destination: str, targets: Mapping[str, Any]
) -> type[Container] | None:
    """The container of the release's files, or None if the targets ask for no release."""
    wanted = list(_wanted(targets))
    formats = [value for name, value in wanted if name == "format"]
    return registry.judge_release(source, destination, formats, len(wanted) - len(formats))


def _wanted(targets: Mapping[str, Any]) -> Iterator[Wanted]:
    for name, given in targets.items():
        for value in given if isinstance(given, list | tuple) else [given] * (given is not None):
            if isinstance(value, str):
                yield from ((name, part.strip()) for part in value.split(","))
            elif name == "format":
                raise TypeError(f"format must be a name, such as 'int4' or 'Q4_K_M', not {given!r}")
            else:
                yield from ((name, part) for part in (value if type(value) is tuple else [value]))
