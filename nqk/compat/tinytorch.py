"""TinyTorch's int8 quantization, for any tensor class or plain arrays. See docs/drop-ins.md."""

import sys
from typing import Any

import numpy as np

from nqk._api.arrays import Array as _Array
from nqk._api.arrays import as_array as _as_array
from nqk.compat import _tinytorch

__all__ = ["dequantize_int8", "quantize_int8"]


def _is_wrapped(tensor: object) -> bool:
    # An array has a `data` too: its buffer.
    return not isinstance(tensor, np.ndarray | np.generic) and hasattr(tensor, "data")


def _values(tensor: Any) -> _Array:
    return _as_array(tensor.data if _is_wrapped(tensor) else tensor)


def _like(tensor: Any, values: _Array) -> Any:
    if not _is_wrapped(tensor):
        return values
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        # Parameter() takes no array, and Tensor() reads a scalar as a length.
        return torch.from_numpy(values).float()
    try:
        return type(tensor)(values)
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"cannot make a {type(tensor).__name__} from an array; pass the tensor's .data"
        ) from error


def quantize_int8(tensor: Any) -> tuple[Any, float, int]:
    """The int8 codes, in `tensor`'s class, with the scale and zero point of the whole tensor.

    >>> quantize_int8(np.float32([0, 1, 255]))
    (array([-128, -127,  127], dtype=int8), 1.0, -128)
    """
    codes, scale, zero_point = _tinytorch.quantize(_values(tensor))
    return _like(tensor, codes), scale, zero_point


def dequantize_int8(q_tensor: Any, scale: float, zero_point: int) -> Any:
    """`(q_tensor - zero_point) * scale` as float32, in `q_tensor`'s class.

    >>> dequantize_int8(np.int8([-128, 127]), 1.0, -128).tolist()
    [0.0, 255.0]
    """
    return _like(q_tensor, _tinytorch.dequantize(_values(q_tensor), scale, zero_point))
