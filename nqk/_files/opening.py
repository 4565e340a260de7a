"""From what the user typed to a model. Only settings and headers are read."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from nqk._files.errors import CheckpointError, HubUnreachableError, MissingExtraError, OptionError
from nqk._files.gguf.header import is_gguf
from nqk._files.gguf.model import GgufModel
from nqk._files.safetensors.names import PICKLE_SUFFIXES
from nqk._files.tensors import Model

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", ".gguf", ".onnx", *PICKLE_SUFFIXES)


def open_model(source: str, revision: str | None = None) -> Model:
    """A GGUF or ONNX file, or a safetensors file, index, folder or hub name."""
    if is_hub_name(source):
        return _open_on_hub(source, revision)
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
        from nqk._files.onnx.model import OnnxModel

        return OnnxModel(path)
    from nqk._files.folders import Folder  # A GGUF run need not import safetensors.
    from nqk._files.safetensors.model import Checkpoint

    return Checkpoint(Folder(path)) if path.is_dir() else Checkpoint(Folder(path.parent), path.name)


def is_onnx(path: Path) -> bool:
    """By its name, since the format has no signature."""
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def is_hub_name(source: str) -> bool:
    """Whether it is spelled like one, and is not a path here."""
    is_spelled_so = _HUB_NAME.fullmatch(source) and not source.lower().endswith(_FILE_SUFFIXES)
    return bool(is_spelled_so) and not Path(source).exists()


def _open_on_hub(name: str, revision: str | None) -> Model:
    from nqk._files.hub import HubFolder, cached_folder  # The hub's client is slow to import.
    from nqk._files.safetensors.model import Checkpoint

    if revision == "":
        raise OptionError("--revision: the name is empty")
    try:
        return Checkpoint(HubFolder(name, revision))
    except HubUnreachableError as error:
        with suppress(OSError, CheckpointError):
            if (cached := Checkpoint(cached_folder(name, revision, str(error)))).tensors:
                return cached
        raise HubUnreachableError(
            f"{error}, and {name} is neither in its cache nor a path here"
        ) from None
