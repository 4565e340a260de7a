"""Reading arrays through DLPack, with the float types that NumPy itself refuses."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

_CPU, _PINNED = 1, (3, 11)  # device types; CUDA and ROCm pin the CPU's memory
_UNSIGNED = 1
_EXTENSION_TYPES = {
    4: ml_dtypes.bfloat16,
    10: ml_dtypes.float8_e4m3fn,
    11: ml_dtypes.float8_e4m3fnuz,
    12: ml_dtypes.float8_e5m2,
    13: ml_dtypes.float8_e5m2fnuz,
    14: ml_dtypes.float8_e8m0fnu,
}
"""By DLPack's type code."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _AsBits:
    """Exports an array, and labels the types that NumPy lacks as unsigned integers."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.dtype: type | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        address = _capsule_address(capsule, name := _capsule_name(capsule))
        is_versioned = name == b"dltensor_versioned"
        tensor = (
            _Versioned.from_address(address).tensor
            if is_versioned
            else _Tensor.from_address(address)
        )
        if tensor.code in _EXTENSION_TYPES:
            self.dtype, tensor.code = _EXTENSION_TYPES[tensor.code], _UNSIGNED
        return capsule


def from_dlpack(value: Any) -> npt.NDArray[Any]:
    """The same memory. An array that cannot share it is left to NumPy's other protocols."""
    try:
        device = value.__dlpack_device__()[0] if hasattr(value, "__dlpack_device__") else _CPU
        if device not in (_CPU, *_PINNED):
            raise ValueError(f"the array is on DLPack's device type {device}; move it to the CPU")
        exported: Any = _AsBits(value)
        array = np.from_dlpack(exported)
    except Exception:  # Each library has its own class for this.
        if (array := np.asarray(value)).dtype == object:
            raise
        return array
    return array if exported.dtype is None else array.view(exported.dtype)
