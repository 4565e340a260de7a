"""`nqk.pack`: a matrix's arrays as other programs read them. Each row is one output's weights."""

from typing import Literal, get_args

import numpy as np

from nqk._api.arrays import Array, clean
from nqk._api.packing import pack_low_bits
from nqk._api.results import AffineTensor, GptqResult, check_fields_fit, with_arrays
from nqk._errors import unknown_name
from nqk._formats import COMPRESSED_MINIFLOATS, FORMATS, MICROSCALED, NBITS_BLOCKS

Layout = Literal["compressed-tensors", "matmul_nbits", "gptq", "gptq_v2"]


def _bits(q: AffineTensor) -> int:
    return int(FORMATS[q.format].bits)


def _from_zero(codes: Array, bits: int) -> Array:
    """Every reader counts integer codes from 0."""
    bytes_ = codes.view(np.uint8)
    return bytes_ + np.uint8(1 << bits - 1) if codes.dtype == np.int8 else bytes_


def _packed_rows(codes: Array, bits: int, multiple: int) -> Array:
    """Bytes, after each row is padded to a `multiple` of codes."""
    codes = _from_zero(clean(codes), bits)
    if padding := -codes.shape[1] % multiple:
        codes = np.pad(codes, ((0, 0), (0, padding)))
    return pack_low_bits(codes, bits).reshape(len(codes), -1)


def _words(codes: Array, bits: int) -> Array:
    return _packed_rows(codes, bits, 32 // bits if 32 % bits == 0 else 32).view("<i4")


def compressed_tensors(q: AffineTensor, *, has_zero_points: bool) -> dict[str, Array]:
    bits, scale = _bits(q), q.scale
    arrays = {
        "weight_scale": scale.view(np.uint8) if scale.dtype.name.endswith("e8m0fnu") else scale
    }
    if q.format == "float8_e4m3fn":
        return arrays | {"weight": q.codes}
    if "int" not in q.format:
        arrays["weight_packed"] = _packed_rows(q.codes, bits, 1)
        if scale.dtype.name == "float8_e4m3fn":
            arrays["weight_global_scale"] = np.array([q.global_scale or 1], "<f4")
        return arrays
    arrays |= {"weight_packed": _words(q.codes, bits), "weight_shape": np.array(q.shape, "<i8")}
    if has_zero_points:
        arrays["weight_zero_point"] = clean(_words(q.zero_point.T, bits).T)
    return arrays


def matmul_nbits(q: AffineTensor, block: int, *, has_zero_points: bool) -> dict[str, Array]:
    bits = _bits(q)
    arrays = {
        "B": _packed_rows(q.codes, bits, block).reshape(*q.scale.shape, -1),
        "scales": q.scale,
    }
    if has_zero_points:
        arrays["zero_points"] = _packed_rows(q.zero_point, bits, 8 // bits)
    return arrays


def _gptq(q: AffineTensor, *, is_second_version: bool) -> dict[str, Array]:
    bits, zeros = _bits(q), _from_zero(q.zero_point, _bits(q))
    _need(
        all(n * bits % 32 == 0 for n in q.shape),
        f"whole words on both axes, not {q.shape}; pad each to a multiple of 32",
    )
    if not is_second_version:
        _need(
            bool(zeros.all()),
            "zero points above the lowest code, as it stores each less 1; use gptq_v2",
        )
        zeros = zeros - np.uint8(1)
    in_order = np.arange(q.shape[1], dtype=np.int32) // q.block[1]
    return {
        "qweight": clean(_words(q.codes, bits).T),
        "qzeros": _words(zeros.T, bits),
        "scales": clean(q.scale.T),
        "g_idx": in_order if q.group_index is None else q.group_index,
    }


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"this layout needs {what}")


def _check_compressible(q: AffineTensor) -> None:
    if usual := MICROSCALED.get(q.scale.dtype.name):
        is_known = (q.format, q.scale.dtype.name) in COMPRESSED_MINIFLOATS
        _need(is_known and q.block[1] == usual.block, "MXFP8, MXFP6, MXFP4 or NVFP4 as they come")
    else:
        is_known = q.format == "float8_e4m3fn" or ("int" in q.format and _bits(q) in (4, 8))
        _need(is_known, f"integers of 4 or 8 bits, fp8, MX or NVFP4, not {q.format}")
    _need(q.shape[1] % q.block[1] == 0, f"rows of whole blocks, not {q.shape[1]} by {q.block[1]}")


def pack(result: AffineTensor | GptqResult[AffineTensor], layout: Layout) -> dict[str, Array]:
    """A quantized `(outputs, inputs)` matrix as the named arrays that another program reads.

    `layout` is "compressed-tensors", "matmul_nbits" for ONNX Runtime, "gptq" or "gptq_v2". The
    first two have no zero points for a symmetric result. What a layout cannot hold is an error.

    >>> q = nqk.quantize(np.ones((8, 64), np.float32), "uint4:32")
    >>> {name: array.shape for name, array in nqk.pack(q, "matmul_nbits").items()}
    {'B': (8, 2, 16), 'scales': (8, 2), 'zero_points': (8, 1)}
    """
    q = with_arrays(result.tensor if isinstance(result, GptqResult) else result)
    name = (
        str(layout).lower().replace("matmulnbits", "matmul_nbits").replace("_tensors", "-tensors")
    )
    if name not in (known := get_args(Layout)):
        raise unknown_name("layout", layout, known)
    if not isinstance(q, AffineTensor):
        raise TypeError(
            f"result must be an AffineTensor, not {type(q).__name__};"
            " quantize to a format such as uint4:32, since GGUF's formats are packed already"
        )
    bits = check_fields_fit(q).bits
    _need(len(q.shape) == 2 and q.codes.size > 0, f"a matrix, not shape {q.shape}")
    _need(q.block[0] == 1, "blocks within a row, such as block=32 or block='row'")
    if name.startswith("gptq"):
        _need("int" in q.format and bits in (2, 3, 4, 8), "integers of 2, 3, 4 or 8 bits")
        return _gptq(q, is_second_version=name == "gptq_v2")
    _need(q.group_index is None, "columns in their own order; give gptq static_groups=True")
    is_shifted = "int" in q.format and bool((_from_zero(q.zero_point, bits) != 1 << bits - 1).any())
    if name == "compressed-tensors":
        _check_compressible(q)
        return compressed_tensors(q, has_zero_points=is_shifted)
    _need("int" in q.format and bits in (2, 4, 8), "integers of 2, 4 or 8 bits")
    is_row = q.block[1] == q.shape[1]
    block = next((n for n in NBITS_BLOCKS if n == q.block[1] or (is_row and n > q.block[1])), 0)
    _need(block > 0, f"blocks of 16, 32, 64, 128 or 256, not {q.block[1]}")
    return matmul_nbits(q, block, has_zero_points=is_shifted)
