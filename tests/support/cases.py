"""Inputs: boundary grids, seeded weights and hypothesis strategies."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import nqk

FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = tuple(name for name in nqk.FORMATS if name.startswith(("int", "uint")))
NARROW_INTEGERS = tuple(name for name in INTEGERS if nqk.FORMATS[name].bits <= 8)
WIDE_INTEGERS = tuple(name for name in INTEGERS if name not in NARROW_INTEGERS)
MINIFLOATS = tuple(name for name, row in nqk.FORMATS.items() if hasattr(row, "mantissa_bits"))
MODES = ("half_even", "half_away", "half_up", "toward_zero", "floor", "ceil", "stochastic")
CAST_MODES = ("half_even", "toward_zero", "stochastic")

# Enough elements to be split among threads, with sides that fill no vector or tile.
LARGE = (523, 1009)

# (input, formats, scale). Each mix of these types compiles its own kernels, so the default run
# covers each value once and the slow tests cover each pair.
AFFINE_TYPES = {
    "float32": ("float32", NARROW_INTEGERS, "float32"),
    "bfloat16": ("bfloat16", NARROW_INTEGERS, "float32"),
    "float16": ("float16", NARROW_INTEGERS, "float16"),
    "float64": ("float64", WIDE_INTEGERS, "bfloat16"),
}
each_affine_type = pytest.mark.parametrize(
    ("dtype", "formats", "scale_dtype"), AFFINE_TYPES.values(), ids=AFFINE_TYPES
)


def from_bits(bits, dtype):
    return np.array(bits, f"u{np.dtype(dtype).itemsize}").view(dtype)


def narrowed(values, dtype):
    """`values` as `dtype`, clipped to its finite range."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.asarray(np.clip(values, -largest, largest)).astype(dtype)


def widened(x):
    """`x` as float64, without the warning that a signalling NaN gives."""
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64)


def boundary_grid(dtype):
    """Every value up to 16 bits; for wider types, exponents times the mantissas around each tie."""
    info = ml_dtypes.finfo(dtype)
    if info.bits <= 16:
        return from_bits(np.arange(1 << info.bits), dtype)
    ties = [multiple << place for place in range(info.nmant + 1) for multiple in (1, 2, 3, -1)]
    mantissas = {(tie + nudge) % (1 << info.nmant) for tie in ties for nudge in (-1, 0, 1)}
    exponents = np.arange(1 << info.nexp, dtype=np.uint64)
    if info.bits == 64:  # between float32's range and float64's ends nothing new happens
        distance = abs(exponents.astype(int) - 1023)
        exponents = exponents[(distance < 190) | (distance > 1019)]
    signed = np.concatenate([exponents, exponents + (1 << info.nexp)]) << np.uint64(info.nmant)
    return from_bits(signed[:, None] | np.array(sorted(mantissas), np.uint64), dtype).ravel()


def around_ties(minifloat, dtype):
    """A minifloat's values and midpoints, also past its largest, with their `dtype` neighbours."""
    values = widened(boundary_grid(minifloat))
    table = np.unique(abs(values[np.isfinite(values)]))
    table = np.append(table, 2 * table[-1] - table[-2])
    points = narrowed(np.concatenate([table[1:], (table[1:] + table[:-1]) / 2]), dtype)
    bits = points.view(f"u{points.itemsize}")
    near = np.concatenate([bits - 1, bits, bits + 1]).view(dtype)
    return np.concatenate([near, -near])


def peak(x):
    """The largest magnitude."""
    return abs(widened(x)).max(initial=0)


def without_nans(x):
    return x[~np.isnan(widened(x))]


def has_nans(x):
    return np.isnan(widened(x)).any()


def storable(x, dtype):
    """`x`, less its NaNs if `dtype` has none."""
    return x if dtype in FLOATS or has_nans(boundary_grid(dtype)) else without_nans(x)


def is_storable(x, dtype):
    return storable(x, dtype).size == x.size


def random_bits(shape, dtype, seed=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape).copy()


def weights(shape, dtype="float32", seed=0):
    """Values with the heavy tails of trained weights."""
    return narrowed(np.random.default_rng(seed).standard_t(4, shape) * 0.05, dtype)


def boundary_blocks(dtype, length):
    """Rows that are each an edge for a scale: zeros, constants, one sign, ties, extreme ranges."""
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(1)
    ramp, one = np.linspace(-1, 1, length), np.ones(length)
    shapes = [ramp, one, -one, abs(ramp), -1 - abs(ramp) / 20, 0.99 + ramp, ramp - 0.99]
    shapes += [sign * np.eye(length)[at] for sign in (1, -1) for at in (0, -1)]
    shapes += [one - np.eye(length)[at] / 2 for at in (0, -1)]
    for top in (1, 3, 7, 15, 127, 255):  # steps of exactly 1, and values halfway between codes
        halves = np.append(top, rng.integers(0, top, length - 1) + 0.5)
        shapes += [halves, -halves, np.append(halves[:-1] - top // 2 - 1, -top // 2)]
    sizes = [1, 0.3, 5, 500, 65504, 1e-6, 2.0**-24, 1e-20, 1e20, 2.0**-149, 2.0**-126, 3e38]
    sizes += [float(info.smallest_subnormal), float(info.smallest_normal), float(info.max)]
    with np.errstate(over="ignore", under="ignore"):
        rows = [shape * size for size in sizes for shape in shapes]
        return narrowed([0 * one, -0.0 * one, 0 * ramp, *rows], dtype)


def activations(samples, columns, seed=0):
    """Correlated float32 inputs, with columns of unequal power."""
    rng = np.random.default_rng(seed)
    causes = max(1, columns // 4)
    shared = rng.normal(size=(samples, causes)) @ rng.normal(size=(causes, columns)) / causes**0.5
    noise = 0.3 * rng.normal(size=(samples, columns))
    return ((shared + noise) * rng.lognormal(0, 0.5, columns)).astype(np.float32)


def hessian_of(columns, seed=0, samples=None):
    """A float32 X'X of small integers: no BLAS rounds it, so it is the same everywhere."""
    x = np.rint(8 * activations(samples or 2 * columns + 8, columns, seed).astype(np.float64))
    return (x.T @ x).astype(np.float32)


# The generator's key is 0 under this seed, and so is the first element's random word.
SEED_OF_A_ZERO_WORD = 2**64 - 0x9E3779B97F4A7C15
seeds = st.integers(0, 2**64 - 1)
shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=6) | st.tuples(
    st.integers(1, 20), st.integers(1, 150)
)


def any_floats(dtype):
    """Arrays of any bit patterns, NaNs among them."""
    unsigned = f"u{np.dtype(dtype).itemsize}"
    return hnp.arrays(unsigned, st.integers(0, 70)).map(lambda bits: bits.view(dtype))


@st.composite
def finite_floats(draw, dtype, shapes=shapes):
    """Arrays around one magnitude, some with few distinct values so that blocks are constant."""
    shape, rng = draw(shapes), np.random.default_rng(draw(seeds))
    info = ml_dtypes.finfo(dtype)
    exponents = st.integers(max(info.minexp - info.nmant, -160), min(info.maxexp, 135))
    values = rng.normal(draw(st.sampled_from([0, 0, 3, -3])), 1, shape)
    if draw(st.booleans()):
        values = np.rint(values * draw(st.sampled_from([0.3, 2, 16])))
    return narrowed(np.ldexp(values, draw(st.integers(-8, 8) | exponents)), dtype)


def blocks(shape):
    """Every spelling of `block` for `shape`."""
    per_axis = st.tuples(*(st.just(-1) | st.integers(1, side + 1) for side in shape))
    along_rows = st.sampled_from([-1, 16, 32, 64]) | st.integers(1, 40) if shape else st.nothing()
    return st.none() | per_axis | along_rows
