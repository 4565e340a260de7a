"""Which files of a folder hold the checkpoint."""

import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from nqk._files.errors import CheckpointError
from nqk._files.json_file import read_json
from nqk._files.signatures import PICKLE_ADVICE, PICKLE_SUFFIXES

INDEX_SUFFIX = ".safetensors.index.json"

_NUMBERED = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.safetensors")
_LOADERS_STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
_WRITTEN = re.compile(rf"({'|'.join(_LOADERS_STEMS)})(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def choose_files(names: Collection[str], place: object) -> list[str]:
    """Of the names in a folder or a repository: one index, or else the safetensors files."""
    # macOS leaves a hidden "._" twin beside each file that it copies to a foreign disk.
    names = sorted(name for name in names if not name.startswith("."))
    for usual in ("model.safetensors", "model" + INDEX_SUFFIX):  # as transformers prefers them
        if usual in names:
            return [usual]
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise CheckpointError(f"{place} holds several checkpoints; name one: {', '.join(indexes)}")
    if chosen := indexes or [name for name in names if name.endswith(".safetensors")]:
        _check_numbering(chosen, place)
        return chosen
    if ggufs := [name for name in names if name.lower().endswith(".gguf")]:
        # An importance matrix or a vision projector often lies beside the model.
        best = min(ggufs, key=lambda name: bool(re.search("imatrix|mmproj", name.lower())))
        advice = (
            f"name one file, such as {place / best}"
            if isinstance(place, Path)
            else (f"download one and name it, such as {best}")
        )
        raise CheckpointError(f"{place} holds GGUF and no safetensors file; {advice}")
    if pickles := [name for name in names if name.endswith(PICKLE_SUFFIXES)]:
        raise CheckpointError(f"{place} holds a pickle checkpoint, {pickles[0]}; {PICKLE_ADVICE}")
    raise CheckpointError(f"{place} holds no safetensors file")


def _check_numbering(names: list[str], place: object) -> None:
    series = {match.group("stem", "count") for match in map(_NUMBERED.fullmatch, names) if match}
    for stem, count in sorted(series):
        # Most writers count from 1, and a few from 0.
        first = 0 if f"{stem}-00000-of-{count}.safetensors" in names else 1
        for number in range(first, first + int(count)):
            if (shard := f"{stem}-{number:05}-of-{count}.safetensors") not in names:
                raise CheckpointError(f"{place} is missing the shard {shard}")


def check_whole(path: Path) -> None:
    """Refuses one shard of several, in which a loader would fill the gaps with random weights."""
    if (match := _NUMBERED.fullmatch(path.name)) and int(match["count"]) > 1:
        raise CheckpointError(
            f"{path} is one shard of {int(match['count'])}, not a whole model; name its folder"
        )


def output_stem(source: Path) -> str:
    """transformers, diffusers and PEFT each look for weights under a name of their own."""
    return next((stem for stem in _LOADERS_STEMS if source.name.startswith(stem)), "model")


def is_written_name(name: str) -> bool:
    """Whether nqk gives this name to shards or to their index."""
    return bool(_WRITTEN.fullmatch(name))


def read_index(path: Path) -> dict[str, set[str]]:
    """Each shard's file name, with the names of the tensors that the index puts in it."""
    index = read_json(path)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(s, str) for s in weight_map.values()):
        raise CheckpointError(f"{path} has no weight_map from tensor names to file names")
    shards: dict[str, set[str]] = {}
    for tensor, shard in weight_map.items():
        shards.setdefault(shard, set()).add(tensor)
    for shard in shards:
        # By name, since the hub's cache is made of links. Windows paths know both separators.
        spelled = PureWindowsPath(shard)
        if spelled.anchor or ".." in spelled.parts:
            raise CheckpointError(f"{path} names a shard outside its folder: {shard}")
    return dict(sorted(shards.items()))
