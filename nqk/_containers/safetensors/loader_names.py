"""Shows a checkpoint's tensors under the names by which loaders read them once quantized."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from nqk._containers.safetensors import model_types as known
from nqk._containers.safetensors.model import Checkpoint
from nqk._errors import CheckpointError, damage_error
from nqk._model.selection import matches
from nqk._model.tensors import Reader, StoredTensor

_MOST_EXPERTS = 10_000  # in a layer
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# Some releases of transformers saved a model's parts inside its language model.
_NESTED = re.compile(r"^model\.(language_model\.)+(?=language_model\.|visual\.)")


@dataclass(frozen=True)
class _Expert(StoredTensor):
    """One matrix of a stack, which may be computed, as a merged one is."""

    stack: StoredTensor
    start: int

    @property
    def grain(self) -> int:
        return self.shape[-1]

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with self.stack.reader() as read:
            yield lambda first, slab: read(self.start + first, slab)


def as_loaders_name_them(model: Checkpoint, model_type: str, exclude: Sequence[str]) -> Checkpoint:
    """Renames nested tensors for loaders, and unstacks experts unless `exclude` keeps them."""
    if model_type not in known.MULTIMODAL:
        return model
    stacks = {tensor.name for tensor in model.tensors if _is_stack(tensor)}
    if model_type not in known.MIXTURES or any(matches(name, exclude) for name in stacks):
        stacks = set()

    def shown(tensors: Sequence[StoredTensor]) -> Iterator[StoredTensor]:
        for tensor in tensors:
            renamed = replace(tensor, name=_NESTED.sub("model.", tensor.name))
            _check_name(renamed, model_type)
            yield from _experts(renamed) if tensor.name in stacks else [renamed]

    view, shards = copy.copy(model), model.shards[""]
    view.shards = {"": {n: replace(s, tensors=[*shown(s.tensors)]) for n, s in shards.items()}}
    view.tensors = view.tensors_of("")
    if len({tensor.name for tensor in view.tensors}) < len(view.tensors):
        raise CheckpointError(
            f"{model.folder.describe()} holds some tensors under two names; load it in"
            " transformers, and save it again"
        )
    return view


def _check_name(tensor: StoredTensor, model_type: str) -> None:
    if tensor.name.startswith("language_model.model.") and model_type != "gemma3":
        raise CheckpointError(
            f"{tensor.file.path} has MLX's tensor names, such as {tensor.name}, which transformers"
            " does not load; use the original model, or write GGUF"
        )


def _is_stack(tensor: StoredTensor) -> bool:
    is_named_so = tensor.name.partition(".experts.")[2] in _STACKS
    is_floats = len(tensor.shape) == 3 and not tensor.reason_to_leave
    return is_named_so and is_floats and known.is_block_layer(tensor.name)


def _experts(stack: StoredTensor) -> Iterator[StoredTensor]:
    parent, _, leaf = stack.name.rpartition(".")
    (count, rows, columns), layers = stack.shape, _STACKS[leaf]
    if count > _MOST_EXPERTS or rows % len(layers):
        raise damage_error(
            f"{stack.file.path}: {stack.name} has shape {stack.shape}, which is not that of a"
            f" stack of at most {_MOST_EXPERTS:,} experts"
        )
    names = [f"{parent}.{number}.{layer}.weight" for number in range(count) for layer in layers]
    for index, name in enumerate(names):
        start, shape = index * stack.size // len(names), (rows // len(layers), columns)
        offset = stack.offset + stack.type.nbytes(start)
        yield _Expert(name, shape, stack.type, stack.file, offset, stack, start)
