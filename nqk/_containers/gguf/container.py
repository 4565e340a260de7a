"""Plans a GGUF file as llama-quantize would."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from nqk._containers.gguf.architectures import RUN_BY_LLAMA_CPP
from nqk._containers.gguf.choice import Chooser
from nqk._containers.gguf.completeness import check_gguf
from nqk._containers.gguf.edits import with_overrides, without_layers
from nqk._containers.gguf.imatrix import Imatrix
from nqk._containers.gguf.importance import chosen_imatrix, importance_notes, with_importance
from nqk._containers.gguf.metadata import Metadata, first_integer, value_of
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.presets import FILE_TYPES, MIX, Preset, find_preset
from nqk._containers.gguf.roles import Architecture
from nqk._containers.gguf.tensor_types import DECODABLE, type_of
from nqk._containers.gguf.writer import Layout
from nqk._errors import CheckpointError, OptionError
from nqk._model.blueprint import Blueprint
from nqk._model.destination import is_spelled_as_folder
from nqk._model.plan import Plan, Request, Step, targets_of
from nqk._model.tensors import Model, StoredType

if TYPE_CHECKING:
    from nqk._containers.safetensors.model import Checkpoint

_QUANTIZATION_VERSION = 2


def as_gguf(model: Model) -> GgufModel:
    if isinstance(model, GgufModel):
        return model
    from nqk._containers.gguf.from_checkpoint.model import (
        CheckpointAsGguf,  # It imports the gguf package.
    )

    return CheckpointAsGguf(cast("Checkpoint", model))


def check_gguf_options(request: Request) -> None:
    given = {
        "--block": request.block is not None,
        "--symmetric": request.symmetric,
        "--search-scales": request.search_scales,
    }
    request.refuse(given, "safetensors and ONNX")
    if (destination := request.destination).lower().endswith(".safetensors"):
        raise OptionError(f"{destination}: a GGUF source is written as GGUF")
    if is_spelled_as_folder(destination):
        raise OptionError(f"{destination}: GGUF is one file, so name a file, such as out.gguf")
    if not request.has_budget:
        find_preset(request.format)


def plan_gguf(
    source: GgufModel, request: Request, picked: Mapping[str, StoredType] | None = None
) -> Plan:
    """Under a budget, the plan is the smallest until types are `picked`."""
    check_gguf_options(request)
    whole = with_overrides(source, request.override_kv)
    model = without_layers(whole, request.prune_layers)
    # llama-quantize's rules count the layers as they were before pruning.
    architecture = Architecture.of(whole)
    check_gguf(model)
    imatrix = chosen_imatrix(request)
    chooser = Chooser(model, architecture, request, imatrix, picked or {})
    request.check_patterns([tensor.name for tensor in model.tensors])
    tensors = model.tensors
    if request.keep_split:
        tensors = sorted(tensors, key=lambda t: (model.files.index(t.file), t.offset))
    steps = [chooser.step(tensor) for tensor in tensors]
    _check_decodable(steps, request)
    notes = [*model.notes, *chooser.idle_options()]
    steps = with_importance(steps, imatrix) if imatrix else steps
    if not request.calibration:
        notes += importance_notes(steps, chooser.preset, imatrix, dry_run=request.dry_run)
    metadata = _output_metadata(model, _file_type(chooser.preset, steps), imatrix, request)
    blueprint = _lay_out(model, metadata, steps, request)
    if len(shards := blueprint.shards) > 1:
        notes.append(f"The model is in {len(shards)} files. llama.cpp takes the first one's name.")
    return Plan(model, chooser.preset.name, steps, blueprint, notes, chooser.options)


def _lay_out(
    model: GgufModel, metadata: Metadata, steps: Sequence[Step], request: Request
) -> Blueprint:
    keep_shapes = model.architecture not in RUN_BY_LLAMA_CPP
    layout = Layout(metadata, model.alignment, targets_of(steps), keep_shapes)
    tensors, name = [step.tensor for step in steps], Path(request.destination).name
    if request.keep_split:
        files = model.files[: model.files.index(tensors[-1].file) + 1]
        return layout.in_shards([[t for t in tensors if t.file == file] for file in files], name)
    whole, limit = layout.in_one_file(tensors), request.split_max_size
    if limit is None or whole.nbytes <= limit:
        return whole
    return layout.in_shards(layout.shards_within(limit, tensors), name)


def _check_decodable(steps: Sequence[Step], request: Request) -> None:
    for tensor in (step.tensor for step in steps if step.storage):
        stored = f"{tensor.file.path}: the tensor {tensor.name} is already {tensor.type.name}"
        if tensor.type not in DECODABLE:
            raise CheckpointError(f"{stored}, which nqk can copy but not decode")
        if tensor.type.is_quantized and not request.allow_requantize:
            raise CheckpointError(
                f"{stored}, and quantizing again adds to its error;"
                " start from floats, or pass --allow-requantize"
            )


def _file_type(preset: Preset, steps: Sequence[Step]) -> int | None:
    """llama.cpp has no number for a mix, which takes that of the type that most weights have."""
    if preset is not MIX:
        return preset.file_type
    weights: Counter[str] = Counter()
    for step in steps:
        weights[(type_of(step.storage) if step.storage else step.tensor.type).name] += (
            step.tensor.size
        )
    return FILE_TYPES.get(weights.most_common(1)[0][0], FILE_TYPES[preset.base])


def _output_metadata(
    model: GgufModel, file_type: int | None, imatrix: Imatrix | None, request: Request
) -> Metadata:
    """The source's, with the keys that llama-quantize sets moved to the end, as it does."""
    changed = {"general.quantization_version": value_of(_QUANTIZATION_VERSION)}
    if file_type is not None:
        changed["general.file_type"] = value_of(file_type)
    elif first_integer(model.metadata, "general.file_type") is not None:
        changed["general.file_type"] = model.metadata["general.file_type"]
    count = f"{model.architecture}.block_count"
    pruned = {count: model.metadata[count]} if request.prune_layers else {}
    overrides = {key: model.metadata[key] for key in request.override_kv}
    metadata = model.metadata
    for later in (changed, overrides, imatrix.provenance() if imatrix else {}, pruned):
        metadata = {key: value for key, value in metadata.items() if key not in later} | later
    return metadata
