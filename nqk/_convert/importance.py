"""Gives each step of a GGUF plan its entry in an importance matrix."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from nqk._convert.gguf_edits import renamed
from nqk._convert.plan import Request, Step
from nqk._convert.presets import Preset
from nqk._convert.roles import Role, role_of
from nqk._files.errors import CheckpointError, OptionError, some_of
from nqk._files.gguf.imatrix import Imatrix, read_imatrix
from nqk._formats import BLOCK_FORMATS, BlockFormat


def _is_searched(step: Step) -> bool:
    format = step.storage and step.storage.format
    return isinstance(format, BlockFormat) and format.uses_importance


def chosen_imatrix(request: Request) -> Imatrix | None:
    """With the entries that --include-weights or --exclude-weights leaves."""
    if request.imatrix is None:
        return None
    imatrix, includes = read_imatrix(Path(request.imatrix)), bool(request.include_weights)
    option = "--include-weights" if includes else "--exclude-weights"
    parts = request.include_weights or request.exclude_weights
    for part in (part for part in parts if not any(part in name for name in imatrix.entries)):
        raise OptionError(f"{option} {part!r} is part of no name in {imatrix.path}")
    entries = {n: e for n, e in imatrix.entries.items() if any(p in n for p in parts) == includes}
    if not entries:
        raise OptionError(f"{option} leaves nothing of {imatrix.path}; leave out --imatrix")
    return replace(imatrix, entries=entries)


def with_importance(steps: Sequence[Step], imatrix: Imatrix, pruned: Collection[int]) -> list[Step]:
    """The entries are checked now, so that a bad one stops nothing midway."""
    entries = {renamed(name, pruned): entry for name, entry in imatrix.entries.items()}

    def guided(step: Step) -> Step:
        name, shape = step.tensor.name, step.tensor.shape
        if not (step.storage and (entry := entries.get(name))):
            return step
        size, needed = entry.sums.size, shape[-1] * (1, *shape)[-3]
        if size != needed and role_of(name) is not Role.EMBEDDING:
            raise CheckpointError(
                f"{imatrix.path} was made for another model: it has {size:,} values for {name},"
                f" which needs {needed:,}"
            )
        if size != needed or not _is_searched(step):
            return step
        entry.read(shape[-1])
        return replace(step, importance=entry)

    return list(map(guided, steps))


def importance_notes(
    steps: Sequence[Step], preset: Preset, imatrix: Imatrix | None, *, dry_run: bool
) -> list[str]:
    """Says which tensors go without importance, or refuses where the preset cannot."""
    # llama-imatrix usually leaves out the embedding and the head.
    inner = (s for s in steps if role_of(s.tensor.name) not in (Role.EMBEDDING, Role.HEAD))
    bare = {s.tensor.name: str(s.storage) for s in inner if _is_searched(s) and not s.importance}
    needy = {row.name for row in BLOCK_FORMATS if row.needs_importance}
    needy |= {"q2_k"} if preset.name == "Q2_K_S" else set()
    starved = [name for name in bare if bare[name] in needy]
    what = f"{preset.name}, with {bare[starved[0]]} tensors," if starved else ""
    if imatrix is None:
        if starved and not dry_run:
            raise OptionError(f"{what} needs an importance matrix; pass --imatrix or --calibrate")
        return [f"A real run of {what} needs --imatrix or --calibrate."] if starved else []
    if starved:
        raise CheckpointError(f"{imatrix.path} lacks {starved[0]}, which {bare[starved[0]]} needs")
    if bare:
        return [f"The importance matrix has no entry for {some_of(list(bare))}."]
    is_used = any(step.importance for step in steps)
    return [] if is_used else ["No tensor's type uses the importance matrix."]
