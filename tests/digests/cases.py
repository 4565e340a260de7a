"""Calls of every kernel family. A case takes the library to call, and yields its results.

Inputs are bit patterns, or come from `block_cases`, so no CPU or NumPy release changes them.
Each mix of types compiles a kernel, which is slow under emulation, so there are few mixes.
"""

from functools import partial

import numpy as np

import nqk
from tests.support.block_cases import (
    BLOCK_FORMATS,
    SEARCHED,
    SOLVABLE,
    WIDTH,
    bell,
    beside_ties,
    edge_rows,
    heavy_tailed,
    importances,
    random_blocks,
    uniform,
    without_payloads,
)
from tests.support.cases import CAST_MODES, MINIFLOATS, MODES, boundary_grid, storable, without_nans

CASES = {}


def case(name, variants=None):
    """Registers a case, or one for each name in `variants`, which maps to further arguments."""

    def register(function):
        for variant, arguments in (variants or {"": ()}).items():
            CASES[f"{name} {variant}".strip()] = partial(function, *arguments)

    return register


def each(names):
    return {name: (name,) for name in names}


def _importance(x):
    return importances(x.shape[-1])["uneven"].astype(np.float64)


def _integers(shape, low, high, dtype):
    return np.floor(low + (high + 1 - low) * uniform(shape, "codes")).astype(dtype)


def _hessian(columns):
    """Of correlated integers, so it is exact. One column is dead."""
    x = _integers((2 * columns, columns), -9, 9, np.int64) * (1 + np.arange(columns) % 3)
    x += np.roll(x, 1, axis=1)
    x[:, 5] = 0
    return (x.T @ x).astype(np.float32)


def _round_trip(library, x, format, **options):
    q = library.quantize(x, format, **options)
    return q, library.dequantize(q, dtype=x.dtype)


def _edges(dtype):
    return boundary_grid(dtype)[1 :: 7 if dtype == "float64" else 1].copy()


@case("round", each(["float32", "float64", "float16"]))
def _(dtype, library):
    for mode in MODES:
        yield library.round(_edges(dtype), mode, seed=11)


_CASTS = [
    ("float32", "bfloat16"),
    ("float32", "float16"),
    ("float16", "float32"),
    ("bfloat16", "float16"),
    ("float64", "float32"),
    ("float64", "float16"),
    ("float32", "float64"),
]


@case("cast", {f"{source} to {target}": (source, target) for source, target in _CASTS})
def _(source, target, library):
    for rounding in CAST_MODES:
        for saturate in (False, True):
            options = {"rounding": rounding, "saturate": saturate, "seed": 5}
            yield library.cast(_edges(source), target, **options)


@case("cast through", each(MINIFLOATS))
def _(format, library):
    x = storable(boundary_grid("float32"), format)
    for rounding in CAST_MODES:
        yield library.cast(x, format, rounding=rounding, seed=5)
    yield library.cast(x, format, saturate=True)
    yield library.cast(boundary_grid(format), "float32")


@case("linear", each(["int8", "uint4", "float8_e4m3fn"]))
def _(format, library):
    x = without_nans(boundary_grid("float32"))[: 211 * 100].reshape(211, 100)
    x = np.vstack([x, beside_ties()[:, :100], 300 * heavy_tailed((20, 100))])
    for axis, size, shape in [(0, 0, ()), (0, 0, len(x)), (1, 0, 100), (1, 20, (len(x), 5))]:
        scale = np.array(np.ceil(8 * uniform(shape, "scale")) / 5, np.float32)
        zero_point = np.full(shape, 0 if "float" in format else 3, nqk.FORMATS[format].dtype)
        where = {"axis": axis, "block_size": size}
        codes = library.quantize_linear(x, scale, zero_point, format=format, **where)
        yield codes, library.dequantize_linear(codes, scale, zero_point, **where)


_LAYOUTS = {
    "in blocks of 32": (edge_rows, 32),
    "in blocks of 3": (edge_rows, 3),
    "in blocks of 20": (lambda: edge_rows()[:, :240].copy(), 20),
    "by row": (beside_ties, -1),
    "by tile": (lambda: heavy_tailed((67, 131)), (8, 16)),
    "by each of 3 columns": (lambda: heavy_tailed((1001, 3)), (-1, 1)),
    "across channels": (lambda: heavy_tailed((7, 40, 3, 3)), (1, 16, 1, 1)),
    "transposed": (lambda: heavy_tailed((96, 131)).T, 32),
    "per tensor": (lambda: heavy_tailed((37, 41)), None),
    "per large tensor": (lambda: heavy_tailed((523, 1009)), None),
}


@case("affine", _LAYOUTS)
def _(draw, block, library):
    x = draw()
    yield _round_trip(library, x, "uint4", block=block)
    yield _round_trip(library, x, "uint8", block=block, symmetric=True)


@case("affine search", _LAYOUTS)
def _(draw, block, library):
    x = draw()
    yield library.quantize(x, "uint4", block=block, importance=_importance(x))
    yield library.quantize(x, "uint3", block=block, importance=_importance(x), symmetric=True)


_TYPES = [
    ("float32", "int8", "float32"),
    ("bfloat16", "int4", "float32"),
    ("float16", "uint4", "float16"),
    ("float64", "int16", "bfloat16"),
    ("float32", "float8_e4m3fn", "float32"),
    ("float32", "float4_e2m1fn", "float32"),
]


@case("affine", {f"{types[0]} to {types[1]}": types for types in _TYPES})
def _(dtype, format, scale_dtype, library):
    x, options = edge_rows().astype(dtype), {"block": 32, "scale_dtype": scale_dtype}
    yield _round_trip(library, x, format, **options)
    yield library.quantize(x[::5].copy(), format, importance=_importance(x), **options)


@case("nf4")
def _(library):
    x = edge_rows()
    yield _round_trip(library, x, "nf4", block=64)
    yield library.gptq(heavy_tailed((70, 150)), _hessian(150), "nf4", block=32)


@case("microscaling", each(["float8_e8m0fnu", "float8_e4m3fn"]))
def _(scale_dtype, library):
    for x in (edge_rows(), heavy_tailed((19, WIDTH))):
        yield _round_trip(library, x, "float4_e2m1fn", scale_dtype=scale_dtype)


@case("powers of two")
def _(library):
    codes = library.cast(boundary_grid("float32"), "float8_e8m0fnu")
    yield codes, library.cast(codes, "float32")


@case("bitsandbytes")
def _(library):
    levels, out = np.roll(np.arange(-8, 8, dtype=np.float32) / 8, 5), np.empty((37, 41), np.float32)
    parts = library.bitsandbytes_quantize(heavy_tailed(out.shape), 64, levels, levels.argsort())
    library.bitsandbytes_dequantize(*parts, 64, levels, out)
    yield parts, out


@case("packing", {f"{bits} bits": (bits,) for bits in (1, 2, 3, 4, 5, 6, 7, 8, 16)})
def _(bits, library):
    signed = bits % 2 == 1
    low, dtype = -(1 << bits - 1) * signed, f"{'ui'[signed]}{-(-bits // 8)}"
    data = library.pack_bits(_integers(1003, low, low + (1 << bits) - 1, dtype), bits)
    yield data, library.unpack_bits(data, bits, count=1003, signed=signed)


def _block_rows():
    return np.vstack([edge_rows(), beside_ties(), heavy_tailed((19, WIDTH))])


@case("encode", each(BLOCK_FORMATS))
def _(format, library):
    yield library.quantize(_block_rows(), format)


@case("encode with importance", each(SEARCHED))
def _(format, library):
    for kind in ("uneven", "sparse"):
        yield library.quantize(_block_rows(), format, importance=importances(WIDTH)[kind])


@case("decode", each(BLOCK_FORMATS))
def _(format, library):
    yield without_payloads(library.dequantize(random_blocks(format, 203)))


@case("encode and decode", each(["float16", "bfloat16"]))
def _(dtype, library):
    yield _round_trip(library, _block_rows().astype(dtype), "q8_0")


@case("activations")
def _(library):
    for activations in ("q8_0", "q8_k"):
        yield library.round_activations(_block_rows(), activations)


@case("product")
def _(library):
    yield library.product(bell((37, 301)), bell((150, 301)))


@case("hessian")
def _(library):
    yield library.hessian(bell((301, 150)))


_SOLVERS = {
    "by row": {"block": -1, "symmetric": True},
    "in groups": {"block": 32, "act_order": True},
    "in static groups": {"block": 20, "act_order": True, "static_groups": True},
    "with searched scales": {"block": 32, "search_scales": True},
}


@case("gptq", {name: (options,) for name, options in _SOLVERS.items()})
def _(options, library):
    result = library.gptq(heavy_tailed((70, 150)), _hessian(150), "uint4", **options)
    yield result, library.dequantize(result.tensor)


@case("gptq", each(SOLVABLE))
def _(format, library):
    yield library.gptq(heavy_tailed((21, WIDTH)), _hessian(WIDTH), format, act_order=True)


@case("coremltools", each(["float16", "float32"]))
def _(dtype, library):
    for bits, symmetric in [(4, False), (8, True)]:
        grid = (1, 32), bits, True, symmetric
        parts = library.coreml_quantize(edge_rows().astype(dtype), *grid, float_codes=False)
        yield parts, library.coreml_dequantize(*parts)


@case("keras")
def _(library):
    matrix = _hessian(131) + 500 * np.eye(131, dtype=np.float32)
    for is_inverse in (False, True):
        options = {"is_inverse": is_inverse, "blocksize": 50, "group_size": 32}
        codes, *_ = library.keras_gptq(heavy_tailed((70, 131)), matrix, **options)
        yield codes


@case("tinytorch")
def _(library):
    parts = library.tinytorch_quantize(heavy_tailed((37, 41)))
    yield parts, library.tinytorch_dequantize(*parts)


@case("squared error")
def _(library):
    yield library.squared_error(*_integers((2, 37, 1001), -20, 20, np.float32))


@case("where subnormals are flushed")
def _(library):
    tiny, small = (np.ldexp(heavy_tailed((9, 64)), power) for power in (-130, -66))
    importance, hessian = _importance(tiny), _hessian(64)
    with library.flushing():
        results = [
            library.round(tiny, "ceil"),
            library.cast(tiny, "bfloat16"),
            library.cast(tiny, "float64"),
            _round_trip(library, tiny, "uint4", block=32),
            library.quantize(tiny, "uint4", block=32, importance=importance),
            library.quantize(tiny, "mxfp4"),
            library.hessian(small),
            library.gptq(tiny, hessian, "uint4", block=32),
        ]
    yield results
