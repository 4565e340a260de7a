"""The output of one QuantizeLinear node, where it is the same on every run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

import nqk
from nqk._containers.onnx.graph import STANDARD_DOMAINS, Scope, array_of, attributes_of, constant_of

# ONNX Runtime's own QuantizeLinear brought 4- and 16-bit codes to older operator sets.
_DOMAINS = (*STANDARD_DOMAINS, "com.microsoft")
_FIRST_OPSET_WITH_PRECISION = 23
_PRECISIONS: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
}
_LEAST_FLOAT32 = np.uint32(1).view(np.float32)


def is_quantize(node: NodeProto) -> bool:
    return node.op_type == "QuantizeLinear" and node.domain in _DOMAINS


def _code_type(declared: int, zero_point: TensorProto | None) -> np.dtype[Any]:
    if declared and zero_point and declared != zero_point.data_type:
        names = map(TensorProto.DataType.Name, (declared, zero_point.data_type))
        raise ValueError("output_dtype is {}, but the zero point is {}".format(*names))
    code_type = zero_point.data_type if zero_point else declared or TensorProto.UINT8
    return np.dtype(helper.tensor_dtype_to_np_dtype(code_type))


def _precision(node: NodeProto, scale: TensorProto, opset: int) -> str | None:
    """The type that the division is done in, or None if it is not one of `_PRECISIONS`."""
    if node.domain not in STANDARD_DOMAINS or opset < _FIRST_OPSET_WITH_PRECISION:
        return "float32"  # The specification is silent, and this is ONNX Runtime's choice.
    declared = attributes_of(node).get("precision")
    if not declared and scale.data_type == TensorProto.FLOAT8E8M0:
        return "float32"
    return _PRECISIONS.get(declared or scale.data_type)


def _rounded(values: NDArray[Any], precision: str) -> NDArray[np.float32]:
    return nqk.cast(nqk.cast(values.astype(np.float32, copy=False), precision), "float32")


def _divisors(scale: TensorProto, precision: str) -> NDArray[np.float32]:
    """A pruned channel may have a scale of 0. Its zeros then get the zero point, and not 0 / 0."""
    scales = _rounded(array_of(scale), precision)
    return np.where(scales == 0, _LEAST_FLOAT32, scales)


def _quotients(
    weight: NDArray[Any], scales: NDArray[np.float32], precision: str, blocks: dict[str, Any]
) -> NDArray[Any]:
    """Divides 16-bit operands in float32, where rounding twice cannot change the result."""
    spread = nqk.dequantize_linear(np.ones(weight.shape, np.int8), scales, **blocks)
    with np.errstate(all="ignore"):
        return nqk.cast(np.divide(_rounded(weight, precision), spread, out=spread), precision)


def folded_codes(node: NodeProto, scope: Scope, opset: int) -> TensorProto | None:
    """The codes that a QuantizeLinear of constants gives, or None if the node has to stay."""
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
    if (precision := _precision(node, scale, opset)) is None:
        return None
    options = attributes_of(node)
    dtype = _code_type(options.get("output_dtype", 0), zero_point)
    blocks = {"axis": options.get("axis", 1), "block_size": options.get("block_size", 0)}
    values, scales = array_of(weight), _divisors(scale, precision)
    if precision != "float32":
        values, scales = _quotients(values, scales, precision, blocks), np.ones_like(scales)
    codes = nqk.quantize_linear(
        values,
        scales,
        array_of(zero_point) if zero_point else None,
        format=dtype.name,
        saturate=bool(options.get("saturate", 1)),
        **blocks,
    )
    return numpy_helper.from_array(codes.astype(dtype, copy=False), node.output[0])
