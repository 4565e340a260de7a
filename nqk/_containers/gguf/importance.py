"""Matches the entries of an importance matrix, which `imatrix.py` parses, to a plan's tensors."""

from collections.abc import Sequence
from dataclasses import replace

from nqk._containers.gguf.edits import renamed
from nqk._containers.gguf.imatrix import Entry, Imatrix, read_imatrix
from nqk._containers.gguf.options import GgufOptions
from nqk._containers.gguf.presets import needing_importance
from nqk._containers.gguf.roles import Role, role_of
from nqk._errors import CheckpointError, OptionError, keyword, some_of
from nqk._model.plan import Step


def load_imatrix(options: GgufOptions) -> Imatrix | None:
    """Opens the matrix, filters its entries by the options, and renumbers them after pruning."""
    if options.imatrix is None:
        return None
    imatrix, includes = read_imatrix(options.imatrix), bool(options.include_weights)
    option = keyword("include_weights" if includes else "exclude_weights")
    parts = options.include_weights or options.exclude_weights
    for part in (part for part in parts if not any(part in name for name in imatrix.entries)):
        raise OptionError(
            f"{option} {part!r} is part of no name in {imatrix.path}; give a part of a tensor's"
            " name, such as attn_v"
        )
    entries = {n: e for n, e in imatrix.entries.items() if any(p in n for p in parts) == includes}
    if not entries:
        raise OptionError(
            f"{option} leaves nothing of {imatrix.path}; leave out {keyword('imatrix')}"
        )
    # A pruned layer's entries still count in the metadata.
    names = (renamed(name, options.prune_layers) or f"pruned {name}" for name in entries)
    return replace(imatrix, entries=dict(zip(names, entries.values(), strict=True)))


def entry_for(steps: Sequence[Step], imatrix: Imatrix | None) -> Entry | None:
    """The entry for one tensor's candidate steps, or None if none of them can use it."""
    name, shape = steps[0].tensor.name, steps[0].tensor.shape
    if not (imatrix and steps[0].storage and (entry := imatrix.entries.get(name))):
        return None
    size, needed = entry.sums.size, shape[-1] * (1, *shape)[-3]
    if size != needed and role_of(name) is not Role.EMBEDDING:
        raise CheckpointError(
            f"{imatrix.path} was made for another model: it has {size:,} values for {name}, which"
            f" needs {needed:,}; make one for this model with llama-imatrix"
        )
    if size != needed or not any(step.uses_importance for step in steps):
        return None
    entry.read(shape[-1])  # Refuses a damaged entry now, and not halfway through the run.
    return entry


def _missing(steps: Sequence[Step]) -> list[Step]:
    """The steps with no entry, except the embedding and the head, which llama-imatrix skips."""
    inner = (s for s in steps if role_of(s.tensor.name) not in (Role.EMBEDDING, Role.HEAD))
    return [step for step in inner if step.uses_importance and not step.importance]


def first_missing(steps: Sequence[Step], preset: str) -> Step | None:
    """The first step that lacks importance, and whose type is too coarse to do without."""
    return next((s for s in _missing(steps) if str(s.storage) in needing_importance(preset)), None)


def check(
    steps: Sequence[Step], preset: str, imatrix: Imatrix | None, ways: str, *, dry_run: bool
) -> list[str]:
    """Refuses if a type needs an entry that is missing. Returns notes on the other gaps.

    `ways` names the options that could give this model's entries.
    """
    if step := first_missing(steps, preset):
        what = f"{preset}, with {step.storage} tensors,"
        if imatrix:
            raise CheckpointError(
                f"{imatrix.path} lacks {step.tensor.name}, which {what} needs; make one that has"
                " it, or choose a larger preset"
            )
        if not ways:
            raise OptionError(
                f"{what} needs an importance matrix, which no tool makes for this model; use"
                f" {keyword('format', 'Q2_K')} or a larger preset"
            )
        if not dry_run:
            raise OptionError(f"{what} needs an importance matrix; pass {ways}")
        return [f"A real run of {what} needs {ways}."]
    if imatrix and (names := [step.tensor.name for step in _missing(steps)]):
        return [f"The importance matrix has no entry for {some_of(names)}."]
    is_unused = imatrix and not any(step.importance for step in steps)
    return ["No tensor's type uses the importance matrix."] if is_unused else []
