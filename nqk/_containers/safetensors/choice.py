"""Which of a checkpoint's tensors take its new format, and why the others stay."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nqk._containers.safetensors import config as configs
from nqk._containers.safetensors import model_types as known
from nqk._containers.safetensors.model import Config
from nqk._containers.safetensors.model_types import is_block_layer
from nqk._errors import CheckpointError, keyword
from nqk._formats import ROW
from nqk._model.completeness import EMBEDDING
from nqk._model.plan import Step, check_some_quantized
from nqk._model.selection import Selection, matches
from nqk._model.tensors import StoredTensor
from nqk._storage import Storage

LONGEST_ROW = 1 << 20  # Zero points are packed eight rows at a time, and those must fit a slab.

_SCALE = re.compile("scale|absmax|quant_map")
_FLOAT_EXPERTS = "stacked experts, which transformers loads only as floats; GGUF quantizes them"
_FEW = 0.1  # of a model's weights


def cast_steps(
    tensors: Sequence[StoredTensor], storage: Storage, config: Config, selection: Selection
) -> Iterator[Step]:
    format, floats = storage.format.name, [t for t in tensors if t.type.is_float]
    wide = sum(tensor.size for tensor in floats if tensor.type.block_bytes > 2)
    wide_share = wide / (sum(tensor.size for tensor in floats) or 1)
    inner = (value for value in (config, *config.values()) if isinstance(value, dict))
    patterns = [p for some in inner for p in known.wide_patterns(some.get("model_type"), format)]
    coded = {t.name.rpartition(".")[0] for t in tensors if not t.type.is_float and t.size > 1}

    def kind_to_keep(tensor: StoredTensor) -> str | None:
        layer, _, leaf = tensor.name.rpartition(".")
        if layer in coded and _SCALE.search(leaf):
            return "a quantized matrix's scales"
        is_vector = sum(length > 1 for length in tensor.shape) < 2
        stands_out = wide_share < (0.5 if is_vector or known.ROUTER.search(tensor.name) else _FEW)
        is_wide = tensor.type.block_bytes > 2 and (stands_out or matches(tensor.name, patterns))
        return "wider than the rest on purpose" if is_wide else None

    for tensor in tensors:
        is_done = tensor.type.label == format
        kind = None if is_done or format == "float32" else kind_to_keep(tensor)
        reason = tensor.reason_to_leave or selection.reason_to_keep(tensor.name, by_default=kind)
        reason = reason or (f"already {format}" if is_done else None)
        yield Step(tensor, None if reason else storage, reason, allows_infinity=True)


def quantized_steps(
    tensors: Sequence[StoredTensor], storage: Storage, config: Config, selection: Selection
) -> Iterator[Step]:
    by_name = {tensor.name: tensor for tensor in tensors}
    for tensor in tensors:
        is_stack = len(tensor.shape) > 2 and known.EXPERTS.search(tensor.name)
        if config["model_type"] in known.FLOAT_EXPERTS and is_stack:
            yield Step(tensor, None, _FLOAT_EXPERTS, allows_infinity=True)
        elif reason := tensor.reason_to_leave or _reason_not_to_quantize(
            tensor, storage, selection
        ):
            yield Step(tensor, None, reason, allows_infinity=True)
        elif storage.is_microscaled:
            # Servers join some layers, and keep only one global scale for them.
            names = configs.joined_with(tensor.name) if storage.has_global_scale else ()
            yield Step(tensor, storage, fused_with=tuple(by_name[n] for n in names if n in by_name))
        else:
            yield Step(tensor, replace(storage, scale_dtype=configs.scale_dtype(config, tensor)))


def _reason_not_to_quantize(
    tensor: StoredTensor, storage: Storage, selection: Selection
) -> str | None:
    name, shape = tensor.name, tensor.shape
    if reason := selection.reason_to_keep(name):
        return reason
    if len(shape) < 2:
        return "a norm, a bias or another vector"
    if known.ROUTER.search(name):
        return "a router, which transformers does not load as a linear layer"
    if len(shape) > 2 or not name.endswith(".weight"):
        return "not a linear layer's weight, so no loader would restore it"
    if reason := selection.reason_to_keep(name, by_default=_kind_to_keep(name)):
        return reason
    if shape[1] > LONGEST_ROW:
        return f"rows are over {LONGEST_ROW:,} long"
    if storage.block and storage.block != ROW and shape[1] % storage.block:
        advice = "" if storage.is_microscaled else f"; try {keyword('block')}"
        return f"rows are not a multiple of {storage.block} long, as loaders need{advice}"
    return None


def _kind_to_keep(name: str) -> str | None:
    kinds = (
        (known.BESIDE_THE_LANGUAGE_MODEL, "not of the language model"),
        (known.DELTA_GATE, "a gate with too few rows for the servers' kernels"),
        (EMBEDDING, "an embedding"),
    )
    if kind := next((kind for pattern, kind in kinds if pattern.search(name)), None):
        return kind
    if is_block_layer(name):
        return None
    return "the output head" if known.HEAD.search(name) else "a matrix outside the model's blocks"


def check_loadable(steps: Sequence[Step]) -> None:
    check_some_quantized(steps)
    kept = (step for step in steps if step.reason and len(step.tensor.shape) < 3)
    for step in (s for s in kept if ".experts." in s.tensor.name and is_block_layer(s.tensor.name)):
        raise CheckpointError(
            "transformers loads a quantized model only if all its experts are quantized, and"
            f" {step.tensor.name} would not be: {step.reason}; choose options that cover it, or"
            " write GGUF"
        )
