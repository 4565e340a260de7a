"""What is to be written, settled from the headers alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from nqk._files.errors import CheckpointError
from nqk._files.recipes import Recipe
from nqk._files.safetensors import layout
from nqk._files.safetensors.config import Config, scale_dtype
from nqk._files.safetensors.scheme import Scheme
from nqk._files.safetensors.selection import check_patterns, reason_to_keep
from nqk._files.safetensors.writer import TYPE_NAMES, Entry
from nqk._files.tensors import StoredTensor


@dataclass(frozen=True)
class PlannedTensor:
    source: StoredTensor
    scheme: Scheme
    reason: str | None
    """Why it is copied, or None if it is to be converted."""
    scale_dtype: str

    @property
    def recipe(self) -> Recipe:
        return self.scheme.recipe(self.scale_dtype)

    def entries(self) -> Iterator[Entry]:
        tensor = self.source
        if self.reason:
            yield Entry(tensor.name, tensor.stored_as, tensor.shape, tensor.nbytes)
        elif self.scheme.is_cast:
            yield Entry.of(tensor.name, TYPE_NAMES[self.scheme.format], tensor.shape)
        else:
            yield from layout.entries(tensor, self.scheme, self.scale_dtype)


@dataclass(frozen=True)
class Shard:
    """One output file. It pickles, so that another process or machine can write it."""

    tensors: tuple[PlannedTensor, ...]
    metadata: dict[str, str]

    @property
    def weights(self) -> int:
        return sum(tensor.source.size for tensor in self.tensors)

    def entries(self) -> list[Entry]:
        return [entry for tensor in self.tensors for entry in tensor.entries()]


def plan_tensors(
    tensors: Sequence[StoredTensor],
    scheme: Scheme,
    config: Config,
    include: Sequence[str],
    exclude: Sequence[str],
) -> list[PlannedTensor]:
    check_patterns("--include", include, tensors)
    check_patterns("--exclude", exclude, tensors)
    planned = [
        PlannedTensor(
            t, scheme, reason_to_keep(t, scheme, include, exclude), scale_dtype(config, t)
        )
        for t in tensors
    ]
    if not scheme.is_cast:
        _check_loadable(planned)
    return planned


def _check_loadable(planned: Sequence[PlannedTensor]) -> None:
    if all(tensor.reason for tensor in planned):
        reasons = Counter(tensor.reason for tensor in planned).most_common()
        listed = "; ".join(f"{count} x {reason}" for reason, count in reasons)
        raise CheckpointError(f"no tensor can be quantized ({listed})")
    names = Counter(entry.name for tensor in planned for entry in tensor.entries())
    if clashes := [name for name, count in names.items() if count > 1]:
        raise CheckpointError(f"the model already has a tensor {clashes[0]}; is it quantized?")
    for tensor in planned:
        if tensor.reason and ".experts." in tensor.source.name:
            raise CheckpointError(
                "transformers loads a quantized model only if all its experts are quantized, and"
                f" {tensor.source.name} would not be: {tensor.reason}"
            )


def plan_shards(planned: Sequence[PlannedTensor], *, merge: bool) -> list[Shard]:
    """One for each file of the source, or one for them all."""
    groups: dict[Path, list[PlannedTensor]] = {}
    for tensor in planned:
        groups.setdefault((planned[0] if merge else tensor).source.path, []).append(tensor)
    return [Shard(tuple(tensors), _metadata(path)) for path, tensors in groups.items()]


def _metadata(path: Path) -> dict[str, str]:
    own: dict[str, str] = safe_open(path, "numpy").metadata() or {}  # type: ignore[no-untyped-call]
    return {"format": "pt"} | own  # transformers refuses metadata that names no framework.
