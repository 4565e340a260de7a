"""NVIDIA ModelOpt's folding of QuantizeLinear nodes."""

from functools import wraps
from types import ModuleType
from typing import Any

from nqk.compat._libraries import Hook, Library


def _replacements(qdq_utils: ModuleType) -> dict[str, object]:
    @wraps(qdq_utils.qdq_to_dq)
    def qdq_to_dq(onnx_model: Any) -> Any:
        from nqk.compat import onnx

        onnx.qdq_to_dq(onnx_model)
        # ModelOpt's function ends with this, and its exporters count on it.
        qdq_utils.remove_redundant_cast_nodes(onnx_model.graph)
        return onnx_model

    return {"qdq_to_dq": qdq_to_dq}


LIBRARY = Library(
    distribution="nvidia-modelopt",
    versions="0.49",
    hooks=(
        Hook(
            module="modelopt.onnx.quantization.qdq_utils",
            signatures={"qdq_to_dq": ("onnx_model",), "remove_redundant_cast_nodes": ("graph",)},
            replacements=_replacements,
        ),
    ),
)
