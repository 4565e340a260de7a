"""`nqk.pack_bits` and `nqk.unpack_bits`."""

import numpy as np
from numpy.typing import ArrayLike

from nqk._api.arrays import (
    MINIFLOATS,
    Array,
    as_array,
    as_bytes,
    as_integers,
    clean,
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
    """Pack integers, booleans or minifloats, in C order and low bits first, into flat uint8.

    The codes must all fit `bits` bits, either signed or unsigned. The last byte is padded with 0.

    >>> nqk.pack_bits([1, 2, 3], 4).tobytes().hex(" ")
    '21 03'
    """
    bits, given = _checked_bits(bits), as_array(codes)
    if given.dtype in MINIFLOATS:
        given = given.view(np.uint8)
    is_boolean, is_empty_list = given.dtype == bool, not given.size and is_plain_python(codes)
    integers = (
        clean(given) if is_boolean else as_integers(codes if is_empty_list else given, "codes")
    )
    if integers.itemsize == 1 and bits < 16:
        data, unsigned_bits, signed_bits = _packed(integers.view(np.uint8), bits)
        is_signed_and_fits = integers.dtype.kind == "i" and signed_bits <= bits
        if is_signed_and_fits or unsigned_bits <= (1 if is_boolean else bits):
            return data
    # Wider codes; those that are to be refused; and booleans whose bytes are not 0 and 1.
    if integers.dtype.kind == "i" and integers.size and integers.min() < 0:
        check_range(integers, "codes", -(1 << bits - 1), (1 << bits - 1) - 1, f"int{bits}")
    elif not is_boolean:
        check_range(integers, "codes", 0, (1 << bits) - 1, f"uint{bits}")
    if bits == 16:
        return integers.astype("<u2").reshape(-1).view(np.uint8)
    return pack_low_bits(integers.astype(np.uint8), bits)


def _packed(codes: Array, bits: int) -> tuple[Array, int, int]:
    """The data, and the bits that the codes need as unsigned and, if over `bits`, as signed."""
    data = np.empty(-(-codes.size * bits // 8), np.uint8)
    tops = parallel_for(packer(bits), codes.size, source(codes), data, multiple=CODES_IN_A_STEP)
    unsigned, signed = map(max, zip((0, 0), *tops, strict=True))
    return data, unsigned.bit_length(), signed.bit_length()


def pack_low_bits(codes: Array, bits: int) -> Array:
    """For clean bytes that are known to fit."""
    return _packed(codes, bits)[0]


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
