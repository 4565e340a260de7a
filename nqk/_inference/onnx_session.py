"""An ONNX model in ONNX Runtime, on the CPU. This file needs no torch."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import nqk
from nqk._containers.onnx_folders.model import Export
from nqk._errors import EXPORT_AGAIN, CheckpointError, cannot_run_error

_ONLY_FATAL = 4


class Session:
    """It times each run."""

    def __init__(self, name: str, export: Export) -> None:
        self.name, self._seconds = name, list[float]()
        options, path = onnxruntime.SessionOptions(), export.only_graph().path
        options.intra_op_num_threads = nqk.get_num_threads()
        options.log_severity_level = _ONLY_FATAL
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no other class.
            raise self._failure(
                "does not load", error, f"upgrade that, or {EXPORT_AGAIN}"
            ) from None
        self.inputs = {given.name: given for given in self._session.get_inputs()}
        self.outputs = [output.name for output in self._session.get_outputs()]

    def _failure(self, what: str, error: Exception, advice: str) -> CheckpointError:
        cause = " ".join(str(error).split())
        return CheckpointError(f"{self.name} {what} in ONNX Runtime: {cause:.600}; {advice}")

    def dtype_of(self, name: str) -> np.dtype[Any]:
        """The type of an input, which must be a tensor."""
        kind = self.inputs[name].type.removeprefix("tensor(").removesuffix(")").upper()
        if kind not in TensorProto.DataType.keys():  # noqa: SIM118 (it is no mapping)
            raise cannot_run_error(f"{self.name}: its input {name} is not a tensor")
        return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(kind))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        start = time.perf_counter()
        try:
            outputs = self._session.run(None, inputs)
        except Exception as error:
            raise self._failure(
                "fails on this input", error, "check the input's shapes and values"
            ) from None
        self._seconds.append(time.perf_counter() - start)
        return dict(zip(self.outputs, outputs, strict=True))

    def seconds(self) -> float:
        """The median time of a run. The first, which allocates, does not count."""
        return statistics.median(self._seconds[1:])
