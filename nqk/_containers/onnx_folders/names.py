"""Which of a folder's ONNX files make its model, by their names."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from nqk._containers.safetensors.names import CONFIG, base_of
from nqk._errors import CheckpointError, OptionError, keyword
from nqk._model.folders import Folder

ANY = "*"
"""The pattern that leaves the choice of files to nqk."""
SUBFOLDER = "onnx/"

_VARIANT = re.compile(
    r"(?i)([-_.](quant(ized)?|opt(imized)?|O\d|b?fp?16|fp32|bnb4|(q?u?int|q)\d(f16)?(_\w+)?))+$"
)
_PART = re.compile(r"(en|de)coder|embed|(text|vision|audio|language)_model")
_MERGED, _UNMERGED = "decoder_model_merged", ("decoder_model", "decoder_with_past_model")
_DEEPEST, _MOST_LISTED = 6, 12


def _walk(folder: Folder) -> Iterator[str]:
    """Yields the files that are not hidden, from the top down."""
    for inner in (waiting := [""]):
        with suppress(PermissionError):
            for name in (n for n in folder.entries(inner) if not base_of(n).startswith(".")):
                if not name.endswith("/"):
                    yield name
                elif name.count("/") <= _DEEPEST:
                    waiting.append(name)


def onnx_files(folder: Folder) -> list[str]:
    return [name for name in _walk(folder) if name.lower().endswith(".onnx")]


def holds_only_onnx(folder: Folder) -> bool:
    """Whether it has ONNX files, and no checkpoint."""
    has_checkpoint = any(".safetensors" in n or "pytorch_model" in n for n in _walk(folder))
    return not has_checkpoint and bool(onnx_files(folder))


def _stem(name: str) -> str:
    return posixpath.splitext(base_of(name))[0]


def graph_of(name: str) -> str:
    """What a file's variants share: `encoder_model` for `onnx/encoder_model_q4.onnx`."""
    return _VARIANT.sub("", _stem(name))


def is_part(name: str) -> bool:
    """Whether it is named like one of a model's several graphs, such as its encoder."""
    return bool(_PART.search(_stem(name)))


def inner_of(name: str) -> str:
    return name.removesuffix(base_of(name))


def home_of(folder: Folder, name: str, needed: str = CONFIG) -> str | None:
    """The folder that has a graph's `needed` file: the one around `onnx/`, or the graph's own."""
    inner = inner_of(name)
    homes = inner.removesuffix(SUBFOLDER) if base_of(inner) == "onnx" else inner, inner
    return next((home for home in homes if folder.has(home + needed)), None)


def choose_graphs(folder: Folder, pattern: str) -> list[str]:
    """One model's files among those that match: floats first, `onnx/` first, `model.onnx` first."""
    if not (every := onnx_files(folder)):
        raise CheckpointError(
            f"{folder.describe()} holds no ONNX file; export one with `optimum-cli export onnx`,"
            " or write GGUF or safetensors"
        )
    found = [name for name in every if name == pattern] or [
        name
        for name in every
        if any(fnmatchcase(own, pattern) for own in (name, base_of(name), _stem(name)))
    ]
    if not found:
        raise OptionError(
            f"{keyword('onnx_file')} {pattern!r} matches none of the ONNX files in"
            f" {folder.describe()}: {listed(every)}"
        )
    variants = {name: _stem(name).removeprefix(graph_of(name))[1:] for name in found}
    for preferred in (("", "fp32"), ("fp16",)):
        found = [name for name in found if variants[name] in preferred] or found
    for inner in (SUBFOLDER, ""):
        found = [name for name in found if inner_of(name) == inner] or found
    found = [name for name in found if graph_of(name) == "model"] or found
    if _MERGED in map(graph_of, found):
        found = [name for name in found if graph_of(name) not in _UNMERGED]
    are_parts = len({*map(inner_of, found)}) == 1 and len({*map(graph_of, found)}) == len(found)
    if found[1:] and not (are_parts and any(map(is_part, found))):
        raise OptionError(
            f"{folder.describe()} holds several ONNX models ({listed(found)}); pick one, as with"
            f" {keyword('onnx_file', found[0])}"
        )
    return found


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
