"""Each function on any form of input. Where there is an `out=`, NumPy writes to one too."""

from collections.abc import Callable
from functools import partial

import numpy as np

import nqk
from benchmarks.case import Arranged, Call, Setup
from benchmarks.inputs import importance
from benchmarks.peers import plain_numpy
from benchmarks.sweep.forms import Form

Block = int | tuple[int, ...] | None
Contenders = dict[str, Setup]


def _for_each_weight(form: Form, **setups: Callable[[np.ndarray], Call]) -> Contenders:
    """A setup takes the dense values. Times are scaled to the square matrix's count of weights."""

    def scaled(setup: Callable[[np.ndarray], Call], side: int) -> Call:
        x = form.values(side)
        return Arranged(setup(x), share=x.size / side**2)

    return {name: partial(scaled, setup) for name, setup in setups.items()}


def _sizes(block: Block, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(block, tuple):
        block = shape if block is None else (*[1] * (len(shape) - 1), block)
    return tuple(n if size < 0 else min(size, n) for n, size in zip(shape, block, strict=True))


def _parameters(shape: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    grid = [-(-n // size) for n, size in zip(shape, sizes, strict=True)]
    scale = 1 + np.random.default_rng(0).random(grid, np.float32)
    return scale, (4 * scale).astype(np.uint8)


def _codes(x: np.ndarray) -> np.ndarray:
    return x.astype(np.int8).view(np.uint8) & 15


def quantize(form: Form, block: Block) -> Contenders:
    return _for_each_weight(
        form,
        nqk=lambda x: partial(nqk.quantize, form.arranged(x), "uint4", block=block),
        numpy=lambda x: partial(plain_numpy.quantize, form.arranged(x), _sizes(block, x.shape), 15),
    )


def search(form: Form, block: Block) -> Contenders:
    def in_nqk(x: np.ndarray) -> Call:
        options = {"block": block, "importance": importance(x.shape[-1])}
        return partial(nqk.quantize, form.arranged(x), "uint4", **options)

    return _for_each_weight(form, nqk=in_nqk)


def dequantize(form: Form, block: Block) -> Contenders:
    def in_nqk(x: np.ndarray) -> Call:
        sizes, codes = _sizes(block, x.shape), form.arranged(_codes(x))
        tensor = nqk.AffineTensor(codes, *_parameters(x.shape, sizes), "uint4", sizes)
        return partial(nqk.dequantize, tensor, out=form.out(x.shape, np.float32))

    def in_numpy(x: np.ndarray) -> Call:
        sizes, out = _sizes(block, x.shape), form.out(x.shape, np.float32)
        parameters = _parameters(x.shape, sizes)
        return partial(plain_numpy.decode, form.arranged(_codes(x)), *parameters, sizes, out)

    return _for_each_weight(form, nqk=in_nqk, numpy=in_numpy)


def _linear(is_encoding: bool, form: Form, axis: int | None, block_size: int = 0) -> Contenders:
    def arguments(x: np.ndarray) -> tuple:
        sizes = [1] * x.ndim if block_size else list(x.shape)
        if axis is not None:
            sizes[axis] = block_size or 1
        given, dtype = (x, np.uint8) if is_encoding else (_codes(x), np.float32)
        return form.arranged(given), *_parameters(x.shape, sizes), sizes, form.out(x.shape, dtype)

    def in_nqk(x: np.ndarray) -> Call:
        given, *parameters, _, out = arguments(x)
        function = nqk.quantize_linear if is_encoding else nqk.dequantize_linear
        parameters = parameters if block_size else [array.ravel() for array in parameters]
        return partial(function, given, *parameters, axis=axis or 0, block_size=block_size, out=out)

    plain = plain_numpy.encode if is_encoding else plain_numpy.decode
    return _for_each_weight(form, nqk=in_nqk, numpy=lambda x: partial(plain, *arguments(x)))


quantize_linear, dequantize_linear = partial(_linear, True), partial(_linear, False)


def _elementwise(form: Form, dtype: object, **functions: Callable) -> Contenders:
    def setup(function: Callable, x: np.ndarray) -> Call:
        return partial(function, form.arranged(x), out=form.out(x.shape, dtype))

    return _for_each_weight(form, **{name: partial(setup, f) for name, f in functions.items()})


def cast(form: Form) -> Contenders:
    def in_numpy(x: np.ndarray, out: np.ndarray) -> np.ndarray:
        out[...] = x
        return out

    def in_nqk(x: np.ndarray, out: np.ndarray) -> np.ndarray:
        return nqk.cast(x, "bfloat16", out=out)

    return _elementwise(form, nqk.FORMATS["bfloat16"].dtype, nqk=in_nqk, numpy=in_numpy)


def rounding(form: Form) -> Contenders:
    return _elementwise(form, np.float32, nqk=nqk.round, numpy=np.rint)


def _in_gguf(function: str, array: np.ndarray, format: str) -> Call:
    """The gguf package is plain NumPy. It encodes only the formats with no search."""
    import gguf

    return partial(getattr(gguf, function), array, gguf.GGMLQuantizationType[format.upper()])


def encode(form: Form, format: str, weighted: bool = False) -> Contenders:
    def in_nqk(x: np.ndarray) -> Call:
        weights = importance(x.shape[-1]) if weighted else None
        return partial(nqk.quantize, form.arranged(x), format, importance=weights)

    if weighted or format.endswith("_k"):
        return _for_each_weight(form, nqk=in_nqk)
    return _for_each_weight(
        form, nqk=in_nqk, numpy=lambda x: _in_gguf("quantize", form.arranged(x), format)
    )


def decode(form: Form, format: str) -> Contenders:
    def in_nqk(x: np.ndarray) -> Call:
        tensor = nqk.BlockTensor(form.arranged(nqk.quantize(x, format).data), format)
        return partial(nqk.dequantize, tensor, out=form.out(x.shape, np.float32))

    # gguf refuses bytes in another order, so NumPy is spared that.
    return _for_each_weight(
        form,
        nqk=in_nqk,
        numpy=lambda x: _in_gguf("dequantize", nqk.quantize(x, format).data, format),
    )
