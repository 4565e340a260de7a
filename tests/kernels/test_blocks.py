"""Every block format's kernels against the C."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nqk
from tests import reference
from tests.support.block_cases import (
    BLOCK_FORMATS,
    CODEBOOKS,
    SEARCHED,
    WIDTH,
    bell,
    beside_ties,
    between_nonlinear_levels,
    each_format,
    each_searched_format,
    edge_rows,
    flat_but_for_a_peak,
    heavy_tailed,
    ignoring_clipping,
    importances,
    options_for,
    random_blocks,
    rows_of_every_magnitude,
    under_powers_of_two,
    without_payloads,
)
from tests.support.cases import FLOATS, finite_floats, narrowed, peak, seeds
from tests.support.compare import (
    THREAD_COUNTS,
    assert_parity,
    assert_parity_or_refusal,
    assert_same,
    storable_rows,
    threads,
)

pytestmark = ignoring_clipping


def may_overflow(x):
    """Only a weight near float16's end can need a scale or an offset that is past it."""
    return peak(x) > 2**15


def thinned(x, format):
    """The C tries every codeword, which takes microseconds for each weight."""
    return x[::5] if format in CODEBOOKS else x


def check(x, format, importance=None):
    q = assert_parity("quantize", x, format, importance=importance)
    assert_parity("dequantize", q)
    return q


@each_format
@pytest.mark.parametrize("draw", [bell, heavy_tailed])
def test_enough_weights_for_every_thread(format, draw):
    x = thinned(draw((173, 7 * WIDTH)), format)
    check(x, format)
    if format in SEARCHED:
        check(x[:61], format, importances(x.shape[1])["uneven"])


@each_format
@pytest.mark.parametrize(
    "rows", [edge_rows, beside_ties, flat_but_for_a_peak, rows_of_every_magnitude]
)
def test_edges(format, rows):
    x = thinned(rows(), format)
    for name, importance in options_for(format, WIDTH).items():
        fits = storable_rows(x, format, may_overflow, importance=importance)
        assert fits.mean() > 0.5, name
        assert_parity("quantize", x[fits], format, importance=importance)
        for row in x[~fits]:
            with pytest.raises(nqk.QuantizationError):
                nqk.quantize(row, format, importance=importance)


def test_iq4_nl_takes_the_higher_level_at_a_tie():
    x, importance = between_nonlinear_levels()
    restored = nqk.dequantize(check(x, "iq4_nl", importance))
    assert_same(restored[0, 16:31].copy(), x[0, 1:16].copy())


def test_mxfp4_just_under_every_power_of_two():
    check(under_powers_of_two(), "mxfp4")


def test_nvfp4_around_every_scale():
    steps = np.ldexp(np.arange(16, 32), np.arange(-16, 7)[:, None]).reshape(-1, 1)
    peaks = (6 * steps).astype(np.float32).view(np.int32) + np.arange(-2, 2, dtype=np.int32)
    ramp = np.linspace(1, -1, 16, dtype=np.float32)
    check((peaks.view(np.float32).reshape(-1, 1) * ramp).reshape(-1, 64), "nvfp4")


@each_format
def test_block_counts_that_fill_no_vector(format):
    size = nqk.FORMATS[format].block_size
    for rows, blocks in [(1, 1), (1, 2), (5, 3), (17, 1), (1, 17), (3, 11), (13, 5)]:
        x = heavy_tailed((rows, blocks * size))
        check(x, format)
        if format in SEARCHED:
            check(x, format, importances(blocks * size)["uneven"])


@each_searched_format
@pytest.mark.parametrize("kept", [[0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 1e-60, 1e-43]], ids=str)
def test_blocks_without_any_importance(format, kept):
    size = nqk.FORMATS[format].block_size
    importance = importances(3 * size)["uneven"] * np.repeat(kept, size)
    check(heavy_tailed((19, 3 * size)), format, importance)


@each_format
@settings(max_examples=25)
@given(data=st.data())
def test_any_finite_values(format, data):
    size = nqk.FORMATS[format].block_size
    lengths = st.integers(1, 3).map(lambda blocks: blocks * size)
    x = data.draw(finite_floats("float32", st.tuples(st.integers(1, 6), lengths)))
    importance = None
    if format in SEARCHED and data.draw(st.booleans()):
        draws = np.random.default_rng(data.draw(seeds)).normal(size=x.shape[1])
        importance = np.ldexp(draws.clip(0), data.draw(st.integers(-160, 45)))
    if q := assert_parity_or_refusal(may_overflow(x), "quantize", x, format, importance=importance):
        assert_parity("dequantize", q)


def check_types(format, dtype):
    rows = thinned(np.concatenate([edge_rows(), heavy_tailed((19, WIDTH))]), format)
    x = narrowed(rows * np.float64(1.1), dtype)
    assert_parity("dequantize", check(x, format), dtype=dtype)


@pytest.mark.parametrize("dtype", [name for name in FLOATS if name != "float32"])
def test_other_float_types(dtype):
    check_types("q8_0", dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [name for name in FLOATS if name != "float32"])
@pytest.mark.parametrize(
    "format", [name for name in BLOCK_FORMATS if name not in ("q8_0", *CODEBOOKS[1:])]
)
def test_other_float_types_in_every_format(format, dtype):
    check_types(format, dtype)
    if format in SEARCHED:
        x = narrowed(heavy_tailed((19, WIDTH)) * np.float64(1.1), dtype)
        check(x, format, importances(WIDTH)["uneven"])


@each_format
def test_decoding_any_bytes(format):
    q = random_blocks(format, 2003)
    expected = without_payloads(reference.dequantize(q))
    for count in THREAD_COUNTS:
        with threads(count):
            assert_same(without_payloads(nqk.dequantize(q)), expected)
