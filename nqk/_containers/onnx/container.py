"""Plans an ONNX output, in which MatMulNBits takes the place of MatMul."""

from dataclasses import replace
from pathlib import Path

from nqk._containers.onnx.matmuls import Weight, nbits_storage
from nqk._containers.onnx.model import OnnxModel, TransposedWeight
from nqk._containers.onnx.writer import lay_out
from nqk._errors import OptionError
from nqk._model.plan import EXCLUDED, Plan, Request, Step, check_some_quantized, targets_of
from nqk._model.tensors import StoredTensor
from nqk._patterns import matches
from nqk._storage import Storage


def plan_onnx(model: OnnxModel, request: Request) -> Plan:
    request.refuse_gguf_options()
    if request.calibration or request.include:
        raise OptionError(
            f"{'--include' if request.include else '--calibrate'} does not apply to ONNX"
        )
    try:
        storage = nbits_storage(
            request.format, request.block, bool(request.symmetric), request.search_scales
        )
    except ValueError as error:
        raise OptionError(str(error)) from None
    nodes = [node.name for weight in model.weights.values() for node in weight.nodes if node.name]
    request.check_patterns([*(tensor.name for tensor in model.tensors), *nodes])
    steps = [_step(t, model.weights.get(t.name), storage, request) for t in model.tensors]
    check_some_quantized(steps)
    name = Path(request.destination).name
    blueprint = lay_out(model, name, storage, list(targets_of(steps)))
    notes = [
        f"The weights are in {data}, which must stay beside it." for data in blueprint.shards[1:]
    ]
    return Plan(model, str(storage), steps, blueprint, notes)


def _step(tensor: StoredTensor, weight: Weight | None, storage: Storage, request: Request) -> Step:
    """Exporters number their weights, so a pattern may also match a node's name."""
    names = tensor.name, *(node.name for node in (weight.nodes if weight else ()))
    if any(matches(name, request.exclude) for name in names):
        reason: str | None = EXCLUDED
    else:
        reason = weight.reason_to_keep(storage.block or 1) if weight else "not a MatMul's weight"
    if reason is None:
        return Step(tensor, replace(storage, scale_dtype=tensor.type.label))
    stored = tensor.stored if isinstance(tensor, TransposedWeight) else tensor
    if stored.size == 1:  # A graph may fill with NaN on purpose, so this is not read as a number.
        stored = replace(stored, type=replace(stored.type, dtype=None))
    return Step(stored, None, reason, allows_infinity=True)
