"""A drop-in for `qdq_to_dq` of NVIDIA ModelOpt. It needs the onnx package alone."""

from nqk.compat import _hosts

_hosts.import_host("onnx", "onnx")

import onnx as _onnx  # noqa: E402

from nqk.compat._onnx import codes as _onnx_codes  # noqa: E402
from nqk.compat._onnx import graph as _onnx_graph  # noqa: E402
from nqk.compat._onnx import rewrite as _onnx_rewrite  # noqa: E402

__all__ = ["qdq_to_dq"]

# Before this version of the format, every initializer is also an input.
_FIRST_IR_WITH_CONSTANTS = 4


def qdq_to_dq(onnx_model: _onnx.ModelProto) -> _onnx.ModelProto:
    """Fold each QuantizeLinear of a constant into a quantized initializer, and return the model.

    The model is changed in place. A node that cannot be folded raises `RuntimeError`, and leaves
    the whole model as it was.
    """
    if not isinstance(onnx_model, _onnx.ModelProto):
        raise ValueError(f"onnx_model must be an onnx.ModelProto, not {type(onnx_model).__name__}")
    if not onnx_model.graph.node:
        raise ValueError("the model's graph is empty")
    if 0 < onnx_model.ir_version < _FIRST_IR_WITH_CONSTANTS:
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
