"""Keras. `model.quantize("gptq")` solves each layer in this one function."""

from types import ModuleType

from nqk.compat._libraries import Hook, Library, forwarding

_OPTIONS = "blocksize=, group_size=, activation_order=, order_metric=, compute_scale_zero="


def _replacements(gptq: ModuleType) -> dict[str, object]:
    return {"gptq_quantize_matrix": forwarding(gptq.gptq_quantize_matrix, "keras")}


LIBRARY = Library(
    distribution="keras",
    versions="3.15 and 3.16",
    hooks=(
        Hook(
            module="keras.src.quantizers.gptq",
            signatures={
                "gptq_quantize_matrix": (
                    f"weights_transpose, inv_hessian, *, {_OPTIONS}",
                    f"weights_transpose, hessian, *, {_OPTIONS}",
                )
            },
            replacements=_replacements,
        ),
    ),
)
