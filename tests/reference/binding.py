"""NumPy arrays, dtypes and names as the arguments that reference_c/ takes."""

import ml_dtypes
import numpy as np

from devtools.c_library import load
from tests import ROOT

ffi, lib = load(ROOT / "reference_c")
NF4 = lib.ref_nf4()


class Refused(Exception):
    """The reference found that the data cannot be quantized; the message is its status."""


def check(status):
    if status == lib.REF_NO_MEMORY:
        raise MemoryError
    if status != lib.REF_OK:
        raise Refused(ffi.string(ffi.cast("ref_status", status)))


def dense(array, dtype=None):
    """An aligned array in C order and native byte order."""
    array = np.asarray(array)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.require(array, native if dtype is None else dtype, "CA")


def pointer(array, element="char"):
    """The memory of a dense array, which the pointer keeps alive; NULL for None."""
    if array is None:
        return ffi.NULL
    assert array.flags.c_contiguous
    assert element == "char" or array.itemsize == ffi.sizeof(element)
    return ffi.from_buffer(f"{element}[]", array.reshape(-1).view(np.uint8))


def float_format(dtype):
    info = ml_dtypes.finfo(dtype)
    return ffi.new("ref_float *", [info.nexp, info.nmant, 1 - info.minexp])


def rounding_mode(name):
    return getattr(lib, f"REF_{name.upper()}")


def code_format(name, symmetric=False):
    """The C record of a name such as "uint4", and the dtype that holds its codes."""
    if name == "nf4":
        return ffi.new("ref_codes *", [4, True, True, NF4]), np.dtype(np.uint8)
    kind, bits = name.split("int")
    dtype = np.dtype(f"{kind}int{8 if int(bits) <= 8 else 16}")
    return ffi.new("ref_codes *", [int(bits), kind == "", symmetric]), dtype


class Layout:
    """A shape cut into blocks, from any spelling of `block` that nqk.quantize takes."""

    def __init__(self, shape, block):
        if block is None:
            block = (-1,) * len(shape)
        elif not isinstance(block, tuple):
            block = (*[1] * len(shape), block)[1:]
        axes = list(zip(shape, block, strict=True))
        self.block = tuple(max(1, n if size == -1 else min(size, n)) for n, size in axes)
        self.grid = tuple(-(-n // size) for n, size in zip(shape, self.block, strict=True))
        self._arrays = ffi.new("int64_t[]", shape), ffi.new("int64_t[]", self.block)
        self.record = ffi.new("ref_layout *", [len(shape), *self._arrays])
