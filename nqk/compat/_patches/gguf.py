"""The gguf package. Its classes are patched, so every name for `quantize` reaches the kernels."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from nqk.compat._libraries import Hook, IncompatibleError, Library


def _replacements(quants: ModuleType) -> dict[str, object]:
    from nqk.compat._gguf.rows import ROW_METHODS, SIZES, with_fast_float16

    served = {name: getattr(quants, name) for name in SIZES if hasattr(quants, name)}
    for name, library_class in served.items():
        if (sizes := (library_class.block_size, library_class.type_size)) != SIZES[name]:
            raise IncompatibleError(f"{name} has (values, bytes) of {sizes}, not {SIZES[name]}")
    in_groups = quants._apply_over_grouped_rows

    def all_rows_at_once(func: Callable[[Any], Any], arr: Any, otype: Any, oshape: Any) -> Any:
        if getattr(func, "__self__", None) in served.values():
            return func(arr)
        return in_groups(func, arr, otype, oshape)

    return {
        "_apply_over_grouped_rows": all_rows_at_once,
        "quantize": with_fast_float16(quants, quants.quantize),
        **{f"{owner}.{name}": method for owner in served for name, method in ROW_METHODS.items()},
    }


LIBRARY = Library(
    distribution="gguf",
    versions="0.19",
    hooks=(
        Hook(
            module="gguf.quants",
            signatures={
                "_apply_over_grouped_rows": ("func, arr, otype, oshape",),
                "quantize": ("data, qtype",),
                "LazyNumpyTensor._wrap_fn": ("fn, *, use_self=, meta_noop=",),
                "Q8_0.quantize_rows": ("rows",),
                "Q8_0.dequantize_rows": ("rows",),
                "Q8_0.quantize_blocks": ("blocks",),
                "Q8_0.dequantize_blocks": ("blocks",),
            },
            replacements=_replacements,
        ),
    ),
)
