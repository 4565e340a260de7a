"""LLVM falls back to one lane at a time without a word, and the bytes do not show it.

A vector that it splits up leaves 16 like instructions between two branches.
"""

import re
import subprocess
import sys
from collections import Counter

import pytest

from tests import ROOT

LOOKUPS = "packing", "from mxfp4", "permute"
KERNELS = "cast", "linear", "affine", "search", "hessian", "q4_k", "iq4_nl", *LOOKUPS

_BRANCH = re.compile(r"^\.L\w+:|^\t(?:b|b\.\w+|[ct]bn?z)\t.*", re.MULTILINE)
_SCALAR_FLOAT = re.compile(r"^\t(f(?!mov)\w+)\t[hsdwx]\d", re.MULTILINE)
_LANE_MOVE = re.compile(r"^\t(?:[us]?mov|ld1|st1)\t.*(?:\.[bhs]|\})\[\d+\]", re.MULTILINE)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neon")
    subprocess.run([sys.executable, "-m", "tests.arm.cross_compile", folder], cwd=ROOT, check=True)
    return {path.stem: path.read_text(encoding="utf-8") for path in folder.iterdir()}


def computes_by_lane(assembly):
    counts = (Counter(_SCALAR_FLOAT.findall(block)) for block in _BRANCH.split(assembly))
    return any(count >= 16 for counter in counts for count in counter.values())


def moves_by_lane(assembly):
    return any(len(_LANE_MOVE.findall(block)) >= 8 for block in _BRANCH.split(assembly))


@pytest.mark.parametrize("name", KERNELS)
def test_arithmetic_is_in_vectors(code, name):
    assert re.search(r"\bv\d+\.(4s|16b)", code[name])
    assert not computes_by_lane(code[name])
    assert not re.search(r"\b(fma|rint|floor|ceil|trunc|sqrt)f?$|__\w+hf", code[name], re.MULTILINE)


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_use_the_table_instruction(code, name):
    assert "\ttbl\t" in code[name]
    assert not moves_by_lane(code[name])


def test_scalar_code_is_seen(code):
    assert computes_by_lane(code["scalar sum"])
    assert moves_by_lane(code["gather"])
