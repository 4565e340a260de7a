"""Chooses each tensor's type, from the headers alone."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nqk._files.errors import OptionError
from nqk._files.gguf.model import Model, layer_of
from nqk._files.gguf.presets import Place, Preset
from nqk._files.gguf.roles import Architecture, Role, reason_to_keep, role_of
from nqk._files.gguf.tensor_types import TYPES, TensorType
from nqk._files.tensors import StoredTensor

# For rows that do not fill a block of 256: a type with blocks of 32.
_FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k", "tq1_0", "tq2_0"), "q4_0"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}


@dataclass(frozen=True)
class Request:
    preset: Preset
    pure: bool = False
    has_imatrix: bool = False
    patterns: Sequence[tuple[re.Pattern[str], TensorType]] = ()
    embedding_type: TensorType | None = None
    head_type: TensorType | None = None

    @property
    def is_mixed(self) -> bool:
        """Whether the preset's rules and the patterns apply."""
        return not self.pure and TYPES[self.preset.base or "f32"].is_quantized


@dataclass(frozen=True)
class Step:
    """What becomes of one tensor."""

    tensor: StoredTensor
    target: TensorType
    reason: str | None = None
    """Why it is copied, or does not get the type that was chosen for it."""

    @property
    def is_copy(self) -> bool:
        return self.target.name == self.tensor.stored_as

    @property
    def nbytes(self) -> int:
        return self.target.nbytes(self.tensor.size)


def compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise OptionError(f"--tensor-type: {text} is not a regular expression: {error}") from None


def make_plan(model: Model, request: Request) -> list[Step]:
    if request.preset.base is None:
        return [Step(t, TYPES[t.stored_as], "the preset is COPY") for t in model.tensors]
    chooser = _Chooser(model, request, TYPES[request.preset.base])
    return [
        Step(tensor, TYPES[tensor.stored_as], reason)
        if (reason := reason_to_keep(tensor))
        else _fitted(tensor, chooser.choose(tensor))
        for tensor in model.tensors
    ]


def idle_options(model: Model, request: Request) -> Iterator[str]:
    """A line for each option that changes nothing, which llama-quantize passes over in silence."""
    names = [t.name for t in model.tensors if request.preset.base and not reason_to_keep(t)]
    roles = {role_of(name) for name in names}
    if request.patterns and not request.is_mixed:
        cause = "--pure" if request.pure else request.preset.name
        yield f"--tensor-type has no effect with {cause}, as in llama-quantize."
    for pattern, _ in request.patterns if request.is_mixed else ():
        if not any(map(pattern.search, names)):
            yield f"--tensor-type {pattern.pattern} matches no tensor that may be quantized."
    if request.embedding_type and Role.EMBEDDING not in roles:
        yield "--token-embedding-type had no tensor to apply to."
    is_tied_head = Role.EMBEDDING in roles and request.is_mixed and not request.embedding_type
    if request.head_type and Role.HEAD not in roles and not is_tied_head:
        yield "--output-tensor-type had no tensor to apply to."


def _fitted(tensor: StoredTensor, wanted: TensorType) -> Step:
    target, reason = wanted, None
    while tensor.shape[-1] % target.block_size:
        reason = f"rows are not a multiple of {target.block_size} long"
        target = TYPES[_FALLBACKS.get(target.name, "f16")]
    if target.name == tensor.stored_as:
        reason = reason or f"already {target.name}"
    return Step(tensor, target, reason)


class _Chooser:
    """Is shown the tensors in order, since a type depends on how many like it came before."""

    def __init__(self, model: Model, request: Request, base: TensorType) -> None:
        self._request, self._base = request, base
        self._model = Architecture.of(model.metadata)
        self._totals = Counter(role_of(tensor.name) for tensor in model.tensors)
        self._seen: Counter[Role] = Counter()

    def choose(self, tensor: StoredTensor) -> TensorType:
        request, role = self._request, role_of(tensor.name)
        named = {Role.EMBEDDING: request.embedding_type, Role.HEAD: request.head_type}.get(role)
        if named or not request.is_mixed:
            return named or self._base
        for pattern, kind in request.patterns:
            if pattern.search(tensor.name):
                return kind
        if role is Role.HEAD or (role is Role.EMBEDDING and not self._totals[Role.HEAD]):
            return request.head_type or TYPES[self._for_head(tensor)]
        if self._base.name == "mxfp4":
            return self._base if math.prod(tensor.shape[-3:-2]) > 1 else TYPES["q8_0"]
        return TYPES[self._by_rules(role, self._next_place(tensor, role))]

    def _for_head(self, tensor: StoredTensor) -> str:
        is_ragged = tensor.shape[-1] % self._base.block_size
        is_wide = self._base.name in ("q8_0", "mxfp4") or self._model.name == "falcon"
        return "q8_0" if is_wide or is_ragged else "q6_k"

    def _next_place(self, tensor: StoredTensor, role: Role) -> Place:
        index, count = self._seen[role], self._totals[role]
        self._seen[role] += 1
        if role is Role.DOWN:
            # A layer of experts may have several of these.
            index = layer_of(tensor.name) if self._model.experts > 1 else index
            count = self._model.layers
        return Place(index, count, self._model, self._request.has_imatrix)

    def _by_rules(self, role: Role, place: Place) -> str:
        if role in (Role.VALUE, Role.KEY) and self._model.experts == 8:
            return "q8_0"
        rules = self._request.preset.rules.get(role, ())
        holding = (name for name, *conditions in rules if all(test(place) for test in conditions))
        name = next(holding, self._base.name)
        if role is Role.VALUE and self._model.is_70b and name in ("q3_k", "q4_k"):
            return "q5_k"
        return name
