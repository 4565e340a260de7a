"""All that can be refused before the first byte is written."""

from collections.abc import Sequence

from nqk._files.errors import CheckpointError, OptionError
from nqk._files.gguf.imatrix import Imatrix
from nqk._files.gguf.metadata import first_string
from nqk._files.gguf.model import Model
from nqk._files.gguf.plan import Step
from nqk._files.gguf.presets import Preset
from nqk._files.gguf.roles import Role, role_of
from nqk._files.gguf.tensor_types import DECODABLE, TYPES
from nqk._files.results import some_of
from nqk._formats import FORMATS, BlockFormat

# By general.type or general.architecture. No preset would convert any of their tensors.
_NOT_MODELS = {
    "imatrix": "an importance matrix, not a model; name the model, and pass this with --imatrix",
    "adapter": "an adapter, not a model; merge it into its model with llama-export-lora first",
    "controlvector": "a control vector, not a model",
}


def check_is_model(model: Model) -> None:
    for key in ("general.type", "general.architecture"):
        if kind := _NOT_MODELS.get(first_string(model.metadata, key) or ""):
            raise CheckpointError(f"{model.files[0]} is {kind}")
    if not model.tensors:
        raise CheckpointError(f"{model.files[0]} holds no tensors")


def check_sources(steps: Sequence[Step], *, allow_requantize: bool) -> None:
    for tensor in (step.tensor for step in steps if not step.is_copy):
        kind = TYPES[tensor.stored_as]
        stored = f"{tensor.path}: the tensor {tensor.name} is already {kind.name}"
        if kind not in DECODABLE:
            raise CheckpointError(f"{stored}, which nqk can copy but not decode")
        if kind.is_quantized and not allow_requantize:
            raise CheckpointError(
                f"{stored}, and quantizing again adds to its error;"
                " start from floats, or pass --allow-requantize"
            )


def _is_searched(step: Step) -> bool:
    row = FORMATS.get(step.target.name)
    return not step.is_copy and isinstance(row, BlockFormat) and row.uses_importance


def _is_inner(step: Step) -> bool:
    """llama-imatrix usually leaves out the embedding and the head."""
    return role_of(step.tensor.name) not in (Role.EMBEDDING, Role.HEAD)


def weighted_names(steps: Sequence[Step], imatrix: Imatrix) -> set[str]:
    """The tensors whose search the matrix guides. Their entries are checked."""
    names = set()
    for step in steps:
        name, shape = step.tensor.name, step.tensor.shape
        if step.is_copy or name not in imatrix.entries:
            continue
        size, needed = imatrix.entries[name].sums.size, shape[-1] * (1, *shape)[-3]
        if size != needed and role_of(name) is not Role.EMBEDDING:
            raise CheckpointError(
                f"{imatrix.path} was made for another model: it has {size:,} values for {name},"
                f" which needs {needed:,}"
            )
        if size == needed and _is_searched(step):
            imatrix.importance(name, shape[-1])
            names.add(name)
    return names


def importance_notes(
    steps: Sequence[Step],
    preset: Preset,
    imatrix: Imatrix | None,
    weighted: set[str],
    *,
    dry_run: bool,
) -> list[str]:
    """Says which tensors go without importance, or refuses where the preset cannot."""
    bare = [s for s in steps if _is_searched(s) and _is_inner(s) and s.tensor.name not in weighted]
    starved = [s.tensor.name for s in bare if (preset.name, s.target.name) == ("Q2_K_S", "q2_k")]
    if imatrix is None:
        if starved and not dry_run:
            raise OptionError(f"{preset.name} needs an importance matrix; pass --imatrix")
        return [f"A real run of {preset.name} needs --imatrix."] if starved else []
    if starved:
        raise CheckpointError(f"{imatrix.path} lacks {starved[0]}, which {preset.name} needs")
    if bare:
        names = [step.tensor.name for step in bare]
        return [f"The importance matrix has no entry for {some_of(names)}."]
    return [] if weighted else ["No tensor's type uses the importance matrix."]
