"""Plans a GGUF file as llama-quantize would."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from nqk._architectures.checkpoints import matches
from nqk._architectures.gguf import RUN_BY_LLAMA_CPP, reason_for_floats
from nqk._convert.completeness import check_gguf
from nqk._convert.importance import importance_notes, with_importance
from nqk._convert.plan import EXCLUDED, Plan, Request, Step, targets_of
from nqk._convert.presets import Position, Preset, find_preset
from nqk._convert.roles import Architecture, Role, reason_to_keep, role_of
from nqk._files.destination import is_spelled_as_folder
from nqk._files.errors import CheckpointError, OptionError
from nqk._files.gguf.imatrix import Imatrix, read_imatrix
from nqk._files.gguf.metadata import Metadata, first_integer, value_of
from nqk._files.gguf.model import GgufModel, layer_of
from nqk._files.gguf.tensor_types import DECODABLE, TYPES, find_writable, storage_of
from nqk._files.gguf.writer import lay_out
from nqk._files.tensors import StoredTensor, StoredType

_QUANTIZATION_VERSION = 2
# For rows that do not fill a block of 256: a type with blocks of 32.
_FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k", "tq1_0", "tq2_0"), "q4_0"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}


def check_gguf_options(request: Request) -> None:
    given = {"--block": request.block is not None, "--symmetric": request.symmetric}
    request.refuse(given, "safetensors")
    if (destination := request.destination).lower().endswith(".safetensors"):
        raise OptionError(f"{destination}: a GGUF source is written as GGUF")
    if is_spelled_as_folder(destination):
        raise OptionError(f"{destination}: GGUF is one file, so name a file, such as out.gguf")
    find_preset(request.format)


def plan_gguf(model: GgufModel, request: Request) -> Plan:
    check_gguf_options(request)
    chooser = _Chooser(model, request)
    check_gguf(model)
    request.check_patterns(model.tensors)
    steps = [chooser.step(tensor) for tensor in model.tensors]
    _check_decodable(steps, request)
    notes = [*model.notes, *chooser.idle_options()]
    imatrix = None if request.imatrix is None else read_imatrix(Path(request.imatrix))
    steps = with_importance(steps, imatrix) if imatrix else steps
    if not request.calibration:
        notes += importance_notes(steps, chooser.preset, imatrix, dry_run=request.dry_run)
    blueprint = lay_out(
        _output_metadata(model, chooser.preset, imatrix),
        model.alignment,
        model.tensors,
        targets_of(steps),
        keep_shapes=model.architecture not in RUN_BY_LLAMA_CPP,
    )
    return Plan(model, chooser.preset.name, steps, blueprint, notes)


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


def _output_metadata(model: GgufModel, preset: Preset, imatrix: Imatrix | None) -> Metadata:
    """The source's, with the keys that llama-quantize sets moved to the end, as it does."""
    changed = {"general.quantization_version": value_of(_QUANTIZATION_VERSION)}
    if preset.file_type is not None:
        changed["general.file_type"] = value_of(preset.file_type)
    elif first_integer(model.metadata, "general.file_type") is not None:
        changed["general.file_type"] = model.metadata["general.file_type"]
    changed |= imatrix.provenance() if imatrix else {}
    return {key: value for key, value in model.metadata.items() if key not in changed} | changed


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise OptionError(
            f"--tensor-type: {pattern} is not a regular expression: {error}"
        ) from None


class _Chooser:
    """Is shown the tensors in order, since a type depends on how many like it came before."""

    def __init__(self, model: GgufModel, request: Request) -> None:
        self._request, self.preset = request, find_preset(request.format)
        self._base = TYPES[self.preset.base or "f32"]
        self._patterns = [(_compiled(p), find_writable(t)) for p, t in request.tensor_types.items()]
        self._embedding_type, self._head_type = (
            None if name is None else find_writable(name)
            for name in (request.token_embedding_type, request.output_tensor_type)
        )
        self._is_mixed = not request.pure and self._base.is_quantized
        """Whether the preset's rules and the patterns apply."""
        self._model = Architecture.of(model)
        self._totals = Counter(role_of(tensor.name) for tensor in model.tensors)
        self._seen: Counter[Role] = Counter()
        self._chosen: list[str] = []

    def step(self, tensor: StoredTensor) -> Step:
        if self.preset.base is None:
            return Step(tensor, None, "the preset is COPY")
        is_included = matches(tensor.name, self._request.include)
        reason = reason_to_keep(tensor, is_included=is_included)
        if not (reason or is_included):
            reason = reason_for_floats(self._model.name, tensor.name, len(tensor.shape))
        if reason:
            return Step(tensor, None, reason)
        kind = self._choose(tensor)  # Also if it is excluded, so that the others' types stay.
        if matches(tensor.name, self._request.exclude):
            return Step(tensor, None, EXCLUDED)
        self._chosen.append(tensor.name)
        while tensor.shape[-1] % kind.block_size:
            reason = f"rows are not a multiple of {kind.block_size} long"
            kind = TYPES[_FALLBACKS.get(kind.name, "f16")]
        if kind == tensor.type:
            return Step(tensor, None, reason or f"already {kind.name}")
        return Step(tensor, storage_of(kind), reason)

    def idle_options(self) -> Iterator[str]:
        """A line for each option that changed nothing, which llama-quantize passes over."""
        roles = set(map(role_of, self._chosen))
        if self._patterns and not self._is_mixed:
            cause = "--pure" if self._request.pure else self.preset.name
            yield f"--tensor-type has no effect with {cause}, as in llama-quantize."
        for pattern, _ in self._patterns if self._is_mixed else ():
            if not any(map(pattern.search, self._chosen)):
                yield f"--tensor-type {pattern.pattern} matches no tensor that may be quantized."
        if self._embedding_type and Role.EMBEDDING not in roles:
            yield "--token-embedding-type had no tensor to apply to."
        is_tied_head = Role.EMBEDDING in roles and self._is_mixed and not self._embedding_type
        if self._head_type and Role.HEAD not in roles and not is_tied_head:
            yield "--output-tensor-type had no tensor to apply to."

    def _choose(self, tensor: StoredTensor) -> StoredType:
        role = role_of(tensor.name)
        named = {Role.EMBEDDING: self._embedding_type, Role.HEAD: self._head_type}.get(role)
        if named or not self._is_mixed:
            return named or self._base
        for pattern, kind in self._patterns:
            if pattern.search(tensor.name):
                return kind
        if role is Role.HEAD or (role is Role.EMBEDDING and not self._totals[Role.HEAD]):
            return self._head_type or TYPES[self._for_head(tensor)]
        if self._base.name == "mxfp4":
            return self._base if math.prod(tensor.shape[-3:-2]) > 1 else TYPES["q8_0"]
        return TYPES[self._by_rules(role, self._next_position(tensor, role))]

    def _for_head(self, tensor: StoredTensor) -> str:
        is_ragged = tensor.shape[-1] % self._base.block_size
        is_wide = self._base.name in ("q8_0", "mxfp4") or self._model.name == "falcon"
        return "q8_0" if is_wide or is_ragged else "q6_k"

    def _next_position(self, tensor: StoredTensor, role: Role) -> Position:
        index, count = self._seen[role], self._totals[role]
        self._seen[role] += 1
        if role is Role.DOWN:
            # A layer of experts may have several of these.
            index = layer_of(tensor.name) if self._model.experts > 1 else index
            count = self._model.layers
        has_imatrix = self._request.imatrix is not None or self._request.calibration is not None
        return Position(index, count, self._model, has_imatrix)

    def _by_rules(self, role: Role, position: Position) -> str:
        if role in (Role.VALUE, Role.KEY) and self._model.experts == 8:
            return "q8_0"
        rules = self.preset.rules.get(role, ())
        holding = (name for name, *tests in rules if all(test(position) for test in tests))
        name = next(holding, self._base.name)
        if role is Role.VALUE and self._model.is_70b and name in ("q3_k", "q4_k"):
            return "q5_k"
        return name
