"""Affine quantization over blocks of any shape, as a NumPy user would write it."""

import numpy as np

Sizes = tuple[int, ...]


def _divides(block: Sizes, shape: Sizes) -> bool:
    return not any(n % size for n, size in zip(shape, block, strict=True))


def _split(array: np.ndarray, block: Sizes) -> np.ndarray:
    """A view whose odd axes run within a block."""
    pairs = zip(array.shape, block, strict=True)
    return array.reshape([length for n, size in pairs for length in (n // size, size)])


def _extreme(function: np.ufunc, x: np.ndarray, block: Sizes) -> np.ndarray:
    if _divides(block, x.shape):
        return function.reduce(_split(x, block), tuple(range(1, 2 * x.ndim, 2)))
    for axis, size in enumerate(block):
        if size > 1:
            x = function.reduceat(x, np.arange(0, x.shape[axis], size), axis)
    return x


def _aligned(block: Sizes, arrays: list[np.ndarray], *parameters: np.ndarray) -> list[np.ndarray]:
    """The arrays and then the parameters, in shapes that broadcast. Ragged blocks need a repeat."""
    shape = arrays[0].shape
    if _divides(block, shape):
        ones = (1,) * len(block)
        return [_split(a, block) for a in arrays] + [_split(p, ones) for p in parameters]
    for axis, (n, size) in enumerate(zip(shape, block, strict=True)):
        if 1 < size < n:
            first = (*[slice(None)] * axis, slice(n))
            parameters = tuple(p.repeat(size, axis)[first] for p in parameters)
    return [*arrays, *parameters]


def encode(x, scale, zero_point, block: Sizes, out: np.ndarray, highest: int = 255) -> np.ndarray:
    x, codes, scale, zero_point = _aligned(block, [x, out], scale, zero_point)
    codes[...] = np.clip(np.rint(x / scale) + zero_point, 0, highest)
    return out


def decode(codes, scale, zero_point, block: Sizes, out: np.ndarray) -> np.ndarray:
    codes, values, scale, zero_point = _aligned(block, [codes, out], scale, zero_point)
    np.multiply(codes.astype(np.float32) - zero_point, scale, out=values)
    return out


def quantize(x: np.ndarray, block: Sizes, highest: int) -> np.ndarray:
    low = np.minimum(_extreme(np.minimum, x, block), 0)
    scale = (np.maximum(_extreme(np.maximum, x, block), 0) - low) / highest
    return encode(x, scale, np.rint(-low / scale), block, np.empty_like(x, np.uint8), highest)
