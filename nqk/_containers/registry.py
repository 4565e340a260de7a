"""From what the user typed to a model. Only settings and headers are read."""

import re
from importlib.util import find_spec
from pathlib import Path

from nqk._containers.gguf.header import is_gguf
from nqk._containers.gguf.model import GgufModel
from nqk._containers.safetensors.names import CONFIG, PICKLE_SUFFIXES, is_companion, is_index
from nqk._errors import CheckpointError, MissingExtraError, OptionError
from nqk._model.tensors import Model

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", ".gguf", ".onnx", *PICKLE_SUFFIXES)


def open_model(source: str, revision: str | None = None, *, weights_only: bool = False) -> Model:
    """A GGUF or ONNX file, or a safetensors file, index, folder or hub name."""
    if is_hub_name(source):
        from nqk._containers.safetensors.model import Checkpoint
        from nqk._model.hub import HubFolder  # The hub's client is slow to import.

        if revision == "":
            raise OptionError("--revision: the name is empty")
        return Checkpoint(HubFolder(source, revision, weights_only=weights_only))
    if not (source and Path(source).exists()):
        raise CheckpointError(
            f"{source}: no such file"
            if source.lower().endswith(_FILE_SUFFIXES)
            else f"{source!r}: no such file or folder, and not a hub name (owner/model)"
        )
    if revision is not None:
        raise OptionError(f"--revision applies only to a hub name, and {source} is a path here")
    if is_gguf(path := Path(source)):
        return GgufModel(path)
    if is_onnx(path):
        if not find_spec("onnx"):
            raise MissingExtraError(
                'ONNX needs onnx; in nqk\'s folder, run `pip install ".[onnx]"`'
            )
        from nqk._containers.onnx.model import OnnxModel

        return OnnxModel(path)
    from nqk._containers.safetensors.model import Checkpoint
    from nqk._model.folders import Folder  # A GGUF run need not import safetensors.

    return Checkpoint(Folder(path)) if path.is_dir() else Checkpoint(Folder(path.parent), path.name)


def is_onnx(path: Path) -> bool:
    """By its name, since the format has no signature."""
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def is_hub_name(source: str) -> bool:
    """Whether it is spelled like one, and is not a path here."""
    is_spelled_so = _HUB_NAME.fullmatch(source) and not source.lower().endswith(_FILE_SUFFIXES)
    return bool(is_spelled_so) and not Path(source).exists()


def paths_of(source: str, model: Model | None = None) -> list[Path]:
    """Every file and folder here that belongs to the model, and that no output may touch."""
    if is_hub_name(source):
        from nqk._model.hub import cache_folder

        return [cache_folder(source), *cache_folder(source).glob("snapshots/*/*")]
    path, files = Path(source), (model or open_model(source)).files
    if path.is_dir():  # Its links may lead anywhere.
        inside = (place for place in (*path.glob("*"), *path.glob("*/*")) if _is_read(place.name))
        others = [place for place in inside if place.is_symlink() or place.parent.is_symlink()]
    elif not (is_gguf(path) or is_onnx(path)) and path.with_name(CONFIG).exists():
        others = [place for place in path.parent.glob("*") if _is_read(place.name)]
    else:
        others = []
    return [path, *(file.path for file in files), *others]


def _is_read(name: str) -> bool:
    return is_companion(name) or is_index(name) or name.endswith(".jinja")
