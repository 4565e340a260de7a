"""Describes to transformers a model whose GGUF tensors llama.cpp's converter laid out.

A weight that is one of the file's tensors, with its rows and columns in any order, goes by that
tensor's name, and so can be fitted. Any other weight goes by a name that the file lacks.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from nqk._containers.gguf.converter.job import Entry, Job
from nqk._containers.gguf.converter.model import ConvertedModel
from nqk._containers.gguf.converter.moved import Move, first_addresses
from nqk._containers.gguf.families import naming
from nqk._containers.gguf.roles import Role, role_of
from nqk._containers.gguf.tensor_types import activations_of
from nqk._containers.safetensors.float8 import check_restorable, with_float8_restored
from nqk._containers.safetensors.names import CONFIG
from nqk._inference.folder_source import folder_tokenizer, transformers_config
from nqk._inference.source import Floats, Source, Weight
from nqk._inference.tokens import Tokenizer
from nqk._model.rearrangement import UNCHANGED, Order, Rearrangement
from nqk._model.tensors import SLAB_WEIGHTS, StoredTensor

_EXPERT = re.compile(r"(.*\.experts)\.0\.(gate|up|down)_proj\.weight")
_MOST_SOURCES = 3  # of a tensor that is read again for each of them


def converted_source(model: ConvertedModel) -> Source:
    settings, place = model.checkpoint.config() or {}, model.checkpoint.folder.describe(CONFIG)
    check_restorable(settings, place)
    inner, stored = naming.text_config(settings), with_float8_restored(model.job.tensors, settings)
    config = transformers_config(inner or settings, place)
    originals = {
        tensor.name: tensor
        for tensor in stored
        if tensor.type.is_float and (not inner or naming.is_of_language_model(tensor.name))
    }
    tensors = {tensor.name: tensor for tensor in model.tensors}
    uses: dict[str, list[Entry]] = {name: [] for name in originals}
    for entry in model.entries.values():
        for name in uses.keys() & entry.sources:
            uses[name].append(entry)
    weights: dict[str, Weight] = {}
    by_name = {tensor.name: tensor for tensor in model.job.tensors}
    for name, original in originals.items():
        weight = _same_tensor(original, uses[name], tensors)
        weights[name] = weight or _unmapped(original, uses[name], tensors, by_name)
    for entry in model.entries.values():
        for name in _expert_stack(entry, by_name):
            weights[name] = _weight(tensors[entry.name], entry.shape)
            for source in entry.sources:
                if source != name and _are_all_stacks(uses.get(source, ()), by_name):
                    weights.pop(source, None)
    tokenizer = partial(_tokenizer, model.job, getattr(config, "vocab_size", 0))
    return Source(model.path, config, weights, set(), tokenizer)


def _tokenizer(job: Job, embedding_rows: int) -> Tokenizer:
    with job.staged() as folder:
        return folder_tokenizer(folder, embedding_rows)


def _weight(tensor: StoredTensor, shape: tuple[int, ...], how: Rearrangement = UNCHANGED) -> Weight:
    def read(values: Floats) -> None:
        tensor.read_floats(values)
        how.undo(values)

    return Weight(tensor.name, shape, read, how, (), activations_of(tensor.type))


def _is_in_order(order: Order) -> bool:
    return np.array_equal(order, np.arange(len(order)))


def _keeps_order(move: Move) -> bool:
    width = len(move.columns)
    return _is_in_order(move.columns) and np.array_equal(
        starts := move.starts(), width * np.arange(len(starts))
    )


def _same_tensor(
    original: StoredTensor, uses: Sequence[Entry], tensors: Mapping[str, StoredTensor]
) -> Weight | None:
    """The weight, if exactly one of the file's tensors is made of it, and of nothing else."""
    if len(uses) != 1 or len(uses[0].sources) != 1:
        return None
    (entry,), shape = uses, original.shape
    tensor, move = tensors[entry.name], entry.move
    if entry.offset:
        return _weight(tensor, shape, Rearrangement(offset=entry.offset))
    if not move or [n for n in entry.shape if n != 1] != [n for n in shape if n != 1]:
        return None
    if _keeps_order(move):
        return _weight(tensor, shape)
    # Calibration takes the tables, like the experts, only in the model's own order.
    if entry.shape != shape or len(shape) > 2 or role_of(entry.name) in (Role.HEAD, Role.EMBEDDING):
        return None
    rows, within = np.divmod(move.starts(), len(move.columns))
    if within.any() or not all(_is_in_order(np.sort(order)) for order in (rows, move.columns)):
        return None
    orders = (None if _is_in_order(order) else order for order in (rows, move.columns))
    return _weight(tensor, shape, Rearrangement(*orders))  # type: ignore[arg-type]


def _expert_stack(entry: Entry, originals: Mapping[str, StoredTensor]) -> Iterator[str]:
    """Yields the tensor's name as a stack of the experts' gates, ups or downs, if it is one."""
    if not (move := entry.move) or len(entry.shape) != 3 or not _is_in_order(move.columns):
        return
    (count, rows, columns), names = entry.shape, list(map(naming.usual_name, entry.sources))
    shapes = {originals[name].shape for name in entry.sources}
    if match := _EXPERT.fullmatch(names[0]):
        stack = f"{match[1]}.{match[2]}_proj"
        is_whole = names == naming.experts_apart(stack, count) and shapes == {(rows, columns)}
        if is_whole and _keeps_order(move):
            yield stack
    elif names[0].endswith(".experts.gate_up_proj") and shapes == {(count, 2 * rows, columns)}:
        halves = columns * np.arange(count * 2 * rows).reshape(count, 2, rows)
        for half, way in enumerate(("gate", "up")):
            if np.array_equal(move.starts(), halves[:, half].ravel()):
                yield names[0].replace("gate_up", way)


def _are_all_stacks(uses: Sequence[Entry], originals: Mapping[str, StoredTensor]) -> bool:
    """Experts that are stored apart have one use each, and fused ones two."""
    return len(uses) < 2 or all(any(_expert_stack(entry, originals)) for entry in uses)


def _unmapped(
    original: StoredTensor,
    uses: Sequence[Entry],
    tensors: Mapping[str, StoredTensor],
    originals: Mapping[str, StoredTensor],
) -> Weight:
    """It has the values of the file's tensors wherever they were only moved, as by a split."""

    def read(values: Floats) -> None:
        original.read_floats(values)
        for entry in uses:
            if (move := entry.move) and len(entry.sources) <= _MOST_SOURCES:
                firsts = first_addresses([originals[name] for name in entry.sources])
                starts = move.starts() - firsts[entry.sources.index(original.name)]
                moved = np.empty((len(starts), len(move.columns)), np.float32)
                tensors[entry.name].read_floats(moved)
                own = np.flatnonzero((starts >= 0) & (starts < values.size))
                for rows in np.array_split(own, math.ceil(moved.size / SLAB_WEIGHTS)):
                    values.put(starts[rows, None] + move.columns, moved[rows])

    return Weight(f"the checkpoint's {original.name}", original.shape, read)
