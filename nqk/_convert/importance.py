"""Gives each step of a GGUF plan its entry in an importance matrix."""

from collections.abc import Sequence
from dataclasses import replace

from nqk._convert.plan import Step
from nqk._convert.presets import Preset
from nqk._convert.roles import Role, role_of
from nqk._files.errors import CheckpointError, OptionError, some_of
from nqk._files.gguf.imatrix import Imatrix
from nqk._formats import BlockFormat


def _is_searched(step: Step) -> bool:
    format = step.storage and step.storage.format
    return isinstance(format, BlockFormat) and format.uses_importance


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
    starved = [name for name in bare if (preset.name, bare[name]) == ("Q2_K_S", "q2_k")]
    if imatrix is None:
        if starved and not dry_run:
            raise OptionError(f"{preset.name} needs an importance matrix; pass --imatrix")
        return [f"A real run of {preset.name} needs --imatrix."] if starved else []
    if starved:
        raise CheckpointError(f"{imatrix.path} lacks {starved[0]}, which {preset.name} needs")
    if bare:
        return [f"The importance matrix has no entry for {some_of(list(bare))}."]
    is_used = any(step.importance for step in steps)
    return [] if is_used else ["No tensor's type uses the importance matrix."]
