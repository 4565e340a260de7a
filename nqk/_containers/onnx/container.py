"""ONNX as a container: which tensors are quantized, and which forms each may take.

The onnx package is optional, so the other files of this folder are imported on first use.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from nqk._containers.onnx.options import OnnxOptions
from nqk._errors import (
    EXPORT_AGAIN,
    CheckpointError,
    MissingExtraError,
    OptionError,
    how_to_install,
    keyword,
    some_of,
)
from nqk._formats import NBITS_BLOCKS
from nqk._model.container import MixedContainer
from nqk._model.plan import Plan, Step, check_some_quantized, targets_of
from nqk._model.request import Request
from nqk._model.tensors import StoredTensor
from nqk._storage import DEFAULT_BLOCK, Storage

if TYPE_CHECKING:
    from nqk._containers.onnx.forms import Form
    from nqk._containers.onnx.model import OnnxModel

_LARGE, _LARGE_SHARE = 1 << 14, 1e-3
"""A matrix is large with this many weights, or with this share of them all."""
_SMALL_TABLE_SHARE = 1 / 8  # of the largest matrix
_HEAD_ROWS = 8  # for each column, at least
_BUDGET_BLOCKS = 128, 64, 32  # for 4 bits. Groups of 16 run slowly, and so do any of 8 bits.


class Onnx(MixedContainer):
    name, suffix, other_suffixes, options = "ONNX", ".onnx", None, OnnxOptions
    formats = "int8, int4 or float16."
    writes_folders = True
    model: "OnnxModel"

    @staticmethod
    def open(path: Path, fetch: Callable[[str], None] | None = None) -> "OnnxModel":
        if not find_spec("onnx"):
            raise MissingExtraError(f"ONNX needs onnx; {how_to_install('onnx')}")
        from nqk._containers.onnx.model import OnnxModel

        return OnnxModel(path, fetch)

    @classmethod
    def check_request(cls, request: Request) -> None:
        if request.is_calibrated:
            raise OptionError(f"{keyword('calibrate')} does not apply to ONNX; leave it out")

    def __init__(self, model: "OnnxModel", request: Request) -> None:
        from nqk._containers.onnx.checks import VersionError, check_operators
        from nqk._containers.onnx.forms import Scheme
        from nqk._containers.onnx.graph import standard_opset

        super().__init__(model, request)
        format = None if request.budget else request.format
        try:
            self._scheme = Scheme.parse(format, request.options, standard_opset(model.proto))
        except ValueError as error:
            raise OptionError(str(error)) from None
        try:
            check_operators(model.proto)
        except ValueError as error:
            advice = "" if isinstance(error, VersionError) else f"; {EXPORT_AGAIN}"
            raise CheckpointError(f"{model.path} cannot be run: {error}{advice}") from None
        self._forms: dict[tuple[str, Storage | None], Form] = {}
        self._twins: dict[str, list[str]] = {}
        """For each matrix that is quantized, the tensors that hold it, starting with its own."""

    def names(self) -> list[str]:
        """All that a pattern may match."""
        nodes = [name for weight in self.model.weights.values() for name in weight.node_names]
        return [*(tensor.name for tensor in self.model.tensors), *nodes]

    def candidates(self) -> list[list[Step]]:
        from nqk._containers.onnx.model import equal_matrices

        self.request.selection.check(self.names())
        tensors, weights = self.model.tensors, self.model.weights
        sizes = [t.size for t in tensors if t.name in weights and weights[t.name].uses]
        least = min(_LARGE, _LARGE_SHARE * sum(sizes))
        reasons = {tensor.name: self._reason_to_keep(tensor, least) for tensor in tensors}
        # A table comes before the head that repeats it, and is read in its own order.
        chosen = (tensor for tensor in tensors if not reasons[tensor.name])
        self._twins = equal_matrices(sorted(chosen, key=lambda t: weights[t.name].is_transposed))
        shapes = Counter(weights[name].shape for name in self._twins if weights[name].uses)
        return [
            [_copied(tensor, reason)] if reason else list(self._steps(tensor, shapes))
            for tensor in tensors
            if (reason := reasons[tensor.name]) or tensor.name in self._twins
        ]

    def _reason_to_keep(self, tensor: StoredTensor, least: float) -> str | None:
        selection, weight = self.request.selection, self.model.weights.get(tensor.name)
        if weight is None:
            return selection.reason_to_keep(tensor.name) or "not a matrix of floats"
        doubt = "small" if tensor.size < least else weight.doubt
        doubt = doubt or ("a mask" if self.model.is_mask(tensor) else None)
        if reason := selection.reason_to_keep(tensor.name, *weight.node_names, by_default=doubt):
            return reason
        if self._scheme.bits == 16:
            return weight.obstacle or ("16 bits already" if tensor.type.block_bytes == 2 else None)
        is_narrow = weight.shape[1] < NBITS_BLOCKS[0]
        return weight.obstacle or (f"rows of under {NBITS_BLOCKS[0]}" if is_narrow else None)

    def _steps(self, tensor: StoredTensor, shapes: Counter[tuple[int, int]]) -> Iterator[Step]:
        """`shapes` counts the matrices that are quantized."""
        scheme, reason, names = self._scheme, None, self._twins[tensor.name]
        weights, (rows, columns) = [self.model.weights[name] for name in names], tensor.shape
        is_table = {use.role for weight in weights for use in weight.uses} == {"table"}
        is_small = tensor.size < _SMALL_TABLE_SHARE * max(map(math.prod, shapes), default=0)
        # A head may have the shape of the table, and no layer of a stack is alone with its shape.
        is_head = rows >= _HEAD_ROWS * columns and shapes[rows, columns] <= 2
        is_fixed = scheme.bits == 16 or (scheme.bits == 8 and scheme.block)
        choices = [(scheme.bits or 8, scheme.block)]
        if is_head and not is_fixed and any(map(self.model.has_outlier_inputs, names)):
            choices, reason = [(8, DEFAULT_BLOCK)], "a head whose norm has outlier channels"
        elif scheme.bits is None:
            choices += (
                (4, block) for block in ([scheme.block] if scheme.block else _BUDGET_BLOCKS)
            )
        elif scheme.bits == 4 and is_table and is_small:
            choices, reason = [(8, None)], "a small table, as of positions, which every input reads"
        forms = {(form := scheme.form(weights, *choice)).nbytes: form for choice in choices}
        for form in map(forms.__getitem__, sorted(forms)):
            self._forms[tensor.name, form.storage] = form
            is_cast = form.storage.is_cast
            read = getattr(tensor, "stored", tensor) if is_cast else tensor
            yield Step(read, form.storage, reason, allows_infinity=is_cast)

    def stored_as(self, step: Step) -> tuple[str, int]:
        if form := self._forms.get((step.tensor.name, step.storage)):
            return str(step.storage), form.nbytes
        return step.tensor.type.label, step.tensor.nbytes

    def lay_out(self, steps: Sequence[Step]) -> Plan:
        from nqk._containers.onnx.operators import Target
        from nqk._containers.onnx.writer import lay_out

        if not self.request.is_folder:  # A folder's graphs are checked together.
            check_some_quantized(steps)
        # The graph is rewritten in place, and a budget lays it out several times.
        model = self.open(self.model.path) if self.request.budget else self.model
        targets = {
            name: Target([model.weights[n] for n in self._twins[name]], self._forms[name, storage])
            for name, storage in targets_of(steps).items()
        }
        path, notes = Path(self.request.destination), [*self.model.notes, *self._notes(model)]
        # transformers.js looks for a folder's data under this name.
        data = path.name + ("_data" if self.request.is_folder else ".data")
        blueprint = lay_out(model, path, data, targets, self._scheme)
        notes += (
            f"The weights are in {n}, which must stay beside it." for n in blueprint.shards[1:]
        )
        return Plan(self.model, str(self._scheme), steps, blueprint, notes)

    def _notes(self, model: "OnnxModel") -> Iterator[str]:
        from nqk._containers.onnx.graph import FIRST_IR_WITH_CONSTANTS, STANDARD_DOMAINS

        if twins := [f"{n} as {own[0]}" for own in self._twins.values() for n in own[1:]]:
            yield f"Equal matrices are stored once: {some_of(twins)}."
        names = (name for own in self._twins.values() for name in own)
        inputs = [name for name in names if model.weights[name].values[0].source is None]
        if inputs and model.proto.ir_version >= FIRST_IR_WITH_CONSTANTS:
            yield (
                f"The graph's inputs no longer list {some_of(inputs)}. {keyword('exclude')} keeps"
                " a weight that callers replace."
            )
        nodes = (node for scope in model.root.walk() for node in scope.nodes)
        others = {node.op_type for node in nodes if node.domain not in STANDARD_DOMAINS}
        if self.request.options.standard_ops and others:
            yield f"The source has operators outside the standard: {some_of(sorted(others))}."


def _copied(tensor: StoredTensor, reason: str) -> Step:
    stored = getattr(tensor, "stored", tensor)  # A copy keeps its own order and shape.
    if stored.size == 1:  # A graph may fill with NaN on purpose, so this is read as bytes.
        stored = replace(stored, type=replace(stored.type, dtype=None))
    return Step(stored, None, reason, allows_infinity=True)
