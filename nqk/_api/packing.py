"""`nqk.pack_bits` and `nqk.unpack_bits`."""

import numpy as np
from numpy.typing import ArrayLike

from nqk._api.arrays import (
    MINIFLOATS,
    Array,
    as_array,
    as_bytes,
    as_integers,
    is_plain_python,
    source,
)
from nqk._api.parameters import check_range
from nqk._errors import whole_number
from nqk._kernels.packing import CODES_IN_A_STEP, packer, unpacker
from nqk._runtime.parallel import parallel_for


def _checked_bits(bits: int) -> int:
    bits = whole_number(bits, "bits")
    if not (1 <= bits <= 8 or bits == 16):
        raise ValueError(f"bits must be 1 to 8, or 16, not {bits}")
    return bits


def pack_bits(codes: ArrayLike, bits: int) -> Array:
    """Pack integers or minifloats, in C order and low bits first, into a flat uint8 array.

    The codes must all fit `bits` bits, either signed or unsigned. The last byte is padded with 0.

    >>> nqk.pack_bits([1, 2, 3], 4).tobytes().hex(" ")
    '21 03'
    """
    if not is_plain_python(codes) and as_array(codes).dtype in MINIFLOATS:
        codes = as_array(codes).view(np.uint8)
    bits, integers = _checked_bits(bits), as_integers(codes, "codes")
    if integers.dtype.kind == "i" and integers.size and integers.min() < 0:
        check_range(integers, "codes", -(1 << bits - 1), (1 << bits - 1) - 1, f"int{bits}")
    else:
        check_range(integers, "codes", 0, (1 << bits) - 1, f"uint{bits}")
    if bits == 16:
        return integers.astype("<u2").reshape(-1).view(np.uint8)
    low_bytes = integers.view(np.uint8) if integers.itemsize == 1 else integers.astype(np.uint8)
    return pack_low_bits(low_bytes, bits)


def pack_low_bits(codes: Array, bits: int) -> Array:
    """For clean bytes that are known to fit."""
    data = np.empty(-(-codes.size * bits // 8), np.uint8)
    parallel_for(packer(bits), codes.size, source(codes), data, multiple=CODES_IN_A_STEP)
    return data


def unpack_bits(data: ArrayLike | bytes, bits: int, *, count: int, signed: bool = False) -> Array:
    """The first `count` codes of what `pack_bits` wrote, as a flat array of 8 or 16 bits each.

    >>> nqk.unpack_bits(bytes.fromhex("21 0f"), 4, count=3, signed=True).tolist()
    [1, 2, -1]
    """
    bits, count, packed = _checked_bits(bits), whole_number(count, "count"), source(as_bytes(data))
    most = packed.size * 8 // bits
    if not 0 <= count <= most:
        raise ValueError(
            f"count is {count}; {packed.size} bytes hold from 0 to {most} codes of {bits} bits"
        )
    if bits == 16:
        return packed[: 2 * count].view("<u2").astype(np.int16 if signed else np.uint16)
    codes, sign_bit = np.empty(count, np.uint8), bool(signed) << bits - 1
    parallel_for(unpacker(bits), count, packed, codes, sign_bit, multiple=CODES_IN_A_STEP)
    return codes.view(np.int8) if signed else codes
