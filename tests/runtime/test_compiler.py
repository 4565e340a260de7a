"""nqk's short route through Numba gives Python's answers, and leaves the usual route alone."""

import itertools

import numpy as np
import pytest
from numba import TypingError

from nqk._runtime.jit import inline, subroutine, uncached
from nqk._runtime.memory import scratch


@subroutine
def walk(start, stop, step):
    total, last = 0, -99
    for last in range(start, stop, step):
        if last == 2:
            continue
        total = 3 * total + last
    return total, last


def loops(start, stop, step):
    total, last = walk(start, stop, step)
    for i in range(start, stop):
        for j in range(i):
            total, last = last + j, total
    return total, last


def test_loops_count_as_pythons_do():
    compiled = uncached(loops)
    for bounds in itertools.product(range(-4, 5), range(-4, 5), (-3, -1, 1, 2, 9)):
        assert compiled(*bounds) == loops(*bounds), bounds
    with pytest.raises(ValueError, match="must not be zero"):
        compiled(0, 1, 0)


def test_builtins_on_numbers():
    def builtins(a, b):
        return min(a, b), max(a, 1, b), a in (1, b), a not in (-2, 3), int(a / 2), int(a > b)

    compiled = uncached(builtins)
    for pair in itertools.product((-3, -2, 1, 3), (np.int32(-2), np.int32(5))):
        assert compiled(*pair) == builtins(*pair), pair


@inline
def room(size, fill=7):
    array = scratch(size, np.int32)
    array[size - 1] = fill
    return len(array) + 100 * array[size - 1]


def test_helpers_take_constants_keywords_and_defaults():
    assert uncached(lambda n: (room(3), room(5, fill=n)))(2) == (703, 205)
    with pytest.raises(TypingError, match="scratch"):
        uncached(lambda n: room(n))(2)
    with pytest.raises(TypingError, match="room: missing"):
        uncached(lambda: room())()


def test_the_host_compiles_as_it_would_without_nqk(python, tmp_path):
    program = """
        import gc, sys, numba, numpy as np, nqk
        from nqk._runtime.jit import uncached

        nqk.quantize(np.ones(32, np.float32), "q8_0")
        print("numba.np.arraymath" in sys.modules, gc.isenabled())
        print(numba.njit(lambda n: min([np.arange(n).sum(), 99]) + max(range(n)))(5))
        print(uncached(lambda x: max((x, 2.5)))(1.5))  # an overload of Numba's, with a tuple
    """
    assert python(program, NQK_CACHE_DIR=tmp_path).splitlines() == ["False True", "14", "2.5"]
