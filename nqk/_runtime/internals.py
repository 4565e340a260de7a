"""Every use of Numba's and llvmlite's private parts. After an upgrade, look here first.

Most of it is a short route through Numba's compiler. The usual route optimizes each helper and
makes machine code for it, again at every level of calls. This one only types a helper and lowers it
to LLVM, and optimizes the finished kernel once. It has its own typing and target contexts, so other
code in the process compiles as it would without nqk.
"""

import functools
import gc
import inspect
import operator
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import binding, ir
from numba import extending, types
from numba.core import (
    base,
    bytecode,
    codegen,
    compiler,
    config,
    cpu,
    errors,
    funcdesc,
    interpreter,
    lowering,
    registry,
    rewrites,
    serialize,
    ssa,
    targetconfig,
    typed_passes,
    typing,
)
from numba.core import ir as numba_ir
from numba.core.analysis import compute_cfg_from_blocks, dead_branch_prune
from numba.core.ir_utils import build_definitions
from numba.core.typing import templates

from nqk._runtime import interrupts

# The result's Numba type, and `generate(context, builder, *values)`, which returns its value.
Emitted: TypeAlias = tuple[Any, Callable[..., Any]]
Emitter: TypeAlias = Callable[..., Emitted | None]

# Settings


def cpu_name() -> str:
    return str(binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME)


def cpu_features() -> str:
    given = config.CPU_FEATURES
    return str(codegen.get_host_cpu_features() if given is None else given)


# What an instruction may ask of the `context` that it is given


def value_type(context: Any, numba_type: Any) -> Any:
    return context.get_value_type(numba_type)


def converted(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    return context.cast(builder, value, given, wanted)


def array_parts(context: Any, builder: Any, array: Any, value: Any) -> tuple[Any, Any]:
    """An array's first address, and how many elements it has."""
    place = context.data_model_manager[array].get_field_position
    return builder.extract_value(value, place("data")), builder.extract_value(
        value, place("nitems")
    )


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


# Typing: what a call means

_Resolver: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, Any] | None]
_resolvers: dict[Any, list[_Resolver]] = {}


def define_instruction(function: Any, emit: Emitter) -> None:
    """Compile calls of `function` by `emit`, which gets their types and may decline with None."""

    def resolve(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any] | None:
        if not keywords:
            for given in (arguments, tuple(map(types.unliteral, arguments))):
                if emitted := emit(*given):
                    return emitted[0](*given), emitted[1]
        return None

    _resolvers.setdefault(function, []).append(resolve)


def define_helper(function: Any, choose: Callable[..., Any], *, force_inline: bool) -> None:
    """Compile calls of `function` as calls of the body that `choose` picks for their types."""

    @functools.cache
    def lowered(arguments: tuple[Any, ...]) -> _Lowered | None:
        body = choose(*arguments)
        return body and _lower_helper(body, arguments, force_inline)

    def resolve(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any] | None:
        parameters = inspect.signature(function)
        try:
            bound = parameters.bind(*arguments, **keywords)
        except TypeError as error:
            raise errors.TypingError(f"{function.__name__}: {error}") from None
        given = tuple(
            bound.arguments[name] if name in bound.arguments else types.literal(parameter.default)
            for name, parameter in parameters.parameters.items()
        )
        general = tuple(map(types.unliteral, given))
        try:
            helper = lowered(general)
        except errors.NumbaError:
            if general == given:
                raise
            helper = None
        if helper := helper or lowered(given):  # only if it needs a constant's value
            return helper.signature.replace(pysig=parameters), helper.call
        return None

    _resolvers[function] = [resolve]


class _NoTemplate(templates.AbstractTemplate):  # type: ignore[misc]
    key = None


class _Function(types.Function):  # type: ignore[misc]
    """A function as compiled code sees it: nqk's meanings first, then Numba's, each found once."""

    def __init__(self, function: Any, numbas: Any) -> None:
        super().__init__(_NoTemplate)
        self.name = f"Function({getattr(function, '__name__', function)})"
        self.typing_key, self.numbas = function, numbas
        self.generators: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._signatures: dict[tuple[Any, ...], Any] = {}

    @property
    def key(self) -> Any:
        return self.typing_key

    def get_impl_key(self, signature: Any) -> Any:
        return self.numbas.get_impl_key(signature)

    def get_call_type(self, context: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        keywords = dict(keywords)
        key = *arguments, *keywords.items()
        if key not in self._signatures:
            self._signatures[key] = self._resolve(context, tuple(arguments), keywords)
        return self._signatures[key]

    def _resolve(self, context: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        for resolve in _resolvers.get(self.typing_key, ()):
            if found := resolve(arguments, keywords):
                self.generators[found[0].args] = found[1]
                return found[0]
        if self.numbas is None:
            raise errors.TypingError(f"{self} does not take {(*arguments, *keywords.items())}")
        return self.numbas.get_call_type(context, arguments, keywords)


extending.register_model(_Function)(extending.models.OpaqueModel)


class _TypingContext(typing.Context):  # type: ignore[misc]
    def init(self) -> None:
        self._wrapped: dict[Any, Any] = {}

    def load_additional_registries(self) -> None:
        from numba.core.typing import mathdecl, npydecl

        self.install_registry(mathdecl.registry)
        self.install_registry(npydecl.registry)

    def install_registry(self, given: Any) -> None:
        """Without overloaded attributes: the first of those loads all of Numba's registries."""
        plain, overloaded = templates.Registry(), templates._OverloadAttributeTemplate
        plain.functions, plain.globals = given.functions, given.globals
        plain.attributes = [a for a in given.attributes if not issubclass(a, overloaded)]
        super().install_registry(plain)

    def refresh(self) -> None:
        if not self._registries:
            super().refresh()

    def resolve_value_type(self, value: Any) -> Any:
        if not (inspect.isroutine(value) or type(value) is type):
            return super().resolve_value_type(value)
        if value not in self._wrapped:
            numbas = self._lookup_global(value)
            if value in _resolvers or type(numbas) is types.Function:
                self._wrapped[value] = _Function(value, numbas)
            else:
                return super().resolve_value_type(value)
        return self._wrapped[value]

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if inspect.isbuiltin(function):
            function = self.resolve_value_type(function)
        if isinstance(function, _Function):
            return function.get_call_type(self, arguments, keywords)
        return super().resolve_function_type(function, arguments, keywords)


# Loops over a range, counted as Numba counts them but in far fewer instructions


def _range(*bounds: Any) -> Emitted | None:
    if set(map(types.unliteral, bounds)) != {types.int64}:
        return None

    def generate(context: Any, builder: Any, *values: Any) -> Any:
        zero, one = values[0].type(0), values[0].type(1)
        start, stop, step = (*values, one)[:3] if len(values) > 1 else (zero, *values, one)
        if len(values) == 3 and not getattr(bounds[2], "literal_value", 0):
            with builder.if_then(builder.icmp_signed("==", step, zero), likely=False):
                raise_error(context, builder, ValueError, "range() arg 3 must not be zero")
        return structure(context, builder, types.range_state64_type, start, stop, step)

    return types.range_state64_type, generate


def _start_loop(given: Any) -> Emitted | None:
    def generate(context: Any, builder: Any, bounds: Any) -> Any:
        start, stop, step = (builder.extract_value(bounds, place) for place in range(3))
        span, zero = builder.sub(stop, start), step.type(0)
        is_uneven = builder.icmp_signed("!=", builder.srem(span, step), zero)
        count = builder.add(builder.sdiv(span, step), builder.zext(is_uneven, step.type))
        is_empty = builder.xor(*(builder.icmp_signed(">", n, zero) for n in (span, step)))
        index, left = stack_slot(builder, step.type), stack_slot(builder, step.type)
        builder.store(start, index)
        builder.store(builder.select(is_empty, zero, count), left)
        return structure(context, builder, types.range_iter64_type, index, stop, step, left)

    return (types.range_iter64_type, generate) if given == types.range_state64_type else None


def _advance_loop(given: Any) -> Emitted | None:
    pair = types.Pair(types.int64, types.boolean)

    def generate(context: Any, builder: Any, loop: Any) -> Any:
        index, step, left = (builder.extract_value(loop, place) for place in (0, 2, 3))
        value, count = builder.load(index), builder.load(left)
        builder.store(builder.add(value, step), index)
        builder.store(builder.sub(count, count.type(1), flags=["nsw"]), left)
        goes_on = builder.icmp_signed(">", count, count.type(0))
        return structure(context, builder, pair, value, goes_on)

    return (pair, generate) if given == types.range_iter64_type else None


define_instruction(range, _range)
define_instruction("getiter", _start_loop)
define_instruction("iternext", _advance_loop)


# Lowering: from typed Python to LLVM


class _TargetContext(cpu.CPUContext):  # type: ignore[misc]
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
        if isinstance(function, str) and function in _resolvers:  # a step of a loop
            found = _resolvers[function][0](signature.args, {})
            if found:
                return lambda builder, values: found[1](self, builder, *values)
        elif not isinstance(function, types.Type) and function in _resolvers:
            function = self.typing_context.resolve_value_type(function)
        if isinstance(function, _Function):
            if generate := function.generators.get(signature.args):

                def implement(builder: Any, values: Sequence[Any], loc: object = None) -> Any:
                    value = generate(self, builder, *values)
                    return self.get_dummy_value() if value is None else value

                return implement
            function = function.numbas
        if isinstance(function, types.Function):
            key, usual = function.get_impl_key(signature), registry.cpu_target.target_context
            if key not in self._defns and key in usual._defns:  # an overload, which Numba compiled
                return base._wrap_impl(usual._defns[key].find(signature.args), self, signature)
        return super().get_function(function, signature, _firstcall=False)


class _WholeArguments:
    """Passes each argument as one value, where Numba would pass an array as seven."""

    def __init__(self, context: Any, arguments: Sequence[Any]) -> None:
        self.argument_types = tuple(map(context.get_value_type, arguments))

    def as_arguments(self, _: Any, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(values)

    from_arguments = as_arguments

    def assign_names(self, *_: Any) -> None:
        pass


class _Lower(lowering.Lower):  # type: ignore[misc]
    """Writes a third of the LLVM that Numba would, since nothing is reference counted."""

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
            self.varmap[name] = stack_slot(
                self.builder, value_type(self.context, self.typeof(name))
            )
            with self.builder.goto_entry_block():
                self.builder.store(self.varmap[name].allocated_type(None), self.varmap[name])
        return self.varmap[name]

    def storevar(self, value: Any, name: str) -> None:
        if name in self._reassigned:
            self.builder.store(value, self._slot(name))
        else:
            self._values[name] = value

    def loadvar(self, name: str) -> Any:
        return (
            self.builder.load(self._slot(name)) if name in self._reassigned else self._values[name]
        )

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


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is not optimized until it is a whole kernel."""

    exported: tuple[str, ...] = ()

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self.helpers: dict[_Library, None] = {}

    def add_ir_module(self, module: Any) -> None:
        self._final_module.link_in(binding.parse_assembly(str(module)))

    def finalize(self) -> None:
        for helper in self.helpers:
            self._final_module.link_in(helper._final_module, preserve=True)
            self._linking_libraries += helper._linking_libraries
        super().finalize()

    def _optimize_final_module(self) -> None:
        interrupts.deliver()
        module = self._final_module
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and symbol.name not in self.exported:
                symbol.linkage = "internal"
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=int(config.OPT))
        options.loop_vectorization = bool(config.LOOP_VECTORIZE)
        options.slp_vectorization = bool(config.SLP_VECTORIZE)
        passes = binding.create_pass_builder(self._codegen._tm, options)
        passes.getModulePassManager().run(module, passes)
        interrupts.deliver()


class _Lowered(NamedTuple):
    signature: Any
    description: Any
    library: _Library
    name: str
    kind: Any
    lower: Any

    def call(self, context: Any, builder: Any, *values: Any) -> Any:
        context.active_code_library.helpers |= {**self.library.helpers, self.library: None}
        name, model = self.name, context.data_model_manager[self.signature.return_type]
        callee = builder.module.globals.get(name)
        callee = callee or ir.Function(builder.module, self.kind, name)
        # By Numba's convention the result and any error go through pointers, and 0 is success.
        result = stack_slot(builder, model.get_return_type())
        status = builder.call(callee, (result, builder.function.args[1], *values))
        with builder.if_then(builder.icmp_signed("!=", status, status.type(0)), likely=False):
            builder.ret(status)
        value = model.from_return(builder, builder.load(result))
        return value


@functools.cache
def _contexts() -> tuple[Any, Any]:
    typing_context = _TypingContext()
    target_context = _TargetContext(typing_context)
    target_context.refresh()
    return typing_context, target_context


def _typed(function: Any, arguments: tuple[Any, ...], context: Any) -> Any:
    """Numba's passes from bytecode to typed code, without those for features that we never use."""
    identity = bytecode.FunctionIdentity.from_function(function)
    code = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
    state = compiler.StateDict(func_ir=code, typemap=None, calltypes=None, metadata={})
    if len(code.blocks) > 1:
        dead_branch_prune(code, arguments)
    rewrites.rewrite_registry.apply("before-inference", state)
    state.func_ir = code = ssa.reconstruct_ssa(code)
    code._definitions = build_definitions(code.blocks)
    state.typemap, state.return_type, state.calltypes, _ = typed_passes.type_inference_stage(
        context.typing_context, context, code, arguments, None
    )
    typed_passes.PreLowerStripPhis()._strip_phi_nodes(code)
    return state


def _lower(function: Any, arguments: tuple[Any, ...], context: Any, inline: bool) -> _Lowered:
    interrupts.deliver()
    state = _typed(function, arguments, context)
    description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        *(state.func_ir, state.typemap, state.return_type, state.calltypes),
        mangler=context.mangler,
        inline=inline,
        noalias=False,
        abi_tags=(),
    )
    library = _Library(context.codegen(), function.__qualname__)
    with context.push_code_library(library):
        lower = _Lower(context, library, description, state.func_ir, metadata={})
        lower.lower()
    return _Lowered(
        state.return_type(*arguments),
        description,
        library,
        lower.function.name,
        lower.function.function_type,
        lower,
    )


_compiling: list[Any] = []
"""The target context of the kernel that is being compiled."""


def _lower_helper(function: Any, arguments: tuple[Any, ...], inline: bool) -> _Lowered:
    helper = _lower(function, arguments, _compiling[-1], inline)
    helper.description.typemap = helper.description.calltypes = None
    return helper._replace(lower=None)


class KernelCompiler:
    """What `numba.njit` takes as its `pipeline_class`."""

    def __init__(self, *given: Any) -> None:
        _, _, _, self._arguments, _, self._flags, _ = given

    def compile_extra(self, function: Any) -> Any:
        context = compiler._make_subtarget(_contexts()[1], self._flags)
        _compiling.append(context)
        collects = gc.isenabled()
        gc.disable()  # Compiling makes a great many objects, and little garbage.
        try:
            with targetconfig.ConfigStack().enter(self._flags.copy()):
                kernel = _lower(function, tuple(self._arguments), context, inline=False)
                with context.push_code_library(kernel.library):
                    kernel.lower.create_cpython_wrapper(self._flags.release_gil)
        finally:
            _compiling.pop()
            if collects:
                gc.enable()
        library, description = kernel.library, kernel.description
        library.exported = (
            description.llvm_func_name,
            description.llvm_cpython_wrapper_name,
            context.get_env_name(description),
        )
        library.enable_object_caching()
        return compiler.compile_result(
            typing_context=context.typing_context,
            target_context=context,
            entry_point=context.get_executable(library, description, kernel.lower.env),
            library=library,
            signature=kernel.signature,
            objectmode=False,
            lifted=(),
            fndesc=description,
            environment=kernel.lower.env,
            metadata={},
            reload_init=[],
        )


# Kernels as bytes


def to_bytes(result: Any) -> bytes | None:
    """A compiled kernel for another process. None if it holds addresses from this one."""
    return None if result.library.has_dynamic_globals else bytes(serialize.dumps(result._reduce()))


def from_bytes(payload: bytes, target_context: Any) -> Any:
    return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))
