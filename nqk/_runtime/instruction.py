"""Functions of compiled code that are written directly as LLVM instructions.

Unlike Numba's overloads these compile nothing of their own, which keeps kernels quick to build.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from nqk._runtime.internals import Emitted as Emitted
from nqk._runtime.internals import Emitter, define_instruction, forbid_unrolling

I32, I64 = ir.IntType(32), ir.IntType(64)


def instruction(emit: Emitter) -> Callable[..., Any]:
    """A new function for compiled code. Its parameters are those of `emit`, as values."""

    def function(*_: object) -> Any:
        raise TypeError(f"{emit.__name__} exists only in compiled code")

    function.__name__, function.__doc__ = emit.__name__, emit.__doc__
    define_instruction(function, emit)
    return function


def mangled(llvm_type: Any) -> str:
    """A type as it is spelled in the name of an LLVM intrinsic."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return str(llvm_type.intrinsic_name)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, values)


def shuffled(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    """The lanes of `first` followed by `second`, picked by constant `indices`."""
    mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
    return builder.shuffle_vector(first, second, mask)


def repeated(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with `value` in every lane."""
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, value, I32(0))
    return shuffled(builder, first, empty, [0] * lanes)


def repeat(builder: Any, count: int, body: Callable[[Any], None]) -> None:
    """A loop that is never unrolled. `body` emits one turn, and is given its number."""
    before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    turn = builder.phi(I64)
    body(turn)
    following = builder.add(turn, I64(1))
    turn.add_incoming(I64(0), before)
    turn.add_incoming(following, builder.block)
    goes_on = builder.icmp_signed("<", following, I64(count))
    forbid_unrolling(builder, builder.cbranch(goes_on, loop, after))
    builder.position_at_end(after)
