"""What the converter is given: a checkpoint's tensors, and a folder of its data files alone."""

import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from nqk._containers.gguf.converter.moved import Move
from nqk._containers.safetensors import names
from nqk._containers.safetensors.model import Checkpoint
from nqk._errors import CheckpointError
from nqk._model.reading import LARGEST_JSON, LFS_POINTER, SourceFile, refuse_lookalike
from nqk._model.tensors import StoredTensor

WEIGHTS = "model.safetensors"
"""An empty file of this name stands for all of the checkpoint's tensors."""
_MTP = re.compile(r"mtp|nextn|eh_proj|\.[eh]norm\.")
_DATA = re.compile(r".*\.(jsonl?|txt|jinja|model|tiktoken|safetensors|pth?|np[yz])")


class UnsupportedError(CheckpointError):
    """The converter has no class for the model."""


class NeedsWeights(BaseException):
    """The converter looks at weights that are still on the hub. It must not catch this."""


@dataclass(frozen=True)
class Entry:
    """One tensor of the converter's output."""

    name: str
    shape: tuple[int, ...]
    ggml_type: int
    sources: tuple[str, ...]
    """The names of the checkpoint's tensors that it is made of."""
    move: Move | None = None
    """None if the converter computes it."""
    data: bytes | None = None
    """Its content, if it is computed and small."""
    offset: float = 0
    """Unless it is 0, the tensor is its source plus this, as some families' norms are."""


@dataclass(frozen=True)
class Job:
    checkout: Path
    place: str
    """How messages name the checkpoint."""
    model_name: str
    files: Mapping[str, SourceFile]
    tensors: Sequence[StoredTensor]
    flags: tuple[str, ...]
    checks_all: bool
    """Whether large tensors' moves are checked on the real weights too."""
    key: str = field(default_factory=secrets.token_hex)

    @property
    def lacks_mtp(self) -> bool:
        """transformers drops the block for multi-token prediction, and leaves it in the config."""
        return "--mmproj" not in self.flags and not any(_MTP.search(t.name) for t in self.tensors)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A temporary folder with the model's name, which the converter writes into the file."""
        with tempfile.TemporaryDirectory(prefix="nqk-") as top:
            (folder := Path(top, Path(self.model_name).name or "model")).mkdir()
            for name, file in self.files.items():
                (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
                if names.is_weights(name) or file.size > LARGEST_JSON:  # It may be read later.
                    path.symlink_to(str(file.location))
                    continue
                with file.open() as original, path.open("wb") as copy:
                    if (head := original.read(64)).startswith(LFS_POINTER) and _is_vital(name):
                        refuse_lookalike(file.path, head)
                    copy.write(head)
                    shutil.copyfileobj(original, copy)
            index = {"weight_map": {tensor.name: WEIGHTS for tensor in self.tensors}}
            (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index), encoding="utf-8")
            (folder / WEIGHTS).touch()
            yield folder


def _is_vital(name: str) -> bool:
    return names.is_for_loaders(name) and not names.is_weights(name)


def data_files(checkpoint: Checkpoint) -> dict[str, SourceFile]:
    """The files that the converter may read beside the weights. None of them is code."""
    folder, own = checkpoint.folder, {tensor.file for tensor in checkpoint.tensors}
    inners = [
        inner
        for inner in filter(names.may_be_part, folder.entries())
        if inner in names.LOADERS_FOLDERS or folder.has(inner + names.CONFIG)
    ]
    found = {}
    for inner in ("", *inners):
        for name in filter(folder.has, neighbours := folder.entries(inner)):
            if name.endswith("/") or names.is_index(name) or names.is_litter(name):
                continue
            if name.startswith("adapter_") or name in checkpoint.shards[""]:
                continue
            if names.is_weights(name) and names.is_spare(name, neighbours, beside_model=not inner):
                continue
            if _is_vital(name):
                found[name] = folder.fetch(name)
            elif (name == names.CARD or _DATA.fullmatch(name)) and not folder.stray_link(name):
                file = folder.file(name)
                # A large file on the hub is a further model only if it has a config of its own.
                is_worth_it = file.location or file.size <= LARGEST_JSON or inner
                if is_worth_it and file not in own:
                    found[name] = folder.fetch(name)
    return found
