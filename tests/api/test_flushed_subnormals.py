"""Results do not change where the process flushes subnormals."""

import subprocess
import sys

import numpy as np
import pytest

import nqk
from tests import ROOT, reference
from tests.support.cases import LARGE, from_bits, hessian_of, weights
from tests.support.compare import THREAD_COUNTS, assert_same, bits_of, threads
from tests.support.flush import flushed_subnormals

TINY = np.ldexp(weights(LARGE), -130)
SMALL, TINY_SCALE = TINY[:9, :40].copy(), np.array(1e-42, np.float32)
CODES = np.arange(256, dtype=np.uint8)
HESSIAN = hessian_of(40)

CALLS = {
    "round": ("round", (TINY, "ceil"), {}),
    "to bfloat16": ("cast", (TINY, "bfloat16"), {}),
    "stochastic": ("cast", (SMALL, "bfloat16"), {"rounding": "stochastic", "seed": 1}),
    "to float64": ("cast", (TINY, "float64"), {}),
    "from float64": ("cast", (TINY.astype(np.float64) / 3, "float32"), {}),
    "to float16": ("cast", (np.ldexp(SMALL, 115), "float16"), {}),
    "from float16": ("cast", (from_bits(np.arange(1024), "float16"), "float32"), {}),
    "quantize": ("quantize", (TINY, "int8"), {"block": 32}),
    "quantize per tensor": ("quantize", (TINY, "int8"), {}),
    "search": ("quantize", (SMALL, "int4"), {"importance": np.linspace(0, 1, 40)}),
    "subnormal importance": ("quantize", (weights((9, 40)), "int4"), {"importance": abs(SMALL[0])}),
    "quantize_linear": ("quantize_linear", (TINY, TINY_SCALE), {"format": "int8"}),
    "a float64 scale": ("quantize_linear", (SMALL, np.array(1e-42)), {"format": "int8"}),
    "dequantize_linear": ("dequantize_linear", (CODES, TINY_SCALE), {}),
    "minifloat codes": ("quantize", (TINY, "float8_e4m3fn"), {"block": 32}),
    "from minifloat codes": ("dequantize_linear", (CODES.view("float8_e5m2"), TINY_SCALE), {}),
    "gptq weight": ("gptq", (SMALL, HESSIAN, "int4"), {"block": 16}),
    "gptq float64 weight": ("gptq", (SMALL.astype(np.float64), HESSIAN, "int4"), {"block": -1}),
    "gptq hessian": (
        "gptq",
        (weights((9, 40)), np.ldexp(HESSIAN, -149), "int4"),
        {"block": 16, "act_order": True},
    ),
}


def assert_unchanged_by_flushing(call, expected):
    for count in THREAD_COUNTS:
        with threads(count), flushed_subnormals():
            result = call()
        assert_same(result, expected, label=f"at {count} threads")


@pytest.mark.parametrize(("function", "args", "options"), CALLS.values(), ids=CALLS)
def test_functions(function, args, options):
    expected = getattr(reference, function)(*args, **options)
    assert_unchanged_by_flushing(lambda: getattr(nqk, function)(*args, **options), expected)


def test_dequantize():
    q = reference.quantize(TINY, "int8", block=32)
    assert_unchanged_by_flushing(
        lambda: nqk.dequantize(nqk.AffineTensor(**vars(q))), reference.dequantize(q)
    )


def test_hessian():
    x = np.ldexp(weights((9, 40)), -66)

    def accumulate():
        hessian = nqk.Hessian(40)
        hessian.add(x)
        return hessian.matrix

    assert_unchanged_by_flushing(accumulate, reference.hessian(x))


def test_known_bfloat16_subnormals():
    with flushed_subnormals():
        result = nqk.cast(from_bits([0x00010000, 0x007FFFFF], "float32"), "bfloat16")
    assert bits_of(result).tolist() == [0x0001, 0x0080]


FIRST_CALLS = {
    "quantize": lambda: nqk.quantize(TINY, "int8", block=32),
    "pack_bits": lambda: nqk.pack_bits(np.tile(CODES % 16, 1 << 14), 4),
}


def check_first_threads(first_call):
    x = np.tile(TINY, (16, 1))  # long enough for every thread to wake and take a share
    with threads(3):
        with flushed_subnormals():
            FIRST_CALLS[first_call]()
        result = nqk.round(x, "ceil")
    assert_same(result, np.tile(reference.round(TINY, "ceil"), (16, 1)), x)


@pytest.mark.parametrize("first_call", FIRST_CALLS)
def test_threads_that_start_while_flushing(first_call):
    """A new thread inherits the setting, so this needs a process that has started none."""
    with flushed_subnormals():
        pass  # skips where the CPU cannot flush
    code = f"import {__name__} as module; module.check_first_threads({first_call!r})"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
