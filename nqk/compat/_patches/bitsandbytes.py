"""bitsandbytes' 4-bit functions, which `Linear4bit` and transformers' `load_in_4bit` call."""

from functools import wraps
from types import ModuleType
from typing import Any

from nqk.compat._libraries import Hook, Library, forwarding


def _functions(functional: ModuleType) -> dict[str, object]:
    names = "quantize_4bit", "dequantize_4bit"
    return {name: forwarding(getattr(functional, name), "bitsandbytes") for name in names}


def _product(autograd: ModuleType) -> dict[str, object]:
    """A layer's forward pass restores its weights without `dequantize_4bit`."""

    @wraps(original := autograd.matmul_4bit)
    def matmul_4bit(A: Any, B: Any, quant_state: Any, out: Any = None, bias: Any = None) -> Any:
        from nqk.compat.bitsandbytes import _plain_product

        product = _plain_product(A, B, quant_state, bias) if out is None else None
        return original(A, B, quant_state, out, bias) if product is None else product

    return {"matmul_4bit": matmul_4bit}


LIBRARY = Library(
    distribution="bitsandbytes",
    versions="0.51",
    hooks=(
        Hook(
            module="bitsandbytes.functional",
            signatures={
                "quantize_4bit": (
                    "A, absmax=, out=, blocksize=, compress_statistics=, quant_type=,"
                    " quant_storage=",
                ),
                "dequantize_4bit": ("A, quant_state=, absmax=, out=, blocksize=, quant_type=",),
            },
            replacements=_functions,
        ),
        Hook(
            module="bitsandbytes.autograd._functions",
            signatures={"matmul_4bit": ("A, B, quant_state, out=, bias=",)},
            replacements=_product,
        ),
    ),
)
