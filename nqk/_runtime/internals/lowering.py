"""Lowering: from typed Python to LLVM."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import (
    cgutils,
    cpu,
    lowering,
    registry,
)
from numba.core import ir as numba_ir
from numba.core.analysis import compute_cfg_from_blocks

from nqk._runtime.internals import loops
from nqk._runtime.internals.calls import Function, define_instruction
from nqk._runtime.internals.values import structure

define_instruction(range, loops.make_range)
_LOOP_STEPS = {"getiter": loops.start, "iternext": loops.advance}


class TargetContext(cpu.CPUContext):  # type: ignore[misc]
    def init(self) -> None:
        self.is32bit = self.address_size == 32
        self._internal_codegen = registry.cpu_target.target_context.codegen()

    def load_additional_registries(self) -> None:
        """Numbers, ranges, tuples and arrays. The rest would take half a second, and load SciPy."""
        from numba.cpython import (  # noqa: F401
            builtins,
            iterators,
            mathimpl,
            numbers,
            rangeobj,
            slicing,
            tupleobj,
        )
        from numba.np import arrayobj, npyimpl  # noqa: F401

        self.install_registry(mathimpl.registry)
        self.install_registry(npyimpl.registry)

    def post_lowering(self, module: Any, library: Any) -> None:
        """Nothing links to Numba's allocator."""

    def get_arg_packer(self, arguments: Sequence[Any]) -> Any:
        return _WholeArguments(self, arguments)

    def pair_first(self, builder: Any, pair: Any, _: Any) -> Any:
        return builder.extract_value(pair, 0)

    def pair_second(self, builder: Any, pair: Any, _: Any) -> Any:
        return builder.extract_value(pair, 1)

    def make_tuple(self, builder: Any, kind: Any, values: Sequence[Any]) -> Any:
        return structure(self, builder, kind, *values)

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        if isinstance(function, Function):
            if generate := function.generators.get(signature.args):
                return functools.partial(self._generated, generate)
            function = function.numbas
        elif function in _LOOP_STEPS and (emitted := _LOOP_STEPS[function](*signature.args)):
            return functools.partial(self._generated, emitted[1])
        if type(function) is types.Function and function.get_impl_key(signature) not in self._defns:
            return functools.partial(self._as_usual, function, signature)
        return super().get_function(function, signature, _firstcall=False)

    def _generated(self, generate: Any, builder: Any, values: Sequence[Any], *_: Any) -> Any:
        value = generate(self, builder, *values)
        return self.get_dummy_value() if value is None else value

    def _as_usual(self, function: Any, signature: Any, *arguments: Any) -> Any:
        """Call one of Numba's overloads. It took the long route, which costs a second."""
        usual = registry.cpu_target.target_context
        with usual.push_code_library(self.active_code_library):
            return usual.get_function(function, signature)(*arguments)


class _WholeArguments:
    """Passes each argument as one value, where Numba would pass an array as seven."""

    def __init__(self, context: Any, arguments: Sequence[Any]) -> None:
        self.argument_types = tuple(map(context.get_value_type, arguments))

    def as_arguments(self, _: Any, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(values)

    from_arguments = as_arguments

    def assign_names(self, *_: Any) -> None:
        pass


class Lower(lowering.Lower):  # type: ignore[misc]
    """Keeps a variable that is assigned once out of memory, and counts no references."""

    def init(self) -> None:
        """Numba would find the variables that are assigned once, by a slower way."""

    def lower_function_body(self) -> Any:
        blocks, entry = self.func_ir.blocks, self.builder.basic_block
        targets = [s.target.name for b in blocks.values() for s in b.find_insts(numba_ir.Assign)]
        self._reassigned = {name for name, count in Counter(targets).items() if count > 1}
        self._values: dict[str, Any] = {}
        order = compute_cfg_from_blocks(blocks).topo_order()
        self.blkmap = {label: self.function.append_basic_block(f"B{label}") for label in order}
        for label in order:
            self.builder.position_at_end(self.blkmap[label])
            for statement in blocks[label].body:
                self.loc = statement.loc
                if isinstance(statement, numba_ir.Assign):
                    name = statement.target.name
                    self.storevar(self.lower_assign(self.typeof(name), statement), name)
                else:
                    self.lower_inst(statement)
        return entry

    def _slot(self, name: str) -> Any:
        if name not in self.varmap:
            kind = self.context.get_value_type(self.typeof(name))
            self.varmap[name] = cgutils.alloca_once(self.builder, kind)
        return self.varmap[name]

    def storevar(self, value: Any, name: str) -> None:
        if name in self._reassigned:
            self.builder.store(value, self._slot(name))
        else:
            self._values[name] = value

    def loadvar(self, name: str) -> Any:
        if name in self._reassigned:
            return self.builder.load(self._slot(name))
        return self._values[name]

    def lower_binop(self, result: Any, expression: Any, function: Any) -> Any:
        """Without Numba's three tries at a constant operand, which only a power can use."""
        if function in (operator.pow, operator.ipow):
            return super().lower_binop(result, expression, function)
        context, signature = self.context, self.fndesc.calltypes[expression]
        values = list(map(self._cast_var, (expression.lhs, expression.rhs), signature.args))
        function = context.typing_context.resolve_value_type(function)
        exact = function.get_call_type(context.typing_context, signature.args, {})
        value = context.get_function(function, exact)(self.builder, values)
        return context.cast(self.builder, value, signature.return_type, result)
