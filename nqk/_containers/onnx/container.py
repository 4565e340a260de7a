"""ONNX as a container: MatMulNBits takes the place of each MatMul with a constant weight.

The onnx package is optional, so the other files of this folder are imported on first use.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from nqk._errors import MissingExtraError, OptionError, keyword
from nqk._model.container import Container
from nqk._model.options import GroupOptions
from nqk._model.plan import Plan, Step, check_some_quantized, targets_of
from nqk._model.request import Request
from nqk._model.tensors import StoredTensor

if TYPE_CHECKING:
    from nqk._containers.onnx.model import OnnxModel


class Onnx(Container):
    name, suffix, other_suffixes, options = "ONNX", ".onnx", None, GroupOptions
    formats = "int4 or int8."
    writes_folders = True
    model: "OnnxModel"

    @staticmethod
    def open(path: Path, fetch: Callable[[str], None] | None = None) -> "OnnxModel":
        if not find_spec("onnx"):
            raise MissingExtraError(
                'ONNX needs onnx; in nqk\'s folder, run `pip install ".[onnx]"`'
            )
        from nqk._containers.onnx.model import OnnxModel

        return OnnxModel(path, fetch)

    @classmethod
    def check_request(cls, request: Request) -> None:
        if request.is_calibrated or request.include:
            option = keyword("include" if request.include else "calibrate")
            raise OptionError(f"{option} does not apply to ONNX")

    def __init__(self, model: "OnnxModel", request: Request) -> None:
        from nqk._containers.onnx.matmuls import nbits_storage

        super().__init__(model, request)
        try:
            self._storage = nbits_storage(request.format, **vars(request.options))
        except ValueError as error:
            raise OptionError(str(error)) from None

    def names(self) -> list[str]:
        """All that a pattern may match."""
        nodes = [name for weight in self.model.weights.values() for name in weight.node_names]
        return [*(tensor.name for tensor in self.model.tensors), *nodes]

    def candidates(self) -> list[list[Step]]:
        self.request.selection.check(self.names())
        return [[self._step(tensor)] for tensor in self.model.tensors]

    def _step(self, tensor: StoredTensor) -> Step:
        weight, selection = self.model.weights.get(tensor.name), self.request.selection
        if weight:
            reason = weight.reason_to_keep(tensor.name, self._storage, selection)
        else:
            reason = selection.reason_to_keep(tensor.name) or "not a MatMul's weight"
        if reason is None:
            return Step(tensor, replace(self._storage, scale_dtype=tensor.type.label))
        stored = getattr(tensor, "stored", tensor)  # A copy is not transposed.
        if stored.size == 1:  # A graph may fill with NaN on purpose, so this is read as bytes.
            stored = replace(stored, type=replace(stored.type, dtype=None))
        return Step(stored, None, reason, allows_infinity=True)

    def lay_out(self, steps: Sequence[Step]) -> Plan:
        from nqk._containers.onnx.writer import lay_out

        if not self.request.is_folder:  # A folder's graphs are checked together.
            check_some_quantized(steps)
        path = Path(self.request.destination)
        # transformers.js looks for a folder's data under this name.
        data = path.name + ("_data" if self.request.is_folder else ".data")
        blueprint = lay_out(self.model, path, data, self._storage, list(targets_of(steps)))
        notes = [*self.model.notes]
        notes += (
            f"The weights are in {n}, which must stay beside it." for n in blueprint.shards[1:]
        )
        return Plan(self.model, str(self._storage), steps, blueprint, notes)
