"""One ONNX operator, run by ONNX Runtime with no copy or allocation."""

from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import nqk
from benchmarks.case import Call

_OPSET, _IR_VERSION = 21, 10


def element_type(array: np.ndarray) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def bound_operator(
    operator: str, x: np.ndarray, out: np.ndarray, *constants: np.ndarray, **attributes: Any
) -> Call:
    """A call that reads `x` and writes `out` in place, through IO binding."""
    initializers = [numpy_helper.from_array(c, f"constant{i}") for i, c in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *(c.name for c in initializers)], ["y"], **attributes)],
        operator,
        [helper.make_tensor_value_info("x", element_type(x), x.shape)],
        [helper.make_tensor_value_info("y", element_type(out), out.shape)],
        initializers,
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = nqk.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()

    for bind, name, array in ((binding.bind_input, "x", x), (binding.bind_output, "y", out)):
        bind(name, "cpu", 0, element_type(array), array.shape, array.ctypes.data)

    # The binding holds bare addresses, so the call keeps both arrays alive.
    def run(arrays: tuple[np.ndarray, np.ndarray] = (x, out)) -> np.ndarray:
        session.run_with_iobinding(binding)
        return arrays[1]

    return run
