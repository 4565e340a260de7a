"""Quantizes a loaded ONNX model, and stands in for NVIDIA ModelOpt's `qdq_to_dq`.

It needs the onnx package alone.
"""

from collections.abc import Iterable as _Iterable
from dataclasses import replace as _replace

import nqk as _nqk
from nqk._containers.onnx.options import OnnxOptions as _OnnxOptions
from nqk._formats import NBITS_BLOCKS as _BLOCKS
from nqk._model.options import as_names as _as_names
from nqk._model.selection import Selection as _Selection
from nqk._storage import DEFAULT_BLOCK as _DEFAULT_BLOCK
from nqk.compat import _libraries

_libraries.import_library("onnx", "onnx")

import onnx as _onnx  # noqa: E402

from nqk._containers.onnx import forms as _forms  # noqa: E402
from nqk._containers.onnx import graph as _onnx_graph  # noqa: E402
from nqk._containers.onnx import operators as _operators  # noqa: E402
from nqk._containers.onnx import rewrite as _onnx_rewrite  # noqa: E402
from nqk._containers.onnx import weights as _weights  # noqa: E402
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
    float_activations: bool = False,
    exclude: str | _Iterable[str] = (),
) -> _onnx.ModelProto:
    """Turn each MatMul or Gemm with a constant weight into ONNX Runtime's MatMulNBits, in place.

    `format` is int4 or int8, in blocks of 32 unless it or `block` says otherwise. `search_scales`
    takes longer, for less error. `float_activations` keeps the inputs from being rounded to 8 bits.
    `exclude` holds patterns of weights or nodes to leave alone. Returns the model, which an
    error leaves as it was.

    >>> model = quantize_matmuls(onnx.load("model.onnx"), "int4:32")
    >>> [node.op_type for node in model.graph.node]
    ['MatMulNBits']
    """
    if not isinstance(model, _onnx.ModelProto):
        raise TypeError(f"model must be an onnx.ModelProto, not {type(model).__name__}")
    options = _OnnxOptions(
        block=block,
        symmetric=symmetric or None,
        search_scales=search_scales,
        float_activations=float_activations,
    )
    scheme = _forms.Scheme.parse(str(format), options, _onnx_graph.standard_opset(model))
    if (bits := scheme.bits or 16) > 8 or (size := scheme.block or _DEFAULT_BLOCK) not in _BLOCKS:
        raise ValueError(f"MatMulNBits takes int4 or int8, in blocks of one of {_BLOCKS}")
    scheme = _replace(scheme, block=size)
    root, selection = _onnx_graph.Scope(model.graph), _Selection((), _as_names(exclude, "exclude"))
    found = [w for w in _weights.find_weights(root) if any(u.role == "product" for u in w.uses)]
    selection.check([name for weight in found for name in (*weight.node_names, weight.name)])
    reasons = {weight: _reason_to_keep(weight, selection) for weight in found}
    if not (weights := [weight for weight, reason in reasons.items() if not reason]):
        causes = "; ".join(f"{weight.name}: {reason}" for weight, reason in reasons.items())
        raise ValueError(
            f"no weight can be quantized: {causes or 'no MatMul has a constant one':.300}"
        )
    targets = [_operators.Target([weight], scheme.form([weight], bits, size)) for weight in weights]
    packed = []
    for (weight,), form in targets:
        values = _onnx_graph.array_of(weight.tensor)
        try:
            q = form.storage.quantize(values.T if weight.is_transposed else values)
        except _nqk.QuantizationError as error:
            name = "the transpose of " * weight.is_transposed + weight.name
            raise _nqk.QuantizationError(f"{name}: {error}") from None
        packed.append(form.arrays(q))
    added = _operators.use_quantized(model, root, targets, scheme)
    for parts, arrays in zip(added, packed, strict=True):
        for tensor, array in zip(parts, arrays, strict=True):
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].raw_data = array.tobytes()
    return model


def _reason_to_keep(weight: _weights.Weight, selection: _Selection) -> str | None:
    if reason := selection.reason_to_keep(weight.name, *weight.node_names) or weight.obstacle:
        return reason
    if not weight.is_direct or any(use.role != "product" for use in weight.uses):
        return weight.doubt or "not read by MatMul and Gemm alone"
    if any(use.type not in (_forms.FLOAT, _forms.FLOAT16) for use in weight.uses):
        return "neither float32 nor float16, which MatMulNBits needs on a CPU"
    return "narrower than a block" if weight.shape[1] < _BLOCKS[0] else None
