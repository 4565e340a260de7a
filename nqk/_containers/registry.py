"""Which container a source is, and which one a destination's name asks for."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from nqk._containers.adapters.adapter import Adapter
from nqk._containers.adapters.base import base_in, has_adapter, has_model, named_base
from nqk._containers.adapters.model import MergedCheckpoint
from nqk._containers.gguf.container import Gguf
from nqk._containers.gguf.model import GgufModel
from nqk._containers.onnx.container import Onnx
from nqk._containers.onnx_folders.container import OnnxFolder
from nqk._containers.onnx_folders.model import Export
from nqk._containers.onnx_folders.names import ANY, holds_only_onnx, onnx_files
from nqk._containers.safetensors.container import Safetensors
from nqk._containers.safetensors.model import Checkpoint
from nqk._containers.safetensors.names import PICKLE_SUFFIXES
from nqk._errors import NO_SUCH_FILE, CheckpointError, OptionError, keyword
from nqk._formats import full_name
from nqk._model.container import Container
from nqk._model.folders import Folder
from nqk._model.request import Request
from nqk._model.tensors import Model

CONTAINERS: list[type[Container]] = [Gguf, Safetensors, Onnx]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Not every suffix, since folders have names such as Qwen2.5-0.5B and model.int4.
_OTHER_FILES = (
    *PICKLE_SUFFIXES,
    *(".safetensor", ".sft", ".st", ".ggml", ".npy", ".npz", ".h5", ".hdf5", ".keras"),
    *(".msgpack", ".pb", ".tflite", ".mlmodel", ".json", ".zip", ".tar", ".gz", ".tgz"),
)


class OtherSourceError(CheckpointError):
    """A hub model's list of files shows that it is no checkpoint. With `options`, it opens."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__("the source is not a checkpoint")
        self.options = dict(options)


def _is_file_name(name: str) -> bool:
    return name.lower().endswith((*(kind.suffix for kind in CONTAINERS), ".json", *PICKLE_SUFFIXES))


def is_hub_name(source: str) -> bool:
    """Whether it is spelled like one, and is not a path here."""
    return bool(_HUB_NAME.fullmatch(source)) and not (
        _is_file_name(source) or Path(source).exists()
    )


def container_of(source: str, onnx_file: str | None = None) -> type[Container]:
    """A hub name, a folder and any file that no other container claims count as safetensors.

    A folder of nothing but ONNX counts as that, and so does any folder with an `onnx_file`.
    """
    if is_hub_name(source):
        return Safetensors if onnx_file is None else Onnx
    if not (source and Path(source).exists()):
        raise CheckpointError(
            f"{source}: {NO_SUCH_FILE}"
            if _is_file_name(source)
            else f"{source!r}: no such file or folder; give a path, or a hub name as owner/model"
        )
    if (path := Path(source)).is_dir() and (onnx_file is not None or holds_only_onnx(Folder(path))):
        return Onnx
    return next((kind for kind in CONTAINERS if kind.holds(path)), Safetensors)


def container_of_model(source: str, model: Model) -> type[Container]:
    """For a source that is open, so that a hub model's files are known."""
    return Onnx if isinstance(model, Export) else container_of(source)


def export_of(model: Model) -> Export | None:
    """An ONNX model with the folder around it, or None for any other model."""
    if isinstance(model, Export):
        return model
    is_file = Onnx.holds(model.path) and not isinstance(model, GgufModel)
    return Export.around(cast(Any, model)) if is_file else None


def onnx_twin(model: Model) -> Export | None:
    """The ONNX model that lies in a checkpoint's folder too, if there is one."""
    if type(model) is not Checkpoint or model.named or not onnx_files(model.folder):
        return None
    return Export.within(model.folder)


def implied_options(source: str, destination: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A folder's ONNX files are meant if the destination or an option suits only them."""
    own, others = ({name for name, *_ in k.options.declared()} for k in (Onnx, Safetensors))
    is_file = destination.lower().endswith(Onnx.suffix)
    if options.get("onnx_file") is not None or not (is_file or any(map(options.get, own - others))):
        return {}
    is_here = bool(source) and Path(source).is_dir() and onnx_files(Folder(Path(source)))
    return {"onnx_file": ANY} if is_here or is_hub_name(source) else {}


def _on_hub(name: str, revision: str | None, *, weights_only: bool = False) -> Folder:
    from nqk._model.hub import HubFolder  # The hub's client is slow to import.

    if revision == "":
        raise OptionError(f"{keyword('revision')}: the name is empty")
    return HubFolder(name, revision, weights_only=weights_only)


def open_model(
    source: str,
    revision: str | None = None,
    base: str | None = None,
    onnx_file: str | None = None,
    *,
    weights_only: bool = False,
    in_float32: bool = False,
) -> Model:
    """Reads the settings and headers of a file, a folder or a hub model.

    An adapter is merged into its base, or into `base`. `in_float32` leaves its sums unrounded.
    """
    kind, path = container_of(source, onnx_file), Path(source)
    if is_hub_name(source):
        folder = _on_hub(source, revision, weights_only=weights_only)
    elif revision is not None:
        raise OptionError(
            f"{keyword('revision')} applies only to a hub name, and {source} is a path here"
        )
    else:
        folder = Folder(path)
    is_folder = is_hub_name(source) or path.is_dir()
    if onnx_file is not None and not is_folder:
        raise OptionError(
            f"{keyword('onnx_file')} applies only to a folder or a hub name, and {source} is a file"
        )
    is_export = is_folder and (kind is Onnx or (is_hub_name(source) and holds_only_onnx(folder)))
    is_adapter = is_folder and not is_export and has_adapter(folder)
    if is_adapter and (base is not None or not has_model(folder)):
        adapter = Adapter(folder)
        return MergedCheckpoint(adapter, _base_of(adapter, source, base), in_float32=in_float32)
    if base is not None:
        raise OptionError(
            f"{keyword('base')} applies only to an adapter's folder, and {source} is not one; name"
            " the folder that has adapter_config.json as the source, or leave the option out"
        )
    if is_export:
        return Export.within(folder, ANY if onnx_file is None else onnx_file)
    return Checkpoint(folder) if is_hub_name(source) else kind.open(path)


def _base_of(adapter: Adapter, source: str, base: str | None) -> Checkpoint:
    folder, settings = adapter.folder, adapter.settings
    if base is None:
        return named_base(folder, settings, _on_hub, may_be_here=not is_hub_name(source))
    if (kind := container_of(base)) is not Safetensors:
        raise OptionError(
            f"{keyword('base')}: {base} is {kind.name}; name the checkpoint that it was made from"
        )
    if os.path.realpath(base) == os.path.realpath(source):
        return base_in(folder, folder)
    if is_hub_name(base):
        is_its_own = base == settings.get("base_model_name_or_path")
        return base_in(_on_hub(base, (is_its_own and settings.get("revision")) or None), folder)
    path = Path(base)
    return base_in(Folder(path), folder) if path.is_dir() else Safetensors.open(path)


def open_source(request: Request) -> Model:
    """The model that a run reads."""
    is_float32 = full_name(request.format) == "float32"
    origin = request.revision, request.base, request.onnx_file
    model = open_model(request.source, *origin, in_float32=is_float32)
    if not isinstance(model, Export):
        return model
    if container_of(request.source, request.onnx_file) is not Onnx:
        raise OtherSourceError({"onnx_file": ANY})
    return model if request.is_folder else model.only_graph()


def paths_of(source: str, model: Model | None = None) -> list[Path]:
    """Every file and folder here that belongs to the model, and that no output may touch."""
    if is_hub_name(source):
        from nqk._model.hub import cache_folder

        cache, here = cache_folder(source), filter(os.path.exists, model.paths() if model else ())
        return [cache, *cache.glob("snapshots/*/*"), *here]  # An adapter's base may be here.
    return (model or open_model(source)).paths()


def outputs_for(source: type[Container]) -> list[type[Container]]:
    return [kind for kind in CONTAINERS if kind is source or source.name in kind.converts]


def judge_release(
    source: str, name: str, formats: Sequence[str], budgets: int
) -> type[Container] | None:
    """The container of a release, if the formats and the number of budgets ask for one."""
    suffix, has_slash = Path(name).suffix.lower(), name.endswith(("/", os.sep))
    is_file = not has_slash and (_is_file_name(name) or suffix in _OTHER_FILES)
    if is_file or not (name and (formats or budgets)):
        return None
    own = container_of(source)
    if not (has_slash or own.writes_folders or Path(name).is_dir()):
        return None
    for kind in outputs_for(own):
        if kind.publisher and (kind is own or budgets or any(map(kind.publisher.claims, formats))):
            return kind
    return None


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
        return OnnxFolder if source is Onnx else source, True
    if not (has_slash or is_foreign or source.other_suffixes is None):
        return source, False
    has_folders = source.writes_folders or source.publisher is not None
    endings = [kind.suffix for kind in possible] + ["/ for a folder"] * has_folders
    what = "a folder" if has_slash else f"a {suffix} file" if suffix else "that"
    raise OptionError(
        f"{name}: nqk does not write {what} from {source.name}; end the name in"
        f" {' or '.join(endings)}"
    )
