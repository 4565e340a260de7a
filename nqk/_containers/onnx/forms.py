"""Chooses how each weight is stored, for the fastest operator that can read it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from nqk._containers.onnx.graph import attributes_of
from nqk._containers.onnx.options import OnnxOptions
from nqk._containers.onnx.pairs import PairedStorage
from nqk._containers.onnx.weights import Weight
from nqk._formats import FORMATS, NBITS_BLOCKS, ROW, full_name, with_options
from nqk._storage import DEFAULT_BLOCK, Storage

FLOAT, FLOAT16, UINT8 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8
FIRST_OPSET_WITH_DYNAMIC_QUANTIZE = 11

_INT8_BLOCKS = 128, 64  # Smaller groups' scales would add over a tenth.
_LONGEST_INTEGER_ROW = 1 << 17  # A longer one's sum may not fit an int32.
_LEAST_INTEGER_WORK = 64
"""Multiplications for each input and output. With fewer, scaling those costs more than it saves."""

Layout = Literal["MatMulNBits", "GatherBlockQuantized", "MatMulInteger", "plain", "float16"]
"""The operator whose order the arrays have. Standard operators restore the last two to floats."""


@dataclass(frozen=True)
class Form:
    layout: Layout
    storage: Storage
    shape: tuple[int, ...]
    """Of the matrix, or of the source's tensor for float16."""

    @property
    def bits(self) -> int:
        return int(self.storage.format.bits)

    @property
    def block(self) -> int:
        return self.shape[1] if self.storage.block == ROW else self.storage.block or 1

    @property
    def groups(self) -> int:
        return -(-self.shape[1] // self.block)

    @property
    def scale_type(self) -> int:
        return FLOAT16 if self.storage.scale_dtype == "float16" else FLOAT

    def parts(self, name: str = "") -> list[TensorProto]:
        """Empty initializers for the codes, the scales and any zero points."""
        if self.layout == "float16":
            return [TensorProto(name=f"{name}_float16", data_type=FLOAT16, dims=self.shape)]
        rows, groups, width = self.shape[0], self.groups, self.block * self.bits // 8
        packed = (rows, groups), (rows, -(-groups * self.bits // 8))
        lead = (rows,) if self.storage.block == ROW else (rows, groups)
        shapes: dict[str, list[tuple[int, ...]]] = {
            "MatMulNBits": [(rows, groups, width), *packed],
            "GatherBlockQuantized": [(rows, groups * width), *packed],
            "MatMulInteger": [self.shape, lead],
            "plain": [(*lead, width), (*lead, 1), (*lead, 1)],
        }
        types = (
            TensorProto.INT8 if self.layout == "MatMulInteger" else UINT8,
            self.scale_type,
            UINT8,
        )
        endings = f"Q{self.bits}", "scales", "zero_points"
        own = shapes[self.layout][: 2 + self.storage.has_zero_points]
        return [
            TensorProto(name=f"{name}_{ending}", data_type=kind, dims=dims)
            for ending, kind, dims in zip(endings, types, own, strict=False)
        ]

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes_of, self.parts()))

    def arrays(self, encoded: Any) -> list[NDArray[Any]]:
        """What some quantized rows add to each part."""
        from nqk._api.host_layouts import matmul_nbits  # Refusals need not wait for Numba.

        has_zero_points = self.storage.has_zero_points
        if self.layout == "float16":
            return [encoded]
        if self.layout in ("MatMulNBits", "GatherBlockQuantized"):
            return [*matmul_nbits(encoded, self.block, has_zero_points=has_zero_points).values()]
        codes = encoded.codes
        if padding := self.groups * self.block - self.shape[1]:
            codes = np.pad(codes, ((0, 0), (0, padding)))
        if self.bits == 4:  # The high nibbles hold a group's second half, so Concat unpacks it.
            halves = codes.reshape(-1, 2, self.block // 2)
            codes = halves[:, 0] | halves[:, 1] << 4
        return [codes, encoded.scale, encoded.zero_point][: 2 + has_zero_points]


def nbytes_of(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


@dataclass(frozen=True)
class Scheme:
    """A format with its options. Codes count from 0, so int4 and uint4 mean the same."""

    bits: int | None
    """16 for float16, and None under a size budget."""
    block: int | None
    symmetric: bool | None
    options: OnnxOptions
    opset: int

    @classmethod
    def parse(cls, format: str | None, options: OnnxOptions, opset: int) -> "Scheme":
        name, block, is_spelled, scales = with_options(format, options.block, False, None)
        known = {"int4": 4, "int8": 8, "float16": 16}
        bits = known.get(full_name(str(name)).removeprefix("u"))
        if format is not None and (scales or not bits):
            raise ValueError(f"ONNX cannot be written as {format!r}; choose int4, int8 or float16")
        symmetric = is_spelled or options.symmetric
        if bits == 16 and (block is not None or symmetric is not None or options.search_scales):
            raise ValueError("float16 has no scales, so it takes no option for them")
        if block is not None and block not in NBITS_BLOCKS and (block, bits) != (ROW, 8):
            sizes = ", ".join(map(str, NBITS_BLOCKS))
            raise ValueError(f"ONNX Runtime takes blocks of {sizes}, and for int8 a row too")
        return cls(bits, None if block is None else int(block), symmetric, options, opset)

    def __str__(self) -> str:
        if self.bits in (None, 16):
            return "float16" if self.bits else "mixed"
        block = self.block or (DEFAULT_BLOCK if self.bits == 4 else None)
        return str(Storage(FORMATS[f"int{self.bits}"], block, bool(self.symmetric)))

    def form(self, weights: Sequence[Weight], bits: int, block: int | None) -> Form:
        """For one matrix, which these weights all hold."""
        if bits == 16:
            return Form("float16", Storage(FORMATS["float16"]), tuple(weights[0].tensor.dims))
        shape, uses = weights[0].shape, [use for weight in weights for use in weight.uses]
        roles, types = {use.role for use in uses}, {use.type for use in uses}
        is_direct = all(weight.is_direct for weight in weights) and types <= {FLOAT, FLOAT16}
        has_kernel, has_products = is_direct and not self.options.standard_ops, "product" in roles
        if bits == 8 and block in (None, ROW):
            if is_direct and has_products and self._suits_integers(*shape):
                storage = PairedStorage(FORMATS["int8"], ROW, True, "float32", self._searches)
                return Form("MatMulInteger", storage, shape)
            block = block or next((n for n in _INT8_BLOCKS if shape[1] % n == 0), ROW)
            has_kernel &= not has_products  # With 8 bits, MatMulNBits may be slower than floats.
        elif bits == 8 and has_products and self.options.float_activations and not self.block:
            has_kernel = False
        layout: Layout = "plain"
        if block != ROW:
            sizes = [n for n in NBITS_BLOCKS if n <= min(block or DEFAULT_BLOCK, shape[1])]
            whole = [n for n in sizes if shape[1] % n == 0]  # A lookup cannot drop padding.
            block = max(whole if whole and "table" in roles else sizes)
            if has_kernel and (whole or "table" not in roles):
                layout = "MatMulNBits" if has_products else "GatherBlockQuantized"
        # Before Gemm's alpha scales it, a product may not fit float16.
        has_alpha = any(attributes_of(use.node).get("alpha", 1) != 1 for use in uses)
        is_half = layout != "plain" and types == {FLOAT16} and not has_alpha
        scales = "float16" if is_half else "float32"
        format = FORMATS[f"uint{bits}"]
        return Form(
            layout, Storage(format, block, bool(self.symmetric), scales, self._searches), shape
        )

    @property
    def _searches(self) -> bool:
        return bool(self.options.search_scales)

    def _suits_integers(self, rows: int, columns: int) -> bool:
        is_too_old = self.options.standard_ops and self.opset < FIRST_OPSET_WITH_DYNAMIC_QUANTIZE
        return (
            not (self.options.float_activations or self.symmetric is False or is_too_old)
            and rows * columns >= _LEAST_INTEGER_WORK * (rows + columns)
            and columns <= _LONGEST_INTEGER_ROW
        )
