"""Gives each tensor the type that llama-quantize would, or under a budget lists its options."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from nqk._containers.gguf.architectures import reason_for_floats
from nqk._containers.gguf.imatrix import Imatrix
from nqk._containers.gguf.model import GgufModel, layer_of
from nqk._containers.gguf.presets import MIX, Position, find_preset
from nqk._containers.gguf.roles import (
    AT_8_BITS_IN_ARCHITECTURE,
    Architecture,
    Role,
    is_listed,
    reason_to_keep,
    role_of,
)
from nqk._containers.gguf.tensor_types import TYPES, find_writable, storage_of
from nqk._containers.gguf.type_rules import compiled, read_rules
from nqk._errors import OptionError
from nqk._formats import NEED_IMPORTANCE, SOLVABLE, BlockFormat, find_format
from nqk._model.plan import EXCLUDED, Request, Step
from nqk._model.tensors import StoredTensor, StoredType
from nqk._patterns import matches


def _fallback(kind: StoredType, tensor: StoredTensor) -> tuple[StoredType, str]:
    """For a type whose blocks the rows do not fill: another, and the reason."""
    while tensor.shape[-1] % kind.block_size:
        reason = f"rows are not a multiple of {kind.block_size} long"
        kind = TYPES[find_format(kind.name, BlockFormat).fallback or "f16"]
    return kind, reason


class Chooser:
    """Is shown the tensors in order, since a type depends on how many like it came before."""

    def __init__(
        self,
        model: GgufModel,
        architecture: Architecture,
        request: Request,
        imatrix: Imatrix | None,
        picked: Mapping[str, StoredType],
    ) -> None:
        """A tensor that has options gets what was `picked`, or else the smallest."""
        self._request, self._picked = request, picked
        self._guided = imatrix.entries.keys() if imatrix else set()
        self.preset = MIX if request.has_budget else find_preset(request.format)
        self.options: dict[str, list[StoredType]] = {}
        self._allowed = list(map(find_writable, request.types or (*SOLVABLE, "f16", "bf16")))
        self._base = TYPES[self.preset.base or "f32"]
        rules = list(request.tensor_types.items())
        rules += (
            [] if request.tensor_type_file is None else read_rules(Path(request.tensor_type_file))
        )
        self._patterns = [(compiled(pattern), find_writable(name)) for pattern, name in rules]
        self._embedding_type, self._head_type = (
            None if name is None else find_writable(name)
            for name in (request.token_embedding_type, request.output_tensor_type)
        )
        self._is_mixed = not request.pure and self._base.is_quantized
        """Whether the preset's rules apply."""
        self._model = architecture
        blocks = model.setting("block_count") or 0
        self._mtp = range(blocks - (model.setting("nextn_predict_layers") or 0), blocks)
        self._totals = Counter(role_of(tensor.name) for tensor in model.tensors)
        self._seen: Counter[Role] = Counter()
        self._chosen: list[str] = []

    def step(self, tensor: StoredTensor) -> Step:
        if self.preset.base is None:
            return Step(tensor, None, "the preset is COPY")
        is_included = matches(tensor.name, self._request.include)
        reason = reason_to_keep(tensor, is_included=is_included, architecture=self._model.name)
        if not (reason or is_included):
            reason = reason_for_floats(self._model.name, tensor.name, len(tensor.shape))
        if self._request.leave_output_tensor and role_of(tensor.name) is Role.HEAD:
            reason = reason or "--leave-output-tensor"
        if reason:
            return Step(tensor, None, reason)
        kind = self._choose(tensor)  # Also if it is excluded, so that the others' types stay.
        if matches(tensor.name, self._request.exclude):
            return Step(tensor, None, EXCLUDED)
        self._chosen.append(tensor.name)
        needy = NEED_IMPORTANCE | ({"q2_k"} if self.preset.name == "Q2_K_S" else set())
        if kind and kind.name in needy and self._is_unreached(tensor):
            kind, reason = TYPES["q4_k"], "a layer for multi-token prediction, with no importance"
        if kind is None:
            kind, reason = self._under_budget(tensor)
        elif tensor.shape[-1] % kind.block_size:
            kind, reason = _fallback(kind, tensor)
        if kind == tensor.type:
            return Step(tensor, None, reason or f"already {kind.name}")
        return Step(tensor, storage_of(kind), reason)

    def _is_unreached(self, tensor: StoredTensor) -> bool:
        """Neither llama-imatrix nor calibration runs the layers for multi-token prediction."""
        return layer_of(tensor.name) in self._mtp and tensor.name not in self._guided

    def _under_budget(self, tensor: StoredTensor) -> tuple[StoredType, str | None]:
        request, own = self._request, tensor.type
        # llama-imatrix leaves these out, so llama-quantize could not follow a plan that did not.
        is_table = role_of(tensor.name) in (Role.HEAD, Role.EMBEDDING)
        is_guided = not is_table and (request.calibration or tensor.name in self._guided)
        is_guided = is_guided and not self._is_unreached(tensor)
        kinds = [kind for kind in self._allowed if is_guided or kind.name not in NEED_IMPORTANCE]
        if not (kinds or is_table or self._is_unreached(tensor)):
            raise OptionError(f"--types: for {tensor.name}, they all need --imatrix or --calibrate")
        reason = None if kinds else "the types that were listed need importance"
        kinds = kinds or [TYPES["q2_k"]]
        if not (fitting := [kind for kind in kinds if tensor.shape[-1] % kind.block_size == 0]):
            fitting, reason = (
                [_fallback(k, tensor)[0] for k in kinds],
                _fallback(kinds[0], tensor)[1],
            )
        options = [k for k in dict.fromkeys(fitting) if k.nbytes(tensor.size) < tensor.nbytes]
        options.sort(key=lambda kind: kind.nbytes(tensor.size))
        may_stay = not request.types or own in fitting or len(options) < len(set(fitting))
        self.options[tensor.name] = options = options + [own] * may_stay
        return self._picked.get(tensor.name, options[0]), reason

    def idle_options(self) -> Iterator[str]:
        """A line for each option that changed nothing, which llama-quantize passes over."""
        roles = set(map(role_of, self._chosen))
        if self._patterns and not self._base.is_quantized:
            yield f"--tensor-type has no effect with {self.preset.name}, as in llama-quantize."
        for pattern, _ in self._patterns if self._base.is_quantized else ():
            if not any(map(pattern.search, self._chosen)):
                yield f"--tensor-type {pattern.pattern} matches no tensor that may be quantized."
        if self._embedding_type and Role.EMBEDDING not in roles:
            yield "--token-embedding-type had no tensor to apply to."
        if self._request.leave_output_tensor and not self._totals[Role.HEAD]:
            yield "--leave-output-tensor had no tensor to apply to: the head is the embedding."
        is_tied_head = Role.EMBEDDING in roles and self._is_mixed and not self._embedding_type
        if self._head_type and Role.HEAD not in roles and not is_tied_head:
            yield "--output-tensor-type had no tensor to apply to."

    def _choose(self, tensor: StoredTensor) -> StoredType | None:
        """None if the budget is to decide."""
        role = role_of(tensor.name)
        named = {Role.EMBEDDING: self._embedding_type, Role.HEAD: self._head_type}.get(role)
        matching = next((k for pattern, k in self._patterns if pattern.search(tensor.name)), None)
        if named and not (matching and tensor.name == "per_layer_token_embd.weight"):
            return named
        if matching and self._base.is_quantized:
            return matching
        if not self._is_mixed:
            return self._base
        if is_listed(AT_8_BITS_IN_ARCHITECTURE, self._model.name, tensor.name):
            return TYPES["q8_0"]
        is_head = role is Role.HEAD or (role is Role.EMBEDDING and not self._totals[Role.HEAD])
        if self.preset is MIX:
            return self._head_type if is_head else None
        if is_head:
            return self._head_type or TYPES[self._for_head(tensor)]
        if self._base.name == "mxfp4":
            return (
                self._base
                if "_exps." in tensor.name or "_chexps." in tensor.name
                else TYPES["q8_0"]
            )
        return TYPES[self._by_rules(role, self._next_position(tensor, role))]

    def _for_head(self, tensor: StoredTensor) -> str:
        is_ragged = tensor.shape[-1] % self._base.block_size
        is_wide = self._base.name in ("q8_0", "mxfp4") or self._model.name == "falcon"
        usual = self.preset.rules.get(Role.HEAD, [("q6_k",)])[0][0]
        return "q8_0" if is_wide or is_ragged else usual

    def _next_position(self, tensor: StoredTensor, role: Role) -> Position:
        index = earlier = self._seen[role]
        count = self._totals[role]
        self._seen[role] += 1
        if role in (Role.UP, Role.GATE, Role.DOWN):
            # A layer of experts may have several of these.
            index = layer_of(tensor.name) if self._model.experts > 1 else index
            count = self._model.layers
        has_imatrix = self._request.imatrix is not None or self._request.calibration is not None
        return Position(index, count, earlier, self._model, has_imatrix)

    def _by_rules(self, role: Role, position: Position) -> str:
        spares = self.preset.spares_attention
        if spares and role in (Role.VALUE, Role.KEY) and self._model.experts == 8:
            return "q8_0"
        rules = self.preset.rules.get(role, ())
        holding = (name for name, *tests in rules if all(test(position) for test in tests))
        name = next(holding, self._base.name)
        if spares and role is Role.VALUE and self._model.is_70b and name in ("q3_k", "q4_k"):
            return "q5_k"
        return name
