"""Arrays and results that the caller made or changed are checked before a kernel trusts them."""

import numpy as np
import pytest

import nqk
from tests.support.cases import weights
from tests.support.compare import assert_same


def test_codes_reshaped_in_place_are_refused():
    q = nqk.quantize(weights((8, 64)), "int8", block=(8, 1))
    q.codes.resize((1, 512))
    with pytest.raises(ValueError, match="scale has shape"):
        nqk.dequantize(q)


def test_codes_outside_their_format_are_refused():
    with pytest.raises(ValueError, match=r"codes is 100 at index \(1,\)"):
        nqk.AffineTensor(np.int8([1, 100]), np.float32([1]), np.int8([0]), "int4", None)


def test_a_zero_point_whose_type_is_no_format_needs_one():
    x = np.float32([1, -5])
    with pytest.raises(ValueError, match="pass format="):
        nqk.quantize_linear(x, 1.0, np.int32(0))
    assert_same(nqk.quantize_linear(x, 1.0, np.int32(0), format="int8"), np.int8([1, -5]))


def test_an_out_whose_rows_overlap_is_refused():
    out = np.lib.stride_tricks.as_strided(np.zeros(5, np.float32), (3, 3), (4, 4))
    with pytest.raises(ValueError, match="share memory"):
        nqk.round(weights((3, 3)), out=out)
