"""Gives each step of a GGUF plan its entry in an importance matrix."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nqk._containers.gguf.edits import renamed
from nqk._containers.gguf.imatrix import Imatrix, read_imatrix
from nqk._containers.gguf.presets import Preset
from nqk._containers.gguf.roles import Role, role_of
from nqk._errors import CheckpointError, OptionError, some_of
from nqk._formats import NEED_IMPORTANCE, BlockFormat
from nqk._model.plan import Request, Step


def is_searched(step: Step) -> bool:
    format = step.storage and step.storage.format
    return isinstance(format, BlockFormat) and format.uses_importance


def chosen_imatrix(request: Request) -> Imatrix | None:
    """With the entries that --include-weights or --exclude-weights leaves, by their new names."""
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
    # A pruned layer's entries still count in the metadata.
    names = (renamed(name, request.prune_layers) or f"pruned {name}" for name in entries)
    return replace(imatrix, entries=dict(zip(names, entries.values(), strict=True)))


def with_importance(steps: Sequence[Step], imatrix: Imatrix) -> list[Step]:
    """The entries are checked now, so that a bad one stops nothing midway."""

    def guided(step: Step) -> Step:
        name, shape = step.tensor.name, step.tensor.shape
        if not (step.storage and (entry := imatrix.entries.get(name))):
            return step
        size, needed = entry.sums.size, shape[-1] * (1, *shape)[-3]
        if size != needed and role_of(name) is not Role.EMBEDDING:
            raise CheckpointError(
                f"{imatrix.path} was made for another model: it has {size:,} values for {name},"
                f" which needs {needed:,}"
            )
        if size != needed or not is_searched(step):
            return step
        entry.read(shape[-1])
        return replace(step, importance=entry)

    return list(map(guided, steps))


def _unguided(steps: Sequence[Step]) -> list[Step]:
    """llama-imatrix usually leaves out the embedding and the head, so they do not count."""
    inner = (s for s in steps if role_of(s.tensor.name) not in (Role.EMBEDDING, Role.HEAD))
    return [step for step in inner if is_searched(step) and not step.importance]


def starved(steps: Sequence[Step], preset: str) -> Step | None:
    """The first that lacks importance, and whose type is too coarse to do without."""
    needy = NEED_IMPORTANCE | ({"q2_k"} if preset == "Q2_K_S" else set())
    return next((step for step in _unguided(steps) if str(step.storage) in needy), None)


def importance_notes(
    steps: Sequence[Step], preset: Preset, imatrix: Imatrix | None, *, dry_run: bool
) -> list[str]:
    """Says which tensors go without importance, or refuses where the preset cannot."""
    if step := starved(steps, preset.name):
        what = f"{preset.name}, with {step.storage} tensors,"
        if imatrix:
            raise CheckpointError(f"{imatrix.path} lacks {step.tensor.name}, which {what} needs")
        if not dry_run:
            raise OptionError(f"{what} needs an importance matrix; pass --imatrix or --calibrate")
        return [f"A real run of {what} needs --imatrix or --calibrate."]
    if imatrix and (bare := [step.tensor.name for step in _unguided(steps)]):
        return [f"The importance matrix has no entry for {some_of(bare)}."]
    is_idle = imatrix and not any(step.importance for step in steps)
    return ["No tensor's type uses the importance matrix."] if is_idle else []
