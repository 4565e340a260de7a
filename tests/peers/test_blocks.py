"""The block formats against ggml's recorded bytes, and against the gguf package."""

import gguf
import numpy as np
import pytest

import nqk
from tests import reference
from tests.support import ggml_digests
from tests.support.block_cases import (
    BLOCK_FORMATS,
    each_format_as_ggml,
    heavy_tailed,
    random_blocks,
    without_payloads,
)
from tests.support.compare import assert_same

each_library = pytest.mark.parametrize("library", [nqk, reference], ids=["nqk", "reference"])


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def test_inputs_are_those_that_ggml_was_given():
    assert ggml_digests.input_digests() == ggml_digests.recorded()["inputs"]


@each_format_as_ggml
@each_library
def test_bytes_are_ggmls(library, format):
    def quantize(x, format, importance):
        return library.quantize(x, format, importance=importance).data

    assert ggml_digests.digests(quantize, format) == ggml_digests.recorded()[format]


@pytest.mark.parametrize("format", [name for name in BLOCK_FORMATS if name != "q2_0"])
def test_traits_are_ggufs(format):
    """Q2_0 is newer than the package."""
    row = nqk.FORMATS[format]
    assert row.ggml_type == gguf_type(format)
    assert (row.block_size, row.block_bytes) == gguf.GGML_QUANT_SIZES[gguf_type(format)]


@pytest.mark.parametrize("format", [name for name in BLOCK_FORMATS if name not in ("q1_0", "q2_0")])
@each_library
def test_decoding_is_ggufs(library, format):
    """gguf cannot decode Q1_0 or Q2_0, which the hosts' tests give to ggml itself."""
    for q in (nqk.quantize(heavy_tailed((2, 3, 512)), format), random_blocks(format, 2003)):
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(q.data, gguf_type(format))
        assert_same(without_payloads(library.dequantize(q)), without_payloads(expected))
