"""A cast of every float32 in a range, without the minutes that the reference would take."""

import numpy as np

import nqk
from tests import reference
from tests.support.compare import assert_same, bits_of

_PIECE = 1 << 19  # It divides a binade, so a piece has one sign, and any NaNs are at its end.


def _ends_of_runs(result):
    bits = bits_of(result)
    changes = np.flatnonzero(bits[1:] != bits[:-1])
    return np.concatenate([[0, len(bits) - 1], changes, changes + 1])


def assert_every_cast(start, stop, target):
    """For each float32 whose bits lie in the range.

    Rounding is monotonic, so a run of equal results is right if both of its ends are. NaNs are not
    rounded, so all of those are compared.
    """
    assert start < stop
    assert start % _PIECE == stop % _PIECE == 0
    bits, result = np.arange(start, start + _PIECE, dtype=np.uint32), np.empty(_PIECE, target)
    x = bits.view(np.float32)
    for _ in range(start, stop, _PIECE):
        nqk.cast(x, target, out=result)
        places = slice(None) if np.isnan(x[-1]) else _ends_of_runs(result)
        assert_same(result[places], reference.cast(x[places], target), x[places])
        bits += _PIECE
