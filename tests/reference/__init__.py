"""reference_c/ on NumPy arrays, with nqk's names and defaults. It never imports nqk.

Arguments are taken to be valid. Data that cannot be quantized raises `Refused`.
"""

from tests.reference import affine, blocks
from tests.reference.affine import (
    Affine,
    dequantize_linear,
    pack_bits,
    quantize_linear,
    unpack_bits,
)
from tests.reference.binding import Refused
from tests.reference.elementwise import cast, round, round_activations
from tests.reference.solver import Gptq, cholesky, gptq, hessian, product, substitute

__all__ = [
    "Affine",
    "Gptq",
    "Refused",
    "cast",
    "cholesky",
    "dequantize",
    "dequantize_linear",
    "gptq",
    "hessian",
    "pack_bits",
    "product",
    "quantize",
    "quantize_linear",
    "round",
    "round_activations",
    "substitute",
    "unpack_bits",
]


def _family(format):
    return blocks if blocks.is_block_format(format) else affine


def quantize(x, format, **options):
    return _family(format).quantize(x, format, **options)


def dequantize(q, **options):
    return _family(q.format).dequantize(q, **options)
