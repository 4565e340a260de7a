"""Calling a kernel from a function that the user compiles with Numba.

The kernel is compiled apart, and LLVM inlines it after Numba has marked the user's own operations.
So options such as fastmath never reach it.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import extending, types
from numba.core import errors

from nqk._runtime.internals.calls import Function
from nqk._runtime.internals.values import stack_slot


class Operand(NamedTuple):
    """An argument whose value only the running program knows."""

    place: int
    type: Any
    """As the kernel is to get it."""


class Call(NamedTuple):
    compiled: Any
    """From `compiled_for`."""
    arguments: Sequence[Any]
    """`Operand`s and numbers."""
    result: Any
    """The type as which the result's bits are read."""


def compiled_for(kernel: Any, arguments: tuple[Any, ...], stamp: object) -> Any:
    """Numba will pickle `stamp` with every cached function that has this code inside it."""
    kernel.compile(arguments)
    compiled = kernel.overloads[arguments]
    compiled.environment.consts[:] = [stamp]
    return compiled


def result_type(compiled: Any) -> Any:
    return compiled.signature.return_type


def _as_seen(place: int, given: Any) -> Any:
    if isinstance(given, types.Omitted):
        return given.value
    if isinstance(given, types.StringLiteral):
        return given.literal_value
    return None if given == types.none else Operand(place, types.unliteral(given))


class _Offered(Function):
    def __init__(self, function: Any, plan: Callable[..., Call]) -> None:
        super().__init__(function, None)
        self._plan, self._parameters = plan, inspect.signature(function)

    def get_impl_key(self, _: Any) -> Any:
        return self.typing_key

    def planned(self, arguments: Sequence[Any]) -> Call:
        seen = map(_as_seen, range(len(arguments)), arguments)
        return self._plan(**dict(zip(self._parameters.parameters, seen, strict=True)))

    def get_call_type(self, _: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        every = self._parameters.parameters.values()
        try:
            bound = self._parameters.bind(*arguments, **dict(keywords)).arguments
            given = [bound[p.name] if p.name in bound else types.Omitted(p.default) for p in every]
            result = self.planned(given).result
        except (TypeError, ValueError) as error:
            raise errors.TypingError(f"{self.typing_key.__name__}: {error}") from None
        # Numba misplaces arguments where some may only be keywords.
        plain = inspect.Signature([p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in every])
        return result(*given).replace(pysig=plain)


extending.register_model(_Offered)(extending.models.OpaqueModel)


def offer(function: Any, plan: Callable[..., Call]) -> None:
    """Let Numba compile calls of `function`, as what `plan` makes of the same arguments.

    `plan` gets constant strings, None and defaults as they are, and the rest as `Operand`s.
    """
    function._numba_type_ = offered = _Offered(function, plan)

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        compiled, arguments, result = offered.planned(signature.args)
        passed = [
            context.cast(builder, values[given.place], signature.args[given.place], kind)
            if isinstance(given, Operand)
            else context.get_constant(kind, given)
            for given, kind in zip(arguments, compiled.signature.args, strict=True)
        ]
        context.active_code_library.add_linking_library(compiled.library)
        # By Numba's convention the result and any error go through pointers. There is no error.
        usual = context.call_conv.get_function_type(result_type(compiled), ())
        slot = stack_slot(builder, context.get_data_type(result_type(compiled)))
        passed = [slot, usual.args[1](None), *passed]
        name, module = compiled.fndesc.llvm_func_name, builder.module
        kind = ir.FunctionType(usual.return_type, [value.type for value in passed])
        callee = module.globals.get(name) or ir.Function(module, kind, name)
        builder.call(callee, passed, attrs=("alwaysinline",))
        return builder.bitcast(builder.load(slot), context.get_value_type(result))

    extending.lower_builtin(function, types.VarArg(types.Any))(lower)
