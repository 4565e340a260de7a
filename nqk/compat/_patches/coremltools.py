"""coremltools. Its weight and activation quantizers all go through these functions."""

from types import ModuleType

from nqk.compat._libraries import Hook, Library, forwarding

_REPLACED = {
    "compute_qparams": ("weight, nbits, signed, quantization_mode, dtype, block_sizes",),
    "compute_qparams_by_dtype": ("weight, dtype, quantization_mode, block_sizes",),
    "dequantize_by_scale_and_zp": ("quantized_data, scale, zero_point, axis=",),
    "quantize_weight": ("weight, axes, nbits, signed, quantization_mode, dtype",),
    "quantize_weight_by_dtype": ("weight, axes, dtype, quantization_mode",),
}


def _replacements(utils: ModuleType) -> dict[str, object]:
    return {name: forwarding(getattr(utils, name), "coremltools") for name in _REPLACED}


LIBRARY = Library(
    distribution="coremltools",
    versions="9.0",
    hooks=(
        Hook(
            module="coremltools.optimize._utils",
            signatures={**_REPLACED, "promote_rank_to_same_as_data": ("param, data, axis",)},
            replacements=_replacements,
        ),
    ),
)
