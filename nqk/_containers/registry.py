"""Which container a source is, and which one a destination's name asks for."""

import os
import re
from pathlib import Path

from nqk._containers.gguf.container import Gguf
from nqk._containers.onnx.container import Onnx
from nqk._containers.safetensors.container import Safetensors
from nqk._containers.safetensors.model import Checkpoint
from nqk._containers.safetensors.names import PICKLE_SUFFIXES
from nqk._errors import CheckpointError, OptionError, keyword
from nqk._model.container import Container
from nqk._model.tensors import Model

CONTAINERS: list[type[Container]] = [Gguf, Safetensors, Onnx]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Not every suffix, since folders have names such as Qwen2.5-0.5B and model.int4.
_OTHER_FILES = (
    *PICKLE_SUFFIXES,
    *(".safetensor", ".sft", ".st", ".ggml", ".npy", ".npz", ".h5", ".hdf5", ".keras"),
    *(".msgpack", ".pb", ".tflite", ".mlmodel", ".json", ".zip", ".tar", ".gz", ".tgz"),
)


def _is_file_name(name: str) -> bool:
    return name.lower().endswith((*(kind.suffix for kind in CONTAINERS), ".json", *PICKLE_SUFFIXES))


def is_hub_name(source: str) -> bool:
    """Whether it is spelled like one, and is not a path here."""
    return bool(_HUB_NAME.fullmatch(source)) and not (
        _is_file_name(source) or Path(source).exists()
    )


def container_of(source: str) -> type[Container]:
    """A hub name, a folder and any file that no other container claims count as safetensors."""
    if is_hub_name(source):
        return Safetensors
    if not (source and Path(source).exists()):
        raise CheckpointError(
            f"{source}: no such file"
            if _is_file_name(source)
            else f"{source!r}: no such file or folder, and not a hub name (owner/model)"
        )
    return next((kind for kind in CONTAINERS if kind.holds(Path(source))), Safetensors)


def open_model(source: str, revision: str | None = None, *, weights_only: bool = False) -> Model:
    """Reads the settings and headers of a file, a folder or a hub model."""
    if is_hub_name(source):
        from nqk._model.hub import HubFolder  # The hub's client is slow to import.

        if revision == "":
            raise OptionError(f"{keyword('revision')}: the name is empty")
        return Checkpoint(HubFolder(source, revision, weights_only=weights_only))
    kind = container_of(source)
    if revision is not None:
        raise OptionError(
            f"{keyword('revision')} applies only to a hub name, and {source} is a path here"
        )
    return kind.open(Path(source))


def paths_of(source: str, model: Model | None = None) -> list[Path]:
    """Every file and folder here that belongs to the model, and that no output may touch."""
    if is_hub_name(source):
        from nqk._model.hub import cache_folder

        return [cache_folder(source), *cache_folder(source).glob("snapshots/*/*")]
    return (model or open_model(source)).paths()


def outputs_for(source: type[Container]) -> list[type[Container]]:
    return [kind for kind in CONTAINERS if kind is source or source.name in kind.converts]


def judge_destination(source: type[Container], name: str) -> tuple[type[Container], bool]:
    """The container that a destination's name asks for, and whether it is to be a folder."""
    if not name:
        raise OptionError("the destination's name is empty")
    suffix, has_slash = Path(name).suffix.lower(), name.endswith(("/", os.sep))
    named = next((kind for kind in CONTAINERS if kind.suffix == suffix), None)
    if named in (possible := outputs_for(source)) and not has_slash:
        return named, False
    is_foreign = (named or suffix in _OTHER_FILES) and suffix not in (source.other_suffixes or ())
    if source.writes_folders and (has_slash or not is_foreign or Path(name).is_dir()):
        return source, True
    if not (has_slash or is_foreign or source.other_suffixes is None):
        return source, False
    endings = [kind.suffix for kind in possible] + ["/ for a folder"] * source.writes_folders
    what = "a folder" if has_slash else f"a {suffix} file" if suffix else "that"
    raise OptionError(
        f"{name}: nqk does not write {what} from {source.name}; end the name in"
        f" {' or '.join(endings)}"
    )
