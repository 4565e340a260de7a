"""Int8 weights whose products with uint8 activations cannot saturate.

An x86 CPU without VNNI adds the products of inputs 2i and 2i + 1 in 16 bits, with saturation. That
sum fits if the two codes add up to 128 at most, so each row's scale allows for its largest pair.
Uint8 weights would be exact too, but ONNX Runtime has no VNNI kernel for them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._storage import Quantized, Storage

_LARGEST = 127  # Two values that add up to this round to codes that add up to 128 at most.
_TRIED_FACTORS = np.linspace(1, 1.02, 12, dtype=np.float32)
_LEAST_SCALE = np.finfo(np.float32).tiny

Floats = NDArray[np.float32]


def _searched(x: Floats, least: Floats) -> Floats:
    """For each row, the scale from `least` up that has the least squared error."""

    def error(factor: np.float32) -> Any:
        steps = x / (least * factor)
        return np.square((np.rint(steps) - steps) * factor).sum(axis=1, keepdims=True)

    best: Floats = least * _TRIED_FACTORS[np.argmin([*map(error, _TRIED_FACTORS)], axis=0)]
    return best


@dataclass(frozen=True)
class PairedStorage(Storage):
    """Symmetric int8 with a scale for each row."""

    def quantize(
        self, weights: Any, importance: Any = None, global_scale: float | None = None
    ) -> Quantized:
        with np.errstate(over="ignore", invalid="ignore"):
            x = weights.astype(np.float32, copy=False)
            peaks = (np.maximum(a.max(1), -a.min(1)) for a in (x, x[:, :-1:2] + x[:, 1::2]))
            scale = np.maximum(np.maximum(*peaks) / np.float32(_LARGEST), _LEAST_SCALE)[:, None]
        if not np.isfinite(scale).all():
            raise nqk.QuantizationError(
                "a weight is NaN, infinite or too large for float32; use an undamaged copy"
            )
        scale = _searched(x, scale) if self.searches else scale
        codes = nqk.quantize_linear(x, scale.ravel(), format="int8", axis=0)
        return nqk.AffineTensor(codes, scale, np.zeros_like(scale, np.int8), "int8", x[:1].shape)
