"""Functions that work on each lane of a vector by itself."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from nqk._runtime.instruction import Emitted, call, instruction, mangled
from nqk._runtime.vector import VectorType, as_vector, common_type, compare, lanes_of, lanewise


def _llvm_function(name: str) -> Callable[..., Any]:
    def operation(builder: Any, _: VectorType, *values: Any) -> Any:
        return call(builder, f"llvm.{name}.{mangled(values[0].type)}", values[0].type, *values)

    return instruction(lambda *operands: lanewise(operation, *operands))


absolute = _llvm_function("fabs")
ceil = _llvm_function("ceil")
copysign = _llvm_function("copysign")
floor = _llvm_function("floor")
fma = _llvm_function("fma")
# `rint` follows the rounding mode, which is nearest even in every kernel. Unlike `roundeven`,
# every C library has it, for CPUs without the instruction.
round_half_even = _llvm_function("rint")
sqrt = _llvm_function("sqrt")
trunc = _llvm_function("trunc")


def lesser(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
    return builder.select(compare(builder, vector, "<", left, right), left, right)


def greater(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
    return builder.select(compare(builder, vector, ">", left, right), left, right)


@instruction
def minimum(left: Any, right: Any) -> Emitted | None:
    """`left if left < right else right`: so `right`, if either is NaN."""
    return lanewise(lesser, left, right)


@instruction
def maximum(left: Any, right: Any) -> Emitted | None:
    """`left if left > right else right`: so `right`, if either is NaN."""
    return lanewise(greater, left, right)


@instruction
def clip(value: Any, low: Any, high: Any) -> Emitted | None:
    """`value` held within `low` and `high`. NaN becomes `low`."""

    def operation(builder: Any, vector: VectorType, *values: Any) -> Any:
        return lesser(builder, vector, greater(builder, vector, *values[:2]), values[2])

    return lanewise(operation, value, low, high)


@instruction
def select(mask: Any, chosen: Any, other: Any) -> Emitted | None:
    """`chosen` in the lanes where `mask` holds, `other` in the rest."""
    vector = common_type(chosen, other)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, condition: Any, first: Any, second: Any) -> Any:
        first = as_vector(context, builder, first, chosen, vector)
        return builder.select(condition, first, as_vector(context, builder, second, other, vector))

    return vector, generate


def element_of(like: Any) -> Any:
    """The element type of a vector, of an array, or of a NumPy scalar class."""
    if isinstance(like, VectorType):
        return like.element
    return like.instance_type if isinstance(like, types.NumberClass) else like.dtype


@instruction
def splat(number: Any, like: Any) -> Emitted:
    """`number` in every lane of a vector like `like`, or of elements like its own."""
    vector = like if isinstance(like, VectorType) else VectorType(element_of(like))
    return vector, lambda context, builder, value, _: as_vector(
        context, builder, value, number, vector
    )


def _conversion(source: VectorType, result: VectorType) -> str:
    grows = getattr(source.element, "bitwidth", 1) < result.element.bitwidth
    if source.is_float and result.is_float:
        return "fpext" if grows else "fptrunc"
    if source.is_float:
        return "fptosi" if result.is_signed else "fptoui"
    if result.is_float:
        return "sitofp" if source.is_signed else "uitofp"
    return ("sext" if source.is_signed else "zext") if grows else "trunc"


@instruction
def convert(vector: Any, like: Any) -> Emitted:
    """The same values, with `like`'s element type. Floats must fit an integer type."""
    result = VectorType(element_of(like), vector.lanes)

    def generate(context: Any, builder: Any, value: Any, _: Any) -> Any:
        llvm_type = context.get_value_type(result)
        if llvm_type == value.type:
            return value
        return getattr(builder, _conversion(vector, result))(value, llvm_type)

    return result, generate


def _reinterpreted(vector: VectorType, element: Any) -> Emitted:
    bits = vector.lanes * getattr(vector.element, "bitwidth", 1)
    result = VectorType(element, bits // element.bitwidth)
    return result, lambda context, builder, value, *_: builder.bitcast(
        value, context.get_value_type(result)
    )


@instruction
def bitcast(vector: Any, like: Any) -> Emitted:
    """The same bits, as lanes of `like`'s element type."""
    return _reinterpreted(vector, element_of(like))


@instruction
def bits_of(vector: Any) -> Emitted:
    """The bits of float lanes, as unsigned integers."""
    return _reinterpreted(vector, types.Integer.from_bitwidth(vector.element.bitwidth, False))


@instruction
def hardware_from_float16(bits: Any) -> Emitted:
    """16-bit patterns to float32. Only for a target that converts float16."""

    def generate(_: Any, builder: Any, value: Any) -> Any:
        halves = builder.bitcast(value, lanes_of(ir.HalfType(), bits.lanes))
        return builder.fpext(halves, lanes_of(ir.FloatType(), bits.lanes))

    return VectorType(types.float32, bits.lanes), generate


@instruction
def hardware_to_float16(values: Any) -> Emitted:
    """float32 to 16-bit patterns, to nearest even. Only for a target that converts float16."""

    def generate(_: Any, builder: Any, value: Any) -> Any:
        halves = builder.fptrunc(value, lanes_of(ir.HalfType(), values.lanes))
        return builder.bitcast(halves, lanes_of(ir.IntType(16), values.lanes))

    return VectorType(types.uint16, values.lanes), generate
