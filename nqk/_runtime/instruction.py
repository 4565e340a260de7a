"""Functions of compiled code that are written directly as LLVM instructions.

Unlike Numba's overloads these compile nothing of their own, which keeps kernels quick to build.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing import templates

# The result's Numba type, and `generate(context, builder, *values)`, which returns its value.
Emitted: TypeAlias = tuple[Any, Callable[..., Any]]
Emitter: TypeAlias = Callable[..., Emitted | None]

I32, I64 = ir.IntType(32), ir.IntType(64)


def register(function: Any, emit: Emitter, *patterns: tuple[Any, ...]) -> None:
    """Compile calls of `function` by `emit`, which gets their types and may decline with None."""

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = function
        prefer_literal = True

        def generic(self, arguments: tuple[Any, ...], _: object) -> Any:
            emitted = emit(*arguments)
            return emitted and emitted[0](*arguments)

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        emitted = emit(*signature.args)
        assert emitted is not None
        value = emitted[1](context, builder, *values)
        return context.get_dummy_value() if value is None else value

    templates.infer(Template)
    templates.infer_global(function, types.Function(Template))
    for pattern in patterns:
        extending.lower_builtin(function, *pattern)(lower)


def instruction(emit: Emitter) -> Callable[..., Any]:
    """A new function for compiled code. Its parameters are those of `emit`, as values."""

    def function(*_: object) -> Any:
        raise TypeError(f"{emit.__name__} exists only in compiled code")

    function.__name__, function.__doc__ = emit.__name__, emit.__doc__
    register(function, emit, (types.VarArg(types.Any),))
    return function


def mangled(llvm_type: Any) -> str:
    """A type as it is spelled in the name of an LLVM intrinsic."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return str(llvm_type.intrinsic_name)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def shuffled(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    """The lanes of `first` followed by `second`, picked by constant `indices`."""
    mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
    return builder.shuffle_vector(first, second, mask)


def repeated(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with `value` in every lane."""
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, value, I32(0))
    return shuffled(builder, first, empty, [0] * lanes)
