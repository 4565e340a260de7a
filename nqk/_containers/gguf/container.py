"""GGUF as a container: it plans the file that llama-quantize would write."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from nqk._containers.gguf import importance
from nqk._containers.gguf.advice import can_calibrate, ways_to_importance
from nqk._containers.gguf.architectures import RUN_BY_LLAMA_CPP
from nqk._containers.gguf.choice import TypePolicy
from nqk._containers.gguf.completeness import check_gguf
from nqk._containers.gguf.edits import with_overrides, without_layers
from nqk._containers.gguf.families.records import FAMILIES
from nqk._containers.gguf.header import is_gguf
from nqk._containers.gguf.metadata import Metadata, first_integer, value_of
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.options import GgufOptions
from nqk._containers.gguf.presets import FILE_TYPES, PRESETS, find_preset
from nqk._containers.gguf.priors import GuessedImportance, Priors, guessed_sensitivity
from nqk._containers.gguf.release.publisher import GgufPublisher
from nqk._containers.gguf.roles import Architecture
from nqk._containers.gguf.tensor_types import DECODABLE, type_of
from nqk._containers.gguf.writer import Layout, shard_pattern
from nqk._errors import (
    USE_THE_ORIGINAL,
    CheckpointError,
    HubUnreachableError,
    MissingExtraError,
    OptionError,
    keyword,
)
from nqk._formats import NEED_IMPORTANCE
from nqk._model.blueprint import Blueprint
from nqk._model.container import MixedContainer
from nqk._model.plan import Importance, Plan, Sensitivity, Step, targets_of
from nqk._model.request import Request
from nqk._model.results import PresetSize
from nqk._model.tensors import Model, StoredTensor, StoredType, fingerprint

_QUANTIZATION_VERSION = 2


def _type(step: Step) -> StoredType:
    return type_of(step.storage) if step.storage else step.tensor.type


class Gguf(MixedContainer):
    name, suffix, other_suffixes, options = "GGUF", ".gguf", (".bin", ".ggml"), GgufOptions
    converts = ("safetensors",)
    formats = (
        f"as in llama-quantize, {', '.join(PRESETS)}. The source is any GGUF file, or a checkpoint"
        f" of these model types: {', '.join(sorted(FAMILIES))}. With a checkout of llama.cpp, it is"
        " any checkpoint that its converter takes."
    )
    holds, open = staticmethod(is_gguf), staticmethod(GgufModel)
    publisher = GgufPublisher()
    model: GgufModel

    @classmethod
    def check_request(cls, request: Request) -> None:
        request.options.check(request)
        if not request.budget:
            find_preset(request.format)

    @classmethod
    def view(cls, source: Model, request: Request) -> GgufModel:
        if isinstance(source, GgufModel):
            if request.options.mmproj:
                raise OptionError(f"{keyword('mmproj')} needs a checkpoint as the source")
            return source
        if request.options.keep_split:
            raise OptionError(
                f"{keyword('keep_split')} needs a GGUF source; use {keyword('split_max_size')}"
            )
        # It imports the gguf package, which is slow.
        from nqk._containers.gguf.converter.view import as_gguf

        return as_gguf(cast(Any, source), request)

    @classmethod
    def preset_sizes(cls, source: Model) -> Iterator[PresetSize]:
        options = GgufOptions(allow_requantize=True, mmproj=False)
        request = Request(source="", destination="any", options=options, dry_run=True)
        try:
            model = cls.view(source, request)
            weights = sum(tensor.size for tensor in model.tensors) or 1
            for name in (name for name, preset in PRESETS.items() if preset.base):
                container = cls(model, replace(request, format=name))
                plan = container.lay_out([step for (step,) in container.candidates()])
                bits = 8 * plan.blueprint.tensor_bytes / weights
                needs_importance = bool(importance.first_missing(plan.steps, name))
                if not needs_importance or ways_to_importance(model):
                    yield PresetSize(name, plan.blueprint.nbytes, bits, needs_importance)
        except (CheckpointError, MissingExtraError, OptionError) as error:
            if isinstance(error, HubUnreachableError):
                raise

    def __init__(self, model: GgufModel, request: Request) -> None:
        options = self._options = cast(GgufOptions, request.options)
        whole = with_overrides(model, dict(options.override_kv))
        super().__init__(without_layers(whole, options.prune_layers), request)
        check_gguf(self.model)
        self._imatrix = importance.load_imatrix(options)
        self._entries = self._imatrix.entries if self._imatrix else {}
        self.basis = "imatrix" if self._imatrix else "weights"
        self._preset = None if request.budget else find_preset(request.format)
        # llama-quantize's rules count the layers as they were before pruning.
        architecture = Architecture.of(whole)
        self._policy = TypePolicy(self.model, architecture, self._preset, request, self._entries)

    def candidates(self) -> list[list[Step]]:
        tensors, files = self.model.tensors, self.model.files
        self.request.selection.check([tensor.name for tensor in tensors])
        if self._options.keep_split:
            tensors = sorted(tensors, key=lambda t: (files.index(t.file), t.offset))
        return [self._with_importance(self._policy.candidates(tensor)) for tensor in tensors]

    def _with_importance(self, steps: list[Step]) -> list[Step]:
        """Attaches a tensor's imatrix entry to its steps. `Encoder` hands it to the kernel."""
        entry: Importance | None = importance.entry_for(steps, self._imatrix)
        if self.request.budget and not (entry or self.request.is_calibrated):
            entry = self._priors.importance(steps[0].tensor)
        return [replace(s, importance=entry) if s.uses_importance else s for s in steps]

    def lay_out(self, steps: Sequence[Step]) -> Plan:
        self._check_decodable(steps)
        name = self._preset.name if self._preset else "mixed"
        notes = [*self.model.notes, *self._policy.notes_on_unused_options()]
        if not self.request.is_calibrated:
            ways, dry_run = ways_to_importance(self.model), self.request.dry_run
            notes += importance.check(steps, name, self._imatrix, ways, dry_run=dry_run)
        notes += (
            f"{step.tensor.name} is rounded with most care for the columns that the last norm"
            " enlarges. A saved plan holds only types, so with a preset it gives a worse model."
            for step in steps
            if isinstance(step.importance, GuessedImportance)
        )
        blueprint = self._blueprint(steps)
        blueprint.siblings = shard_pattern(Path(self.request.destination).name)
        if len(shards := blueprint.shards) > 1:
            notes.append(
                f"The model is in {len(shards)} files. llama.cpp takes the first one's name."
            )
        notes += filter(None, [self.model.without_projector])
        beside = self._beside()
        notes += (
            f"The image or audio encoder goes into {file}, of {plan.blueprint.nbytes:,} bytes."
            for file, plan in beside.items()
        )
        return Plan(self.model, name, steps, blueprint, notes, beside=beside)

    def _beside(self) -> dict[str, Plan]:
        """The mmproj file, whose tensors are copied as the converter gives them."""
        if (model := self.model.projector) is None:
            return {}
        steps = [Step(tensor, None, allows_infinity=True) for tensor in model.tensors]
        layout = Layout(model.metadata, model.alignment, {}, keep_shapes=True)
        plan = Plan(model, "COPY", steps, layout.in_one_file(model.tensors))
        return {f"mmproj-{Path(self.request.destination).name}": plan}

    def _check_decodable(self, steps: Sequence[Step]) -> None:
        for tensor in (step.tensor for step in steps if step.storage):
            stored = f"{tensor.file.path}: the tensor {tensor.name} is already {tensor.type.name}"
            if tensor.type not in DECODABLE:
                raise CheckpointError(
                    f"{stored}, which nqk can copy but not decode; {USE_THE_ORIGINAL}"
                )
            if tensor.type.is_quantized and not self._options.allow_requantize:
                raise CheckpointError(
                    f"{stored}, and quantizing again adds to its error; start from floats, or pass"
                    f" {keyword('allow_requantize', True)}"
                )

    def _blueprint(self, steps: Sequence[Step]) -> Blueprint:
        model, keep_shapes = self.model, self.model.architecture not in RUN_BY_LLAMA_CPP
        layout = Layout(self._metadata(steps), model.alignment, targets_of(steps), keep_shapes)
        tensors, name = [step.tensor for step in steps], Path(self.request.destination).name
        if self._options.keep_split:
            files = model.files[: model.files.index(tensors[-1].file) + 1]
            return layout.in_shards([[t for t in tensors if t.file == f] for f in files], name)
        whole, limit = layout.in_one_file(tensors), self._options.split_max_size
        if limit is None or whole.nbytes <= limit:
            return whole
        return layout.in_shards(layout.shards_within(limit, tensors), name)

    def _file_type(self, steps: Sequence[Step]) -> int | None:
        """`general.file_type`. llama.cpp has none for a mix, so that takes its main type's."""
        if self._preset:
            return self._preset.file_type
        weights: Counter[str] = Counter()
        for step in steps:
            weights[_type(step).name] += step.tensor.size
        return FILE_TYPES.get(weights.most_common(1)[0][0], FILE_TYPES["q8_0"])

    def _metadata(self, steps: Sequence[Step]) -> Metadata:
        """The output's metadata. As in llama-quantize, the keys that change move to the end."""
        metadata, count = self.model.metadata, f"{self.model.architecture}.block_count"
        changed = {"general.quantization_version": value_of(_QUANTIZATION_VERSION)}
        if (file_type := self._file_type(steps)) is not None:
            changed["general.file_type"] = value_of(file_type)
        elif first_integer(metadata, "general.file_type") is not None:
            changed["general.file_type"] = metadata["general.file_type"]
        overrides = {key: metadata[key] for key, _ in self._options.override_kv}
        pruned = {count: metadata[count]} if self._options.prune_layers else {}
        provenance = self._imatrix.provenance() if self._imatrix else {}
        for later in (changed, overrides, provenance, pruned):
            metadata = {key: value for key, value in metadata.items() if key not in later} | later
        return metadata

    @cached_property
    def _priors(self) -> Priors:
        return Priors(self.model)

    def stored_as(self, step: Step) -> tuple[str, int]:
        """Padding counts towards a file size, but as in llama.cpp, not towards bits per weight."""
        nbytes, budget = _type(step).nbytes(step.tensor.size), self.request.budget
        padding = -nbytes % self.model.alignment if budget and budget.size else 0
        return _type(step).name, nbytes + padding

    def sensitivity(self, tensor: StoredTensor) -> Sensitivity:
        entry = self._entries.get(tensor.name) or self._priors.importance(tensor)
        return guessed_sensitivity(tensor, entry)

    def kl_for_squared_error(self, tensor: StoredTensor, mean_square: float) -> float:
        cost = self._priors.relative_cost(tensor.name, mean_square)
        return cost / (tensor.size * mean_square or 1)

    def activation_costs(self, tensor: StoredTensor, mean_square: float) -> dict[str, float]:
        return self._priors.activation_costs(tensor, self._entries.get(tensor.name), mean_square)

    def basis_fingerprint(self) -> str:
        return fingerprint(entry.sums for entry in self._entries.values()) if self._entries else ""

    def label(self, plan: Plan) -> str:
        if self._preset:
            return self._preset.name
        file_type = self._file_type(plan.steps)
        return next(name for name in FILE_TYPES if FILE_TYPES[name] == file_type).upper()

    def advice_for_better(self) -> str:
        return f"{keyword('calibrate')} would choose better." * can_calibrate(self.model)

    def advice_for_less(self, candidates: Sequence[Sequence[Step]]) -> str:
        types, smallest = self._options.types, (own[0] for own in candidates if own[1:])
        helps = (
            not NEED_IMPORTANCE.isdisjoint(map(str.lower, types))
            if types
            else any(_type(step).block_size == 256 for step in smallest)
        )
        ways = ways_to_importance(self.model)
        if self._imatrix or self.request.is_calibrated or not (helps and ways):
            return ""
        return f"; {ways} allows smaller types"
