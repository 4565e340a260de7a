"""A user's parallel, cached function with steps of `nqk.scalar` inside it."""

import pickle
import shutil

import pytest

from tests import ROOT
from tests.runtime.support import run_python

PROGRAM = """
import numba, numpy as np, nqk

@numba.njit(cache=True)
def helper(value):
    return nqk.scalar.to_bfloat16(value, saturate=False)

@numba.njit(parallel=True, cache=True, fastmath=True)
def loop(x, out):
    for i in numba.prange(len(x)):
        out[i] = helper(x[i]) + nqk.scalar.quantize_linear(x[i], 4.0, format="int8")

loop(np.full(100, 1 + 3 / 256, np.float32), out := np.empty(100, np.uint16))
print(*map(hex, set(out)), "loaded" if loop.stats.cache_hits else "compiled")
"""


def test_it_is_cached_until_nqk_changes(tmp_path):
    shutil.copytree(ROOT / "nqk", tmp_path / "nqk")
    (tmp_path / "program.py").write_text(PROGRAM)

    def run():
        folders = {"NQK_CACHE_DIR": tmp_path / "kernels", "NUMBA_CACHE_DIR": tmp_path / "numba"}
        return run_python("import program", cwd=tmp_path, **folders)

    assert [run(), run()] == ["0x3f82 compiled", "0x3f82 loaded"]
    floats = tmp_path / "nqk/_kernels/floats.py"
    floats.write_text(floats.read_text().replace("0x7FFF + ((bits >> 16) & 1)", "0"))
    assert run() == "0x3f81 compiled"


def test_the_stamp_of_another_release_is_a_miss():
    with pytest.raises(OSError, match="another version"):
        pickle.loads(b"cnqk._runtime.steps\nStamp\n(Vdigest\ntR.")
