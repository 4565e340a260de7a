import re

import numba
import numpy as np
import pytest

from nqk._api.arrays import source
from nqk._api.layouts import layout_of
from nqk._kernels import affine, cast, rounding
from nqk._kernels.cholesky import factor_step
from nqk._kernels.grids import IntegerGrid
from nqk._runtime import target
from nqk._runtime.arithmetic import minimum
from nqk._runtime.jit import kernel, uncached
from nqk._runtime.memory import load, store

FLOATS, BYTES, WORDS = (np.ones(64, dtype) for dtype in (np.float32, np.uint8, np.uint16))
TABLE = layout_of((64,), (32,)).table
GRID = IntegerGrid(0, 15, False)
FLOAT32_LOOPS = {
    "round": (rounding.round_range, source(FLOATS), FLOATS, 0, 0, 0),
    "cast": (cast.cast_nearest, source(FLOATS), None, WORDS, None, False, 0),
    "encode": (affine.encode_range, FLOATS, FLOATS, BYTES, BYTES, TABLE, GRID),
    "decode": (affine.decode_range, BYTES, FLOATS, BYTES, FLOATS, TABLE, GRID, True),
    "factor": (factor_step, FLOATS, FLOATS, 1),
}


def compiled_afresh(entry, *arguments):
    fresh = uncached(entry.py_func)
    signature = tuple(map(numba.typeof, (*arguments, 0, 0)))
    fresh.compile(signature)
    return fresh, signature


@pytest.mark.skipif(not target.IS_X86, reason="only x86-64 streams")
@pytest.mark.parametrize("out", [WORDS, WORDS.view(np.int16)], ids=["bfloat16", "float16"])
def test_casts_keep_their_streaming_stores(out):
    fresh, signature = compiled_afresh(cast.cast_nearest, source(FLOATS), None, out, None, False, 0)
    assert "movnt" in fresh.inspect_asm(signature)


@pytest.mark.skipif(not target.HAS_ONLY_AVX2, reason="masked stores are slow only there")
def test_selecting_in_place_makes_no_masked_store():
    @kernel
    def keep_the_lesser(x, least, start, stop):
        store(least, start, minimum(load(x, stop), load(least, start)))

    fresh, signature = compiled_afresh(keep_the_lesser, FLOATS, FLOATS)
    assert "maskmov" not in fresh.inspect_asm(signature)


@pytest.mark.parametrize("name", FLOAT32_LOOPS)
def test_float32_loops_are_vectorized_strict_and_hold_no_double(name):
    fresh, signature = compiled_afresh(*FLOAT32_LOOPS[name])
    code = fresh.inspect_llvm(signature)
    assert re.search(r"<(16|64) x float>", code)
    assert not re.search(r"\bdouble\b", code)
    assert not re.search(r"\b(fast|reassoc|contract|nnan|ninf|arcp|afn)\b", code)
