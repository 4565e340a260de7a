"""Where each field's bits lie in a block's bytes. One table both packs and unpacks."""

from collections.abc import Iterable, Iterator

from nqk._kernels.blocks.fields import (
    FLAGS,
    INDICES,
    MINIMUM,
    SCALE,
    SUB_MINIMUMS,
    SUB_SCALES,
    TRIT_BYTES,
)
from nqk._runtime.bitfields import Move


def _field(row: int, low_bit: int, width: int, byte: int, bit: int = 0, flip: int = 0) -> Move:
    return Move(row, low_bit, *divmod(8 * byte + bit, 32), width, flip)


def _half(row: int, byte: int) -> Move:
    return _field(row, 0, 16, byte)


def _planes(
    byte: int, count: int, width: int, stride: int, low_bit: int = 0, first: int = 0, flip: int = 0
) -> Iterator[Move]:
    """`width` bits of `count` fields. Those that share a byte are `stride` fields apart."""
    for i in range(count):
        group, place = divmod(i, stride * 8 // width)
        plane, offset = divmod(place, stride)
        yield _field(first + i, low_bit, width, byte + group * stride + offset, plane * width, flip)


def _six_bit_pairs(byte: int) -> Iterator[Move]:
    """Eight scales and eight minimums in 12 bytes. The last four of each are split."""
    for kind, first in enumerate((SUB_SCALES, SUB_MINIMUMS)):
        for i in range(4):
            yield _field(first + i, 0, 6, byte + 4 * kind + i)
            yield _field(first + 4 + i, 4, 2, byte + 4 * kind + i, 6)
            yield _field(first + 4 + i, 0, 4, byte + 8 + i, 4 * kind)


def _signs_and_scales(byte: int, stride: int) -> Iterator[Move]:
    """For every 32 weights, four times seven signs and then a scale, in four bytes."""
    for i in range(8):
        yield from (_field(FLAGS + 4 * i + j, 0, 7, byte + stride * i, 7 * j) for j in range(4))
        yield _field(SUB_SCALES + i, 0, 4, byte + stride * i, 28)


def _in_words(moves: Iterable[Move]) -> Iterator[Move]:
    """Cuts each field that would span two 32-bit words."""
    for row, bit, word, place, width, _ in moves:
        yield Move(row, bit, word, place, low := min(width, 32 - place))
        yield from [Move(row, bit + low, word + 1, 0, width - low)] if low < width else []


_SCALE_AND_MINIMUM = _half(SCALE, 0), _half(MINIMUM, 2)
_SIGNED = 0x80  # turns a field that is offset by 128 into two's complement

Q4_0 = _half(SCALE, 0), *_planes(2, 32, 4, 16)
Q4_1 = *_SCALE_AND_MINIMUM, *_planes(4, 32, 4, 16)
Q5_0 = _half(SCALE, 0), *_planes(2, 32, 1, 1, low_bit=4), *_planes(6, 32, 4, 16)
Q5_1 = *_SCALE_AND_MINIMUM, *_planes(4, 32, 1, 1, low_bit=4), *_planes(8, 32, 4, 16)
Q8_0 = _half(SCALE, 0), *_planes(2, 32, 8, 1, flip=_SIGNED)
Q2_K = (
    *(_field(SUB_SCALES + i, 0, 4, i) for i in range(16)),
    *(_field(SUB_MINIMUMS + i, 0, 4, i, 4) for i in range(16)),
    *_planes(16, 256, 2, 32),
    _half(SCALE, 80),
    _half(MINIMUM, 82),
)
Q3_K = (
    *_planes(0, 256, 1, 32, low_bit=2),
    *_planes(32, 256, 2, 32),
    *_planes(96, 16, 4, 8, first=SUB_SCALES),
    *_planes(104, 16, 2, 4, low_bit=4, first=SUB_SCALES),
    _half(SCALE, 108),
)
Q4_K = *_SCALE_AND_MINIMUM, *_six_bit_pairs(4), *_planes(16, 256, 4, 32)
Q5_K = (
    *_SCALE_AND_MINIMUM,
    *_six_bit_pairs(4),
    *_planes(16, 256, 1, 32, low_bit=4),
    *_planes(48, 256, 4, 32),
)
Q6_K = (
    *_planes(0, 256, 4, 64),
    *_planes(128, 256, 2, 32, low_bit=4),
    *_planes(192, 16, 8, 1, first=SUB_SCALES, flip=_SIGNED),
    _half(SCALE, 208),
)
IQ4_XS = (
    _half(SCALE, 0),
    *_planes(2, 8, 2, 1, low_bit=4, first=SUB_SCALES),
    *_planes(4, 8, 4, 1, first=SUB_SCALES),
    *_planes(8, 256, 4, 16),
)
TQ1_0 = *_planes(0, 52, 8, 1, first=TRIT_BYTES), _half(SCALE, 52)
TQ2_0 = *_planes(0, 256, 2, 32), _half(SCALE, 64)
MXFP4 = _field(SUB_SCALES, 0, 8, 0), *_planes(1, 32, 4, 16)
NVFP4 = *_planes(0, 4, 8, 1, first=SUB_SCALES), *_planes(4, 64, 4, 8)
Q1_0 = _half(SCALE, 0), *_planes(2, 128, 1, 1)
Q2_0 = _half(SCALE, 0), *_planes(2, 64, 2, 1)
IQ1_S = (
    _half(SCALE, 0),
    *_planes(2, 32, 8, 1, first=INDICES),
    *(_field(INDICES + i, 8, 3, 34 + i // 4 * 2, i % 4 * 3) for i in range(32)),
    *(_field(SUB_SCALES + i, 0, 3, 34 + 2 * i, 12) for i in range(8)),
    *(_field(FLAGS + 4 * i, 0, 1, 34 + 2 * i, 15) for i in range(8)),
)
IQ1_M = (
    *_planes(0, 32, 8, 1, first=INDICES),
    *(_field(INDICES + i, 8, 3, 32, 4 * i) for i in range(32)),
    *(_field(FLAGS + i, 0, 1, 32, 4 * i + 3) for i in range(32)),
    *(_field(SUB_SCALES + i, 0, 3, 48 + i // 4 * 2, i % 4 * 3) for i in range(16)),
    *(_field(SCALE, 4 * i, 4, 48 + 2 * i, 12) for i in range(4)),
)
IQ2_XXS = (
    _half(SCALE, 0),
    *(_field(INDICES + i, 0, 8, 2 + i // 4 * 8 + i % 4) for i in range(32)),
    *_in_words(_signs_and_scales(6, 8)),
)
IQ2_XS = (
    _half(SCALE, 0),
    *(_field(INDICES + i, 0, 9, 2 + 2 * i) for i in range(32)),
    *(_field(FLAGS + i, 0, 7, 2 + 2 * i, 9) for i in range(32)),
    *_planes(66, 16, 4, 1, first=SUB_SCALES),
)
IQ2_S = (
    _half(SCALE, 0),
    *_planes(2, 32, 8, 1, first=INDICES),
    *_planes(34, 32, 8, 1, first=FLAGS),
    *_planes(66, 32, 2, 1, low_bit=8, first=INDICES),
    *_planes(74, 16, 4, 1, first=SUB_SCALES),
)
IQ3_XXS = (
    _half(SCALE, 0),
    *_planes(2, 64, 8, 1, first=INDICES),
    *_in_words(_signs_and_scales(66, 4)),
)
IQ3_S = (
    _half(SCALE, 0),
    *_planes(2, 64, 8, 1, first=INDICES),
    *_planes(66, 64, 1, 1, low_bit=8, first=INDICES),
    *_planes(74, 32, 8, 1, first=FLAGS),
    *_planes(106, 8, 4, 1, first=SUB_SCALES),
)
