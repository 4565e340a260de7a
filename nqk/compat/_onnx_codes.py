"""The output of one QuantizeLinear node, where it is the same on every run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

import nqk
from nqk.compat._onnx_graph import STANDARD_DOMAINS, Scope, array_of, attributes_of, constant_of

# ONNX Runtime's own QuantizeLinear brought 4- and 16-bit codes to older operator sets.
_DOMAINS = (*STANDARD_DOMAINS, "com.microsoft")
_LEAST_FLOAT32 = np.uint32(1).view(np.float32)


def is_quantize(node: NodeProto) -> bool:
    return node.op_type == "QuantizeLinear" and node.domain in _DOMAINS


def _code_type(declared: int, zero_point: TensorProto | None) -> np.dtype[Any]:
    if declared and zero_point and declared != zero_point.data_type:
        names = map(TensorProto.DataType.Name, (declared, zero_point.data_type))
        raise ValueError("output_dtype is {}, but the zero point is {}".format(*names))
    code_type = zero_point.data_type if zero_point else declared or TensorProto.UINT8
    return np.dtype(helper.tensor_dtype_to_np_dtype(code_type))


def _divisors(scale: TensorProto) -> NDArray[np.float32]:
    """A pruned channel may have a scale of 0. Its zeros then get the zero point, and not 0 / 0."""
    scales = array_of(scale).astype(np.float32)
    return np.where(scales == 0, _LEAST_FLOAT32, scales)


def folded_codes(node: NodeProto, scope: Scope) -> TensorProto | None:
    """None if the node has to stay."""
    if len(node.input) < 2 or not all(node.input[:2]) or len(node.output) != 1:
        raise ValueError("QuantizeLinear needs a tensor, a scale and one output")
    inputs = []
    for name in filter(None, node.input):
        if (value := scope.find(name)) is None:
            raise ValueError(f"nothing in the graph is named {name!r}")
        if (constant := constant_of(value)) is None:
            return None
        inputs.append(constant)
    weight, scale, zero_point = inputs if len(inputs) > 2 else (*inputs, None)
    assert weight and scale
    options = attributes_of(node)
    divides_in_float32 = options.get("precision", 0) in (0, TensorProto.FLOAT)
    if not divides_in_float32 or scale.data_type == TensorProto.INT32:
        return None
    dtype = _code_type(options.get("output_dtype", 0), zero_point)
    codes = nqk.quantize_linear(
        array_of(weight),
        _divisors(scale),
        array_of(zero_point) if zero_point else None,
        format=dtype.name,
        axis=options.get("axis", 1),
        block_size=options.get("block_size", 0),
        saturate=bool(options.get("saturate", 1)),
    )
    return numpy_helper.from_array(codes.astype(dtype, copy=False), node.output[0])
