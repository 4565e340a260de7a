"""A SIMD vector type for Numba, with Python's operators.

LLVM will not vectorize a float reduction without fastmath, so kernels spell their vectors out.
LLVM then lowers them for any CPU. A number beside a vector takes the vector's element type, so
nothing is ever promoted: float32 lanes stay float32, and integers wrap at their own width.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types

from nqk._runtime import target
from nqk._runtime.instruction import Emitted, repeated
from nqk._runtime.internals import converted, define_instruction

LANES = 16
# Where there are registers to spare, four vectors side by side hide a long chain's latency.
WIDE = 4 * LANES if target.HAS_AVX512 else LANES
PAIR = 2 * LANES

# Vectors exist only in compiled code, where Numba checks their types.
Vector: TypeAlias = Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int = LANES) -> None:
        self.element = element
        self.lanes = lanes
        super().__init__(f"{element}x{lanes}")

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, types.Float)

    @property
    def is_signed(self) -> bool:
        return bool(getattr(self.element, "signed", False))


def lanes_of(element: Any, lanes: int) -> Any:
    """LLVM's type. One lane is a plain number, since LLVM vectorizes only loops over those."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, lanes_of(element, vector.lanes))


def common_type(*operands: Any) -> VectorType | None:
    """The one vector type among `operands`, if the others are numbers that it can hold."""
    vectors = {operand for operand in operands if isinstance(operand, VectorType)}
    if len(vectors) != 1:
        return None
    (vector,) = vectors
    scalars = (types.Number if vector.is_float else types.Integer, types.Boolean)
    fits = all(operand == vector or isinstance(operand, scalars) for operand in operands)
    return vector if fits else None


def as_vector(context: Any, builder: Any, value: Any, given: Any, vector: VectorType) -> Any:
    if isinstance(given, VectorType):
        return value
    number = converted(context, builder, value, given, vector.element)
    return number if vector.lanes == 1 else repeated(builder, number, vector.lanes)


def lanewise(operation: Callable[..., Any], *operands: Any, result: Any = None) -> Emitted | None:
    """Emit `operation(builder, vector type, *values)`, with numbers spread over the lanes."""
    vector = common_type(*operands)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(values, operands, strict=True)
        return operation(builder, vector, *(as_vector(context, builder, *p, vector) for p in pairs))

    return VectorType(result or vector.element, vector.lanes), generate


def compare(builder: Any, vector: VectorType, symbol: str, left: Any, right: Any) -> Any:
    if vector.is_float:
        emit = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    else:
        emit = builder.icmp_signed if vector.is_signed else builder.icmp_unsigned
    return emit(symbol, left, right)


def _define_binary(function: Any, operation: Callable[..., Any], result: Any = None) -> None:
    def emit(*operands: Any) -> Emitted | None:
        return lanewise(operation, *operands, result=result)

    define_instruction(function, emit)


def _define_arithmetic(name: str, floats: str, signed: str, unsigned: str = "") -> None:
    def operation(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        integers = signed if vector.is_signed else unsigned or signed
        return getattr(builder, floats if vector.is_float else integers)(left, right)

    _define_binary(getattr(operator, f"__{name}__"), operation)
    _define_binary(getattr(operator, f"__i{name}__"), operation)


def _define_comparison(name: str, symbol: str) -> None:
    def operation(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        return compare(builder, vector, symbol, left, right)

    _define_binary(getattr(operator, name), operation, types.boolean)


def _negate(builder: Any, vector: VectorType, value: Any) -> Any:
    return builder.fneg(value) if vector.is_float else builder.sub(value.type(None), value)


def _invert(builder: Any, _: VectorType, value: Any) -> Any:
    return builder.not_(value)


for _row in (
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("and", "", "and_"),
    ("or", "", "or_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "ashr", "lshr"),
):
    _define_arithmetic(*_row)
for _pair in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="), ("ne", "!=")):
    _define_comparison(*_pair)
define_instruction(operator.neg, lambda vector: lanewise(_negate, vector))
define_instruction(operator.invert, lambda vector: lanewise(_invert, vector))
