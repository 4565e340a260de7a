"""The format table: one row for each format, read by the API, the tests and the command line."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from nqk._errors import unknown_name

ROW = -1
"""As a block's size: all of an axis."""
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


@dataclass(frozen=True)
class Format:
    """What every format tells of itself."""

    name: str
    bits: float
    """Bits for each weight, without scales that are stored apart from the codes."""
    summary: str
    activations: str = field(default="float32", kw_only=True)
    """The type to which llama.cpp's CPU back end rounds the inputs of a matrix in this format."""

    def __str__(self) -> str:
        return self.summary


@dataclass(frozen=True)
class IntegerFormat(Format):
    """Integer codes on an evenly spaced grid."""

    bits: int
    signed: bool

    @cached_property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @cached_property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type of an array that holds one code in each element."""
        return np.dtype(("i" if self.signed else "u") + ("1" if self.bits <= 8 else "2"))


@dataclass(frozen=True)
class FloatFormat(Format):
    """A sign, an exponent and a mantissa."""

    bits: int
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class MinifloatFormat(FloatFormat):
    """Floats of at most 8 bits, one in each byte. They also serve as codes under a scale."""

    mantissa_bits: int
    bias: int
    largest: float
    specials: Literal["ieee", "nan", "nan_for_negative_zero", "none"]
    """Which codes are not finite numbers."""


@dataclass(frozen=True)
class NormalFormat(Format):
    """Codes that name levels from -1 to 1, spaced as normally distributed weights are."""

    bits: int
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class ExponentFormat(Format):
    """Powers of two, with no sign and no zero. They serve as scales."""

    bits: int
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class BlockFormat(Format):
    """One of ggml's formats: blocks of bytes that each hold a run of codes with their scales."""

    block_size: int
    block_bytes: int
    ggml_type: int
    uses_importance: bool
    needs_importance: bool = False
    """Whether llama-quantize refuses to give a block's matrices this type without importance."""
    takes_gptq: bool = False
    equals_ggml: bool = True
    """Whether the bytes are ggml's own. Either way, ggml decodes them as nqk does."""
    fallback: str | None = None
    """What a GGUF tensor gets if its rows do not fill a block. None means float16."""
    float16_at: tuple[int, ...] = (0,)
    """The bytes of a block at which its float16 scale and minimum start."""


def _integer(bits: int, signed: bool) -> IntegerFormat:
    name, sign = (f"int{bits}", "signed") if signed else (f"uint{bits}", "unsigned")
    return IntegerFormat(name, bits, f"{bits}-bit {sign} integers with a scale per block", signed)


def _finfo(scalar_type: type) -> Any:
    return ml_dtypes.finfo(scalar_type)  # type: ignore[no-untyped-call]


def _float(scalar_type: type) -> FloatFormat:
    dtype, info = np.dtype(scalar_type), _finfo(scalar_type)
    summary = f"floats with {info.nexp} exponent and {info.nmant} mantissa bits"
    activations = "bfloat16" if dtype.name == "bfloat16" else "float32"
    return FloatFormat(dtype.name, info.bits, summary, dtype, activations=activations)


def _minifloat(scalar_type: type, specials: Any) -> MinifloatFormat:
    row, info = _float(scalar_type), _finfo(scalar_type)
    fields = row.name, row.bits, row.summary, row.dtype
    return MinifloatFormat(*fields, info.nmant, 1 - info.minexp, float(info.max), specials)


def _block(
    name: str, ggml_type: int, size: int, nbytes: int, summary: str, **abilities: Any
) -> BlockFormat:
    usual: dict[str, Any] = {"uses_importance": True, "takes_gptq": True}
    usual["activations"] = "q8_k" if size == 256 else "q8_0"
    return BlockFormat(
        name, 8 * nbytes / size, summary, size, nbytes, ggml_type, **usual | abilities
    )


_with_minimum = partial(_block, float16_at=(0, 2))
_unsearched = partial(_block, uses_importance=False, takes_gptq=False)
_codebook = partial(_block, needs_importance=True, equals_ggml=False, fallback="iq4_nl")

_ROWS: list[Format] = [
    *(_integer(bits, signed) for signed in (True, False) for bits in (2, 3, 4, 5, 6, 7, 8, 16)),
    *map(_float, (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)),
    _minifloat(ml_dtypes.float8_e4m3fn, "nan"),
    _minifloat(ml_dtypes.float8_e4m3fnuz, "nan_for_negative_zero"),
    _minifloat(ml_dtypes.float8_e5m2, "ieee"),
    _minifloat(ml_dtypes.float8_e5m2fnuz, "nan_for_negative_zero"),
    _minifloat(ml_dtypes.float6_e2m3fn, "none"),
    _minifloat(ml_dtypes.float6_e3m2fn, "none"),
    _minifloat(ml_dtypes.float4_e2m1fn, "none"),
    ExponentFormat(E8M0.name, 8, "powers of two, for the scales of MX formats", E8M0),
    NormalFormat("nf4", 4, "16 normally spaced levels with a scale per block", np.dtype(np.uint8)),
    _block("q4_0", 2, 32, 18, "4-bit codes with a scale for every 32"),
    _with_minimum(
        "q4_1", 3, 32, 20, "4-bit codes with a scale and a minimum for every 32", activations="q8_1"
    ),
    _block("q5_0", 6, 32, 22, "5-bit codes with a scale for every 32"),
    _with_minimum(
        "q5_1", 7, 32, 24, "5-bit codes with a scale and a minimum for every 32", activations="q8_1"
    ),
    _block("q8_0", 8, 32, 34, "8-bit codes with a scale for every 32", uses_importance=False),
    _block(
        "q2_k",
        10,
        256,
        84,
        "2-bit codes with a 4-bit scale and minimum for every 16",
        fallback="q4_0",
        float16_at=(80, 82),
    ),
    _block(
        "q3_k",
        11,
        256,
        110,
        "3-bit codes with a 6-bit scale for every 16",
        fallback="q4_0",
        float16_at=(108,),
    ),
    _with_minimum(
        "q4_k",
        12,
        256,
        144,
        "4-bit codes with a 6-bit scale and minimum for every 32",
        fallback="q5_0",
    ),
    _with_minimum(
        "q5_k",
        13,
        256,
        176,
        "5-bit codes with a 6-bit scale and minimum for every 32",
        fallback="q5_1",
    ),
    _block(
        "q6_k",
        14,
        256,
        210,
        "6-bit codes with an 8-bit scale for every 16",
        fallback="q8_0",
        float16_at=(208,),
    ),
    _block("iq4_nl", 20, 32, 18, "16 unevenly spaced levels with a scale for every 32"),
    _block(
        "iq4_xs",
        23,
        256,
        136,
        "16 unevenly spaced levels with a 6-bit scale for every 32",
        fallback="iq4_nl",
    ),
    _codebook("iq1_s", 19, 256, 50, "one of 2048 words of -1, 0 and 1 for every 8"),
    _codebook("iq1_m", 29, 256, 56, "the words of iq1_s, with a scale for every 16", float16_at=()),
    _codebook("iq2_xxs", 16, 256, 66, "signs, and one of 256 words of magnitudes for every 8"),
    _codebook("iq2_xs", 17, 256, 74, "signs, and one of 512 words of magnitudes for every 8"),
    _codebook("iq2_s", 22, 256, 82, "signs, and one of 1024 words of magnitudes for every 8"),
    _codebook("iq3_xxs", 18, 256, 98, "signs, and one of 256 words of magnitudes for every 4"),
    _codebook(
        "iq3_s",
        21,
        256,
        110,
        "signs, and one of 512 words of magnitudes for every 4",
        needs_importance=False,
    ),
    _unsearched("q1_0", 41, 128, 18, "signs with a scale for every 128", fallback="q4_0"),
    _unsearched("q2_0", 42, 64, 18, "-1, 0, 1 or 2 with a scale for every 64", fallback="q4_0"),
    _unsearched(
        "tq1_0", 34, 256, 54, "-1, 0 or 1, five to a byte", fallback="q4_0", float16_at=(52,)
    ),
    _unsearched(
        "tq2_0", 35, 256, 66, "-1, 0 or 1, four to a byte", fallback="q4_0", float16_at=(64,)
    ),
    _unsearched(
        "mxfp4", 39, 32, 17, "4-bit floats with a power of two for every 32", float16_at=()
    ),
    _unsearched(
        "nvfp4", 40, 64, 36, "4-bit floats with an 8-bit float for every 16", float16_at=()
    ),
]

FORMATS: Mapping[str, Format] = MappingProxyType({row.name: row for row in _ROWS})
BLOCK_FORMATS = tuple(row for row in _ROWS if isinstance(row, BlockFormat))
SOLVABLE = tuple(row.name for row in BLOCK_FORMATS if row.takes_gptq)
NEED_IMPORTANCE = frozenset(row.name for row in BLOCK_FORMATS if row.needs_importance)

ACTIVATION_BLOCKS = {"q8_0": (32, True), "q8_1": (32, True), "q8_k": (256, False)}
"""How many activations share a scale, and whether that is stored as float16."""

NVFP4_WARNING_ERROR = 0.2  # twice its usual relative error
SCALES = ("float32", "float16", "bfloat16")


class Microscaling(NamedTuple):
    block: int
    """Unless another is asked for."""
    formats: tuple[str, ...]


MICROSCALED = {
    E8M0.name: Microscaling(
        32, ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")
    ),
    "float8_e4m3fn": Microscaling(16, ("float4_e2m1fn",)),
}
"""By the type of the scales."""
NBITS_BLOCKS = (16, 32, 64, 128, 256)
"""Those that ONNX Runtime takes."""
COMPRESSED_MINIFLOATS = {
    ("float8_e4m3fn", "float8_e8m0fnu"): "mxfp8-quantized",
    ("float6_e2m3fn", "float8_e8m0fnu"): "mxfp6-pack-quantized",
    ("float4_e2m1fn", "float8_e8m0fnu"): "mxfp4-pack-quantized",
    ("float4_e2m1fn", "float8_e4m3fn"): "nvfp4-pack-quantized",
}
"""By the codes' and the scales' types: compressed-tensors' name for the layout."""

_SHORT_NAMES = {
    **dict.fromkeys(("fp32", "f32"), "float32"),
    **dict.fromkeys(("fp16", "f16"), "float16"),
    **dict.fromkeys(("fp8", "float8"), "float8_e4m3fn"),
    **{"bf16": "bfloat16", "fp6": "float6_e2m3fn", "fp4": "float4_e2m1fn", "e8m0": E8M0.name},
}
# ggml lays MXFP4 out in its own way, and its NVFP4 has no global scale.
_GGMLS = {"ggml_mxfp4": "mxfp4", "ggml_nvfp4": "nvfp4"}
_ELEMENTS_AND_SCALES = {
    "mxfp8": ("fp8", "e8m0"),
    "mxfp6": ("fp6", "e8m0"),
    "ocp_mxfp4": ("fp4", "e8m0"),
    "nvidia_nvfp4": ("fp4", "fp8"),
}

_Family = TypeVar("_Family", bound=Format)


def short_name(name: str) -> str:
    return next((short for short, full in _SHORT_NAMES.items() if full == name), name)


def full_name(name: str) -> str:
    """In lower case, and with a short name such as bf16 spelled out."""
    return _SHORT_NAMES.get(name := name.lower()) or _GGMLS.get(name, name)


def find_format(
    format: object,
    family: type[_Family] | tuple[type[_Family], ...],
    role: str = "format",
    among: Collection[str] = FORMATS,
) -> _Family:
    """The row of `family` that a name in any letter case, a dtype or a row stands for."""
    name = _name_of(format)
    row = FORMATS.get(name)
    if isinstance(row, family) and name in among:
        return row
    known = [row.name for row in _ROWS if isinstance(row, family) and row.name in among]
    if row is None:
        raise unknown_name(role, format, known)
    raise ValueError(f"{name} cannot be the {role} here; choose from {', '.join(known)}")


class Spelling(NamedTuple):
    """A format with its options, as in `uint4:32`, `int8:row:symmetric` or `fp4:16:fp8`."""

    name: str
    block: int | None = None
    symmetric: bool = False
    scale_dtype: str | None = None


@lru_cache(maxsize=256)
def spelled_out(text: str) -> Spelling:
    name, *options = (part.strip() for part in text.lower().split(":"))
    if name in _ELEMENTS_AND_SCALES:
        name, scales = _ELEMENTS_AND_SCALES[name]
        options.append(scales)
    found: dict[str, Any] = {}
    for option in map(full_name, options):
        if option == "row" or (option.isdecimal() and int(option) > 0):
            found["block"] = ROW if option == "row" else int(option)
        elif option == "symmetric":
            found["symmetric"] = True
        elif option in (*SCALES, *MICROSCALED):
            found["scale_dtype"] = option
    if len(found) < len(options):
        raise ValueError(
            f"{text}: write {name}[:BLOCK][:symmetric][:SCALE_TYPE],"
            " where BLOCK is a positive number or 'row'"
        )
    return Spelling(full_name(name), **found)


def with_options(
    format: Any, block: Any, symmetric: bool, scale_dtype: Any
) -> tuple[Any, Any, bool, Any]:
    """The same four, with any options that the format spells moved to their places."""
    if isinstance(block, str):
        if block.lower() != "row":
            raise TypeError(f"block must be None, 'row', a whole number or a tuple, not {block!r}")
        block = ROW
    if not isinstance(format, str) or format in FORMATS:
        return format, block, symmetric, scale_dtype
    own = spelled_out(format)
    if own.block and block is not None and not np.array_equal(block, own.block):
        raise ValueError(f"{format} has its block already, so give no other")
    if own.scale_dtype and scale_dtype is not None and _name_of(scale_dtype) != own.scale_dtype:
        raise ValueError(f"{format} has its type of scales already, so leave out scale_dtype")
    return own.name, own.block or block, symmetric or own.symmetric, own.scale_dtype or scale_dtype


_NAME_OF_TYPE = {
    spelling: row.name
    for row in _ROWS
    if isinstance(row, FloatFormat)
    for spelling in (row.dtype, row.dtype.type)
}


def _name_of(format: Any) -> str:
    if isinstance(format, str):
        return full_name(format)
    if isinstance(format, Format):
        return format.name
    if isinstance(format, type | np.dtype):
        # `dtype.name` takes microseconds, which a small call would notice.
        return _NAME_OF_TYPE.get(format) or np.dtype(format).name
    return str(format).removeprefix("torch.")
