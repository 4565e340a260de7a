"""The types that each tensor may have: llama-quantize's one, or several under a budget."""

from collections import Counter
from collections.abc import Collection, Iterator

from nqk._containers.gguf import roles
from nqk._containers.gguf.advice import ways_to_importance
from nqk._containers.gguf.architectures import reason_for_floats
from nqk._containers.gguf.model import GgufModel, layer_of
from nqk._containers.gguf.options import GgufOptions
from nqk._containers.gguf.presets import Position, Preset, needing_importance
from nqk._containers.gguf.roles import Architecture, Role, role_of
from nqk._containers.gguf.tensor_types import TYPES, find_writable, storage_of
from nqk._containers.gguf.type_rules import compiled
from nqk._errors import OptionError, keyword
from nqk._formats import NEED_IMPORTANCE, SOLVABLE, BlockFormat, find_format
from nqk._model.plan import Step
from nqk._model.request import Request
from nqk._model.selection import matches
from nqk._model.tensors import StoredTensor, StoredType


def _fallback(kind: StoredType, tensor: StoredTensor) -> tuple[StoredType, str]:
    """The fallback for a type whose block size does not divide the rows, and the reason."""
    while tensor.shape[-1] % kind.block_size:
        reason = f"rows are not a multiple of {kind.block_size} long"
        kind = TYPES[find_format(kind.name, BlockFormat).fallback or "f16"]
    return kind, reason


def _step(tensor: StoredTensor, kind: StoredType, reason: str | None) -> Step:
    if kind == tensor.type:
        return Step(tensor, None, reason or f"already {kind.name}", is_eligible=True)
    return Step(tensor, storage_of(kind), reason)


class TypePolicy:
    """llama-quantize's choice of types. Pass the tensors in order, since its rules count them."""

    def __init__(
        self,
        model: GgufModel,
        architecture: Architecture,
        preset: Preset | None,
        request: Request,
        in_imatrix: Collection[str],
    ) -> None:
        """There is no `preset` under a budget."""
        options: GgufOptions = request.options
        self._preset, self._request, self._options = preset, request, options
        self._model, self._in_imatrix = architecture, in_imatrix
        self._allowed = list(map(find_writable, options.types or (*SOLVABLE, "f16", "bf16")))
        self._patterns = [(compiled(text), find_writable(name)) for text, name in options.rules]
        self._embedding_type, self._head_type = (
            None if name is None else find_writable(name)
            for name in (options.token_embedding_type, options.output_tensor_type)
        )
        self._has_blocks = preset is None or TYPES[preset.base or "f32"].is_quantized
        """Under a preset of floats, llama-quantize follows no pattern and no rule."""
        blocks = model.setting("block_count") or 0
        self._mtp = range(blocks - (model.setting("nextn_predict_layers") or 0), blocks)
        self._totals = Counter(role_of(tensor.name) for tensor in model.tensors)
        self._seen: Counter[Role] = Counter()
        self._chosen: list[str] = []
        self._ways = ways_to_importance(model) or "importance; list another, such as q2_k"

    def candidates(self, tensor: StoredTensor) -> list[Step]:
        name, preset = tensor.name, self._preset
        if preset and preset.base is None:
            return [Step(tensor, None, "the preset is COPY")]
        is_included = matches(name, self._request.include)
        reason = roles.reason_to_keep(
            tensor, is_included=is_included, architecture=self._model.name
        )
        if not (reason or is_included):
            reason = reason_for_floats(self._model.name, name, len(tensor.shape))
        if reason:
            return [Step(tensor, None, reason)]
        if self._options.leave_output_tensor and role_of(name) is Role.HEAD:
            return [Step(tensor, None, keyword("leave_output_tensor"), is_eligible=True)]
        kind = self._choose(tensor)  # Also if it is excluded, so that the others' types stay.
        if reason := self._request.selection.reason_to_keep(name):
            return [Step(tensor, None, reason, is_eligible=True)]
        self._chosen.append(name)
        if kind is None:
            return self._under_budget(tensor)
        needs_importance = kind.name in needing_importance(preset.name if preset else None)
        if needs_importance and self._is_bare_mtp(name):
            kind, reason = TYPES["q4_k"], "a layer for multi-token prediction, with no importance"
        if tensor.shape[-1] % kind.block_size:
            kind, reason = _fallback(kind, tensor)
        return [_step(tensor, kind, reason)]

    def _is_bare_mtp(self, name: str) -> bool:
        """Whether it is in a multi-token prediction layer with no imatrix entry, as is usual."""
        return layer_of(name) in self._mtp and name not in self._in_imatrix

    def _under_budget(self, tensor: StoredTensor) -> list[Step]:
        name, own = tensor.name, tensor.type
        # llama-imatrix leaves these out, so llama-quantize could not follow a plan that did not.
        is_left_out = role_of(name) in (Role.HEAD, Role.EMBEDDING) or self._is_bare_mtp(name)
        has_entry = not is_left_out and (self._request.is_calibrated or name in self._in_imatrix)
        kinds = [kind for kind in self._allowed if has_entry or kind.name not in NEED_IMPORTANCE]
        if not (kinds or is_left_out):
            raise OptionError(
                f"{keyword('types')}: for {name}, they all need {self._ways}; pass that, or add a"
                " type such as q2_k"
            )
        reason = None if kinds else "the types that were listed need importance"
        kinds = kinds or [TYPES["q2_k"]]
        if not (fitting := [kind for kind in kinds if tensor.shape[-1] % kind.block_size == 0]):
            fitting = [_fallback(kind, tensor)[0] for kind in kinds]
            reason = _fallback(kinds[0], tensor)[1]
        smaller = [k for k in dict.fromkeys(fitting) if k.nbytes(tensor.size) < tensor.nbytes]
        smaller.sort(key=lambda kind: kind.nbytes(tensor.size))
        may_stay = not self._options.types or own in fitting or len(smaller) < len(set(fitting))
        return [_step(tensor, kind, reason) for kind in smaller + [own] * may_stay]

    def notes_on_unused_options(self) -> Iterator[str]:
        """Yields a note for each option that changed nothing."""
        seen, option = set(map(role_of, self._chosen)), keyword("tensor_types")
        if self._patterns and self._preset and not self._has_blocks:
            yield f"{option} has no effect with {self._preset.name}, as in llama-quantize."
        for pattern, _ in self._patterns if self._has_blocks else ():
            if not any(map(pattern.search, self._chosen)):
                yield f"{option} {pattern.pattern} matches no tensor that may be quantized."
        idle = "had no tensor to apply to"
        if self._embedding_type and Role.EMBEDDING not in seen:
            yield f"{keyword('token_embedding_type')} {idle}."
        if self._options.leave_output_tensor and not self._totals[Role.HEAD]:
            yield f"{keyword('leave_output_tensor')} {idle}: the head is the embedding."
        is_tied = self._has_blocks and not (self._options.pure or self._embedding_type)
        if self._head_type and Role.HEAD not in seen and not (is_tied and Role.EMBEDDING in seen):
            yield f"{keyword('output_tensor_type')} {idle}."

    def _choose(self, tensor: StoredTensor) -> StoredType | None:
        """The tensor's type, or None if the budget is to decide."""
        name, role, preset = tensor.name, role_of(tensor.name), self._preset
        named = {Role.EMBEDDING: self._embedding_type, Role.HEAD: self._head_type}.get(role)
        matching = next((kind for pattern, kind in self._patterns if pattern.search(name)), None)
        if named and not (matching and name == "per_layer_token_embd.weight"):
            return named
        if matching and self._has_blocks:
            return matching
        base = TYPES[str(preset.base)] if preset else None
        if self._options.pure or not self._has_blocks:
            return base
        if roles.is_listed(roles.AT_8_BITS_IN_ARCHITECTURE, self._model.name, name):
            return TYPES["q8_0"]
        is_head = role is Role.HEAD or (role is Role.EMBEDDING and not self._totals[Role.HEAD])
        if is_head and self._head_type:
            return self._head_type
        if not (preset and base):
            return None
        if is_head:
            is_wide = base.name in ("q8_0", "mxfp4") or self._model.name == "falcon"
            usual = preset.rules.get(Role.HEAD, [("q6_k",)])[0][0]
            return TYPES["q8_0" if is_wide or tensor.shape[-1] % base.block_size else usual]
        if base.name == "mxfp4":
            return base if "_exps." in name or "_chexps." in name else TYPES["q8_0"]
        return TYPES[preset.type_at(role, self._next_position(name, role))]

    def _next_position(self, name: str, role: Role) -> Position:
        index = earlier = self._seen[role]
        count = self._totals[role]
        self._seen[role] += 1
        if role in (Role.UP, Role.GATE, Role.DOWN):
            # A layer of experts may have several of these.
            index = layer_of(name) if self._model.experts > 1 else index
            count = self._model.layers
        has_imatrix = self._options.imatrix is not None or self._request.is_calibrated
        return Position(index, count, earlier, self._model, has_imatrix)
