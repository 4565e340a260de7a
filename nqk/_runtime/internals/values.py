"""What an instruction may need beyond llvmlite's builder: Numba's values, and its errors."""

from typing import Any


def converted(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    return context.cast(builder, value, given, wanted)


def array_parts(context: Any, builder: Any, array: Any, value: Any) -> tuple[Any, Any]:
    """An array's first address, and how many elements it has."""
    place = context.data_model_manager[array].get_field_position
    first, size = (builder.extract_value(value, place(field)) for field in ("data", "nitems"))
    return first, size


def structure(context: Any, builder: Any, numba_type: Any, *members: Any) -> Any:
    value = context.get_value_type(numba_type)(None)
    for place, member in enumerate(members):
        value = builder.insert_value(value, member, place)
    return value


def flat_array(context: Any, builder: Any, array: Any, first: Any, size: Any) -> Any:
    """An array of `size` elements from the address `first`."""
    step = size.type(context.get_abi_sizeof(context.get_data_type(array.dtype)))
    place = context.data_model_manager[array].get_field_position
    value = builder.insert_value(context.get_value_type(array)(None), first, place("data"))
    for field, number in (("nitems", size), ("itemsize", step)):
        value = builder.insert_value(value, number, place(field))
    for field, number in (("shape", size), ("strides", step)):
        value = builder.insert_value(value, number, [place(field), 0])
    return value


def stack_slot(builder: Any, llvm_type: Any) -> Any:
    with builder.goto_entry_block():
        return builder.alloca(llvm_type)


def forbid_unrolling(builder: Any, branch: Any) -> None:
    """Keep the loop that `branch` closes as it is written."""
    rule = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = builder.module.add_metadata([rule])
    loop.operands = loop, rule  # LLVM wants a node that names itself
    branch.set_metadata("llvm.loop", loop)


def raise_error(context: Any, builder: Any, error: type[Exception], message: str) -> None:
    context.call_conv.return_user_exc(builder, error, (message,))
