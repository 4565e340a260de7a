"""Quantizes a loaded ONNX model, and stands in for NVIDIA ModelOpt's `qdq_to_dq`.

It needs the onnx package alone.
"""

from collections.abc import Iterable as _Iterable
from dataclasses import replace as _replace

import nqk as _nqk
from nqk._api.host_layouts import matmul_nbits as _matmul_nbits
from nqk._model.options import as_names as _as_names
from nqk._model.selection import Selection as _Selection
from nqk.compat import _libraries

_libraries.import_library("onnx", "onnx")

import onnx as _onnx  # noqa: E402

from nqk._containers.onnx import graph as _onnx_graph  # noqa: E402
from nqk._containers.onnx import matmuls as _matmuls  # noqa: E402
from nqk._containers.onnx import rewrite as _onnx_rewrite  # noqa: E402
from nqk.compat._onnx import codes as _onnx_codes  # noqa: E402

__all__ = ["qdq_to_dq", "quantize_matmuls"]


def qdq_to_dq(onnx_model: _onnx.ModelProto) -> _onnx.ModelProto:
    """Fold each QuantizeLinear of a constant into a quantized initializer, and return the model.

    The model is changed in place. A node that cannot be folded raises `RuntimeError`, and leaves
    the whole model as it was.

    >>> model = qdq_to_dq(onnx.load("qdq.onnx"))
    >>> [node.op_type for node in model.graph.node]
    ['DequantizeLinear']
    """
    if not isinstance(onnx_model, _onnx.ModelProto):
        raise ValueError(f"onnx_model must be an onnx.ModelProto, not {type(onnx_model).__name__}")
    if not onnx_model.graph.node:
        raise ValueError("the model's graph is empty")
    if 0 < onnx_model.ir_version < _onnx_graph.FIRST_IR_WITH_CONSTANTS:
        return onnx_model
    opset = _onnx_graph.standard_opset(onnx_model)
    root, folds = _onnx_graph.Scope(onnx_model.graph), []
    for scope in root.walk():
        for node in filter(_onnx_codes.is_quantize, scope.nodes):
            try:
                codes = _onnx_codes.folded_codes(node, scope, opset)
            except (KeyError, TypeError, ValueError) as error:
                label = node.name or f"QuantizeLinear({', '.join(node.input)})"
                raise RuntimeError(f"cannot fold the node {label!r}: {error}") from error
            if codes is not None:
                folds.append(_onnx_rewrite.Fold(scope, node, codes))
    _onnx_rewrite.replace_nodes(root, folds)
    return onnx_model


def quantize_matmuls(
    model: _onnx.ModelProto,
    format: str = "int4",
    *,
    block: int | None = None,
    symmetric: bool = False,
    search_scales: bool = False,
    exclude: str | _Iterable[str] = (),
) -> _onnx.ModelProto:
    """Turn each MatMul with a constant weight into ONNX Runtime's MatMulNBits, in place.

    `format` is int4 or int8, in blocks of 32 unless it or `block` says otherwise. `search_scales`
    takes longer, for less error. `exclude` holds patterns of weights or nodes to leave alone.
    Returns the model, which an error leaves as it was.

    >>> model = quantize_matmuls(onnx.load("model.onnx"), "int4:32")
    >>> [node.op_type for node in model.graph.node]
    ['MatMulNBits']
    """
    if not isinstance(model, _onnx.ModelProto):
        raise TypeError(f"model must be an onnx.ModelProto, not {type(model).__name__}")
    storage = _matmuls.nbits_storage(format, block, symmetric, search_scales)
    root, size = _onnx_graph.Scope(model.graph), storage.block or 1
    selection, found = _Selection((), _as_names(exclude, "exclude")), [*_matmuls.find_weights(root)]
    selection.check([name for weight in found for name in (*weight.node_names, weight.name)])
    reasons = {weight: weight.reason_to_keep(weight.name, storage, selection) for weight in found}
    if not (weights := [weight for weight, reason in reasons.items() if not reason]):
        causes = "; ".join(f"{weight.name}: {reason}" for weight, reason in reasons.items())
        raise ValueError(
            f"no weight can be quantized: {causes or 'no MatMul has a constant one':.300}"
        )
    packed = []
    for weight in weights:
        values = _onnx_graph.array_of(weight.tensor)
        try:
            q = _replace(storage, scale_dtype=values.dtype.name).quantize(values.T)
        except _nqk.QuantizationError as error:
            raise _nqk.QuantizationError(f"the transpose of {weight.name}: {error}") from None
        assert isinstance(q, _nqk.AffineTensor)
        packed.append(_matmul_nbits(q, size, has_zero_points=storage.has_zero_points))
    for added, arrays in zip(
        _matmuls.use_nbits(model, root, weights, storage), packed, strict=True
    ):
        for tensor, array in zip(added, arrays.values(), strict=True):
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].raw_data = array.tobytes()
    return model
