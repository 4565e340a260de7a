"""Plans a GGUF file as llama-quantize would."""

from collections.abc import Sequence
from pathlib import Path

from nqk._architectures.gguf import RUN_BY_LLAMA_CPP
from nqk._convert.completeness import check_gguf
from nqk._convert.gguf_choice import Chooser
from nqk._convert.gguf_edits import checked_overrides, with_metadata, without_layers
from nqk._convert.importance import chosen_imatrix, importance_notes, with_importance
from nqk._convert.plan import Plan, Request, Step, targets_of
from nqk._convert.presets import Preset, find_preset
from nqk._convert.roles import Architecture
from nqk._files.blueprint import Blueprint
from nqk._files.destination import is_spelled_as_folder
from nqk._files.errors import CheckpointError, OptionError
from nqk._files.gguf.imatrix import Imatrix
from nqk._files.gguf.metadata import Metadata, first_integer, value_of
from nqk._files.gguf.model import GgufModel
from nqk._files.gguf.tensor_types import DECODABLE
from nqk._files.gguf.writer import Layout

_QUANTIZATION_VERSION = 2


def check_gguf_options(request: Request) -> None:
    given = {"--block": request.block is not None, "--symmetric": request.symmetric}
    request.refuse(given, "safetensors")
    if (destination := request.destination).lower().endswith(".safetensors"):
        raise OptionError(f"{destination}: a GGUF source is written as GGUF")
    if is_spelled_as_folder(destination):
        raise OptionError(f"{destination}: GGUF is one file, so name a file, such as out.gguf")
    find_preset(request.format)


def plan_gguf(source: GgufModel, request: Request) -> Plan:
    check_gguf_options(request)
    overrides = checked_overrides(source.metadata, request.override_kv)
    model = without_layers(source, request.prune_layers)
    # llama-quantize's rules count the layers as they were before pruning.
    chooser = Chooser(model, Architecture.of(with_metadata(source, overrides)), request)
    check_gguf(with_metadata(model, overrides))
    request.check_patterns(model.tensors)
    tensors = model.tensors
    if request.keep_split:
        tensors = sorted(tensors, key=lambda t: (model.files.index(t.file), t.offset))
    steps = [chooser.step(tensor) for tensor in tensors]
    _check_decodable(steps, request)
    notes = [*model.notes, *chooser.idle_options()]
    imatrix = chosen_imatrix(request)
    steps = with_importance(steps, imatrix, request.prune_layers) if imatrix else steps
    if not request.calibration:
        notes += importance_notes(steps, chooser.preset, imatrix, dry_run=request.dry_run)
    metadata = _output_metadata(model, chooser.preset, overrides, imatrix, request)
    blueprint = _lay_out(model, metadata, steps, request)
    if len(shards := blueprint.shards) > 1:
        notes.append(f"The model is in {len(shards)} files. llama.cpp takes the first one's name.")
    return Plan(model, chooser.preset.name, steps, blueprint, notes)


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


def _output_metadata(
    model: GgufModel, preset: Preset, overrides: Metadata, imatrix: Imatrix | None, request: Request
) -> Metadata:
    """The source's, with the keys that llama-quantize sets moved to the end, as it does."""
    changed = {"general.quantization_version": value_of(_QUANTIZATION_VERSION)}
    if preset.file_type is not None:
        changed["general.file_type"] = value_of(preset.file_type)
    elif first_integer(model.metadata, "general.file_type") is not None:
        changed["general.file_type"] = model.metadata["general.file_type"]
    count = f"{model.architecture}.block_count"
    pruned = {count: model.metadata[count]} if request.prune_layers else {}
    metadata = model.metadata
    for later in (changed, overrides, imatrix.provenance() if imatrix else {}, pruned):
        metadata = {key: value for key, value in metadata.items() if key not in later} | later
    return metadata
