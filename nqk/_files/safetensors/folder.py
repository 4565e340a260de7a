"""What an output folder holds besides its weights: the config, the index and copied files."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from nqk._files.checkpoint import Place
from nqk._files.companions import is_companion, is_vocabulary
from nqk._files.safetensors.config import CONFIG, Config
from nqk._files.safetensors.plan import Shard
from nqk._files.shards import INDEX_SUFFIX, output_stem
from nqk._files.signatures import LFS_POINTER, refuse_lookalike


def find_companions(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.iterdir() if is_companion(path.name) and path.is_file())
    for path in paths:
        with path.open("rb") as file:
            if (head := file.read(64)).startswith(LFS_POINTER):
                refuse_lookalike(path, head)
    return paths


def companion_notes(place: Place, companions: Sequence[Path]) -> Iterator[str]:
    """Says what the output lacks, or may lack, of the model's other files."""
    paths = sorted(place.folder.iterdir())
    if dead := [path.name for path in paths if is_companion(path.name) and not path.exists()]:
        yield f"Left out, as dead links: {', '.join(dead)}."
    if place.is_offline:
        names = [path.name for path in companions]
        advice = " It has no tokenizer; if the model has one, run this again online."
        yield (
            "The hub did not answer, so of the model's other files the output has only those in"
            f" its cache: {', '.join(names) or 'none'}."
            f"{'' if any(map(is_vocabulary, names)) else advice}"
        )


def start_folder(
    folder: Path, shards: Sequence[Shard], companions: Sequence[Path], config: Config | None
) -> dict[Path, Shard]:
    """Writes all but the shards, and gives each of those its path."""
    for path in companions:
        shutil.copyfile(path, folder / path.name)
    if config is not None:
        _write_json(folder / CONFIG, config)
    stem = output_stem(shards[0].tensors[0].source.path)
    if len(shards) == 1:
        return {folder / f"{stem}.safetensors": shards[0]}
    files = {
        folder / f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    entries = [(entry, path) for path, shard in files.items() for entry in shard.entries()]
    index = {
        "metadata": {"total_size": sum(entry.nbytes for entry, _ in entries)},
        "weight_map": dict(sorted((entry.name, path.name) for entry, path in entries)),
    }
    _write_json(folder / f"{stem}{INDEX_SUFFIX}", index)
    return files


def _write_json(path: Path, content: object) -> None:
    path.write_bytes(f"{json.dumps(content, indent=2)}\n".encode())
