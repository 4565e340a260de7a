"""Gives each of a checkpoint's tensors its place in the GGUF file, or refuses the checkpoint."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nqk._containers.gguf.families import naming
from nqk._containers.gguf.families.parts import HEAD, Part, Settings
from nqk._containers.gguf.from_checkpoint.computed import Joined, Rearranged
from nqk._containers.gguf.roles import reason_to_keep
from nqk._containers.gguf.tensor_types import FLOAT_ALIASES, TYPES
from nqk._errors import MEND_CONFIG, USE_THE_ORIGINAL, CheckpointError, config_error, some_of
from nqk._model.rearrangement import UNCHANGED
from nqk._model.tensors import StoredTensor

_F32 = TYPES["f32"]
_ADAPTED = re.compile(r"\.(base_layer|lora_[AB])\.")


class Placement:
    """`tensors` are the GGUF file's, and `left_out` names the source's that it does without."""

    def __init__(
        self, s: Settings, stored: Sequence[StoredTensor], place: str, *, needs_head: bool
    ) -> None:
        self._base, self._place = f"{s.family.base}.", place
        self._stored: dict[str, StoredTensor] = {}
        self._used: set[str] = set()
        self._missing: list[str] = []
        for tensor in stored:
            if (twin := self._stored.setdefault(self._key(tensor.name), tensor)) is not tensor:
                raise CheckpointError(
                    f"{place} holds both {twin.name} and {tensor.name}; load it in transformers,"
                    " and save it again"
                )
        parts, mtp = s.family.parts(s), s.family.mtp(s)
        # A config names the MTP block even if transformers dropped its tensors in saving.
        self.has_mtp = any(part.name in self._stored for part in mtp.values())
        parts = self._as_mlx_saves({**parts, **mtp} if self.has_mtp else parts)
        for part in parts.values():
            if (key := self._key(part.tied_to or "")) in self._stored:
                self._stored.setdefault(self._key(part.name), self._stored[key])
                self._used.add(key)
        if s.family.is_decoder and (getattr(s, "tie_word_embeddings", False) or not needs_head):
            self._tie(parts)
        self._used |= {self._key(part.name) for part in parts.values() if not part.is_used}
        placed = (self._placed(name, part) for name, part in parts.items() if part.is_used)
        self.tensors = [tensor for tensor in placed if tensor]
        rest = {k: t.name for k, t in self._stored.items() if k not in self._used}
        rest = {key: name for key, name in rest.items() if not naming.COMPUTED.search(name)}
        self.left_out = [key for key in rest if s.family.is_extra(key)]
        self._refuse([name for key, name in rest.items() if key not in self.left_out], s)

    def _key(self, name: str) -> str:
        return naming.usual_name(name).removeprefix(self._base)

    def _as_mlx_saves(self, parts: dict[str, Part]) -> dict[str, Part]:
        """MLX swaps a convolution's last axes. Like MLX, take that to mean that norms hold 1."""
        kernels = (t.shape for key, t in self._stored.items() if key.endswith(".conv1d.weight"))
        if not any(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in kernels):
            return parts
        return {
            name: replace(
                part,
                shape=part.change.shape_in_file(part.shape) + (1,) * part.change.squeezed,
                change=replace(part.change, offset=0),
            )
            if part.change.squeezed or part.change.offset
            else part
            for name, part in parts.items()
        }

    def _tie(self, parts: dict[str, Part]) -> None:
        """Either of the two may be stored. If both are and they differ, transformers uses both."""
        table, head = self._key(parts["token_embd.weight"].name), self._stored.get(HEAD)
        if head is None or _are_equal(self._stored.setdefault(table, head), head):
            self._used.add(HEAD)
            parts.pop("output.weight", None)

    def _refuse(self, strays: list[str], s: Settings) -> None:
        causes = []
        if self._missing:
            causes.append(f"lacks {some_of(self._missing)}, which its config calls for")
        if strays:
            where = f"no place in a GGUF file of its {s.family.model_type} config"
            causes.append(f"holds {some_of(strays)}, with {where}")
        if causes:
            advice = "merge its adapter first" if any(map(_ADAPTED.search, strays)) else MEND_CONFIG
            raise CheckpointError(f"{self._place} {', and '.join(causes)}; {advice}")

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor | None:
        """The stored tensor, which must be of that shape."""
        if (tensor := self._stored.get(key := self._key(name))) is None:
            return None
        self._used.add(key)
        if tensor.shape != shape:
            raise config_error(
                f"{self._place}: {tensor.name} has shape {tensor.shape}, and its config calls for"
                f" {shape}"
            )
        if not tensor.type.is_float:
            raise CheckpointError(
                f"{self._place}: {tensor.name} is {tensor.reason_to_leave}; {USE_THE_ORIGINAL}"
            )
        return replace(tensor, type=TYPES[FLOAT_ALIASES.get(str(tensor.type.dtype), "f64")])

    def _placed(self, name: str, part: Part) -> StoredTensor | None:
        if (tensor := self._take(part.name, part.shape) or self._stacked(part)) is None:
            return None
        if part.first_row:
            (rows, width), first = part.shape, part.first_row
            whole = tensor.type, tensor.file, tensor.offset, [(tensor, first * width)]
            tensor = Joined(tensor.name, (rows - first, width), *whole)
        tensor_in_file = replace(tensor, name=name, shape=part.change.shape_in_file(tensor.shape))
        # llama.cpp computes with its vectors and other small tensors only in float32.
        is_wide = tensor.type.block_bytes > 4 or reason_to_keep(tensor_in_file, is_included=False)
        kind = _F32 if is_wide else tensor.type
        if kind == tensor.type and part.change.keeps_bytes:
            return tensor_in_file
        fields = name, tensor_in_file.shape, kind, tensor.file, tensor.offset
        return Rearranged(*fields, tensor, part.change)

    def _stacked(self, part: Part) -> StoredTensor | None:
        """Stacks experts that are stored apart, fusing or splitting gate and up as needed."""
        if not naming.experts_apart(part.name, 1):
            self._missing.append(part.name)
            return None
        count, rows, columns = part.shape
        stem, _, way = part.name.removesuffix("_proj").rpartition(".")
        fused_shape = count, 2 * rows, columns
        if way in ("gate", "up") and (fused := self._take(f"{stem}.gate_up_proj", fused_shape)):
            runs = [(fused, (2 * n + (way == "up")) * rows * columns) for n in range(count)]
        elif way == "gate_up" and all(halves := self._halves(stem, count, rows // 2, columns)):
            pair = _of_one_type([*filter(None, halves)])
            runs = [(half, n * rows // 2 * columns) for n in range(count) for half in pair]
        else:
            names = naming.experts_apart(part.name, min(count, len(self._stored)))
            found = [self._take(name, (rows // len(way.split("_")), columns)) for name in names]
            if absent := [name for name, tensor in zip(names, found, strict=True) if not tensor]:
                self._missing += absent if any(found) else [part.name]
                return None
            runs = [(tensor, 0) for tensor in _of_one_type([*filter(None, found)])]
        first = runs[0][0]
        return Joined(part.name, part.shape, first.type, first.file, first.offset, runs)

    def _halves(self, stem: str, *shape: int) -> list[StoredTensor | None]:
        return [self._take(f"{stem}.{way}_proj", shape) for way in ("gate", "up")]


def _of_one_type(tensors: list[StoredTensor]) -> list[StoredTensor]:
    if len({tensor.type for tensor in tensors}) == 1:
        return tensors
    return [Rearranged(t.name, t.shape, _F32, t.file, t.offset, t, UNCHANGED) for t in tensors]


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    """While they are on the hub, the config's word is taken for it."""
    if one is other or not (one.file.location and other.file.location):
        return True
    if one.shape != other.shape or not (one.type.is_float and other.type.is_float):
        return False
    rows = math.prod(one.shape[-1:])
    return all(
        np.array_equal(a, b)
        if one.type == other.type
        else np.array_equal(one.type.decode(a), other.type.decode(b))
        for (_, a), (_, b) in zip(one.slabs(rows), other.slabs(rows), strict=True)
    )
