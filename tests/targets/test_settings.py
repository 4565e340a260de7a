"""A run for another target is only worth something if its setting reached the compiler."""

import os
import re

import numpy as np
import pytest

from nqk._api.arrays import source
from nqk._kernels.cast import cast_nearest
from tests.runtime.test_generated_code import FLOATS, WORDS, compiled_afresh

# What each of the Makefile's targets must, and must not, use.
REGISTERS = {"generic": {"xmm"}, "avx2": {"xmm", "ymm"}}


def test_the_setting_took_effect():
    target = os.environ["NQK_TEST_TARGET"]
    if target == "bounds":
        room = np.zeros(2 * len(FLOATS), np.uint16)
        with pytest.raises(IndexError, match="vector out of bounds"):
            cast_nearest(
                source(FLOATS), None, room[: len(FLOATS) - 1], None, False, 0, 0, len(FLOATS)
            )
        return
    fresh, signature = compiled_afresh(cast_nearest, source(FLOATS), None, WORDS, None, False, 0)
    assert set(re.findall(r"%([xyz]mm)\d", fresh.inspect_asm(signature))) == REGISTERS[target]
