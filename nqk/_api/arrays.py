"""The boundary: users' arrays in, and flat, native, aligned arrays for the kernels."""

import math
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from nqk._api.dlpack import from_dlpack
from nqk._api.reorder import copy_bits
from nqk._formats import E8M0, FORMATS, MinifloatFormat

Array = npt.NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
FLOATS = (FLOAT32, BFLOAT16, FLOAT16, FLOAT64)
MINIFLOATS = {row.dtype: row for row in FORMATS.values() if isinstance(row, MinifloatFormat)}

# How the kernels see the types that Numba lacks.
_STAND_INS: dict[Any, np.dtype[Any]] = {BFLOAT16: np.dtype(np.uint16), FLOAT16: np.dtype(np.int16)}
_STAND_INS |= dict.fromkeys((*MINIFLOATS, E8M0), np.dtype(np.uint8))
_NARROW_INTEGERS: dict[np.dtype[Any], type] = {
    np.dtype(getattr(ml_dtypes, f"{sign}int{bits}")): np.uint8 if sign else np.int8
    for sign in ("", "u")
    for bits in (2, 4)
}
_SEARCH_STEP = 1 << 20


def _from_torch(tensor: Any, torch: Any) -> Array:
    if tensor.device.type != "cpu":
        advice = "load its values first" if tensor.is_meta else "move it with .cpu()"
        raise ValueError(f"the tensor is on {tensor.device}; {advice}")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    extension_type = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if extension_type is None:
        return np.asarray(tensor.numpy())
    bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
    return np.asarray(bits.numpy().view(extension_type))


def as_array(value: object) -> Array:
    """Anything array-like as a plain array, sharing its memory where it can."""
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(value, torch)
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError("a masked array's hidden values would count as data; use .filled()")
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic):
        return from_dlpack(value)
    return np.asarray(value)


def as_tensor(array: Any, torch: Any) -> Any:
    """The same memory, for torch. It has no 4- or 6-bit floats, so those become their bits."""
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype not in _STAND_INS:
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(np.int16 if array.itemsize == 2 else np.uint8))
    return bits.view(getattr(torch, array.dtype.name, torch.uint8))


def is_clean(array: Array) -> bool:
    """Whether a kernel can work on it where it lies."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def clean(array: Array) -> Array:
    """`array` itself, or a copy if it is strided, unaligned or in the other byte order."""
    dtype = array.dtype
    if not is_clean(array):
        array, given = np.empty(array.shape, native(dtype)), array
        copy_bits(array, given)
    return array if dtype.metadata is None else array.view(dtype.type)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_plain_python(value: object) -> bool:
    """Whether `value` is a Python number or sequence, with no dtype of its own."""
    return type(value) in (int, float, list, tuple, range)


def as_array_once(value: Any) -> Any:
    """Spares each later check a conversion. Python's numbers stay, having no type of their own."""
    if type(value) is np.ndarray or value is None or is_plain_python(value):
        return value
    return as_array(value)


def floats_in_any_order(value: object, name: str) -> Array:
    """An array of one of the four float types, where it lies. Python's numbers are float64."""
    array = as_array(value)
    if array.dtype.kind in "iu" and is_plain_python(value):
        return array.astype(FLOAT64)
    if (dtype := native(array.dtype)) not in FLOATS:
        if dtype.kind in "OSU" and not (isinstance(value, np.ndarray) or is_plain_python(value)):
            raise TypeError(
                f"{name} must be an array of floats, not {type(value).__name__};"
                " pass one tensor at a time, or a model's file to nqk.quantize_file"
            )
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {dtype}")
    return array


def as_floats(value: object, name: str) -> Array:
    """The same, made clean."""
    return clean(floats_in_any_order(value, name))


def as_integers(value: object, name: str) -> Array:
    """A clean array of one of NumPy's own integer types."""
    array = clean(as_array(value))
    if array.dtype.kind in "iu":
        return array
    if array.dtype in _NARROW_INTEGERS:
        return array.astype(_NARROW_INTEGERS[array.dtype])
    if not array.size and is_plain_python(value):
        return array.astype(np.int64)
    raise TypeError(f"{name} must hold integers, not {array.dtype}")


def as_bytes(data: object) -> Array:
    """A clean uint8 array."""
    if isinstance(data, bytes | bytearray):
        return np.frombuffer(data, np.uint8)
    if isinstance(data, list | tuple):
        integers = as_integers(data, "data")
        if (index := first_index(integers, lambda piece: piece >> 8 != 0)) is not None:
            raise ValueError(f"data is {integers[index]} at index {index}; a byte holds 0..255")
        return integers.astype(np.uint8)
    array = clean(as_array(data))
    if array.dtype != np.uint8:
        raise TypeError(f"data must be bytes or uint8, not {array.dtype}; use .view(np.uint8)")
    return array


def working_type(floats: Array) -> np.dtype[Any]:
    """The type that arithmetic on this array runs in."""
    return FLOAT64 if floats.dtype == FLOAT64 else FLOAT32


def target(array: Array) -> Array:
    """A clean array as a kernel's output."""
    stand_in = _STAND_INS.get(array.dtype)
    return array.ravel() if stand_in is None else array.ravel().view(stand_in)


def source(array: Array) -> Array:
    """A clean array as a kernel's input. It is always read-only, so one kernel serves both."""
    flat = target(array)
    flat.setflags(False)  # type: ignore[call-arg]  # `write`, which is slower by name
    return flat


def first_index(array: Array, test: Callable[[Array], Array]) -> tuple[int, ...] | None:
    """Where `test` first holds. It sees a piece at a time, so little memory is needed."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _SEARCH_STEP):
        with np.errstate(all="ignore"):
            found = np.flatnonzero(test(flat[start : start + _SEARCH_STEP]))
        if found.size:
            return tuple(map(int, np.unravel_index(start + int(found[0]), array.shape)))
    return None


def aligned_floats(*shape: int) -> Array:
    """Zeroed float32 scratch that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    room = np.zeros(size + 16, np.float32)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + size].reshape(shape)
