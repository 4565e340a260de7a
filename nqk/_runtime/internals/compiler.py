"""The steps from a Python function to a helper or a kernel."""

import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import (
    bytecode,
    compiler,
    errors,
    funcdesc,
    interpreter,
    rewrites,
    ssa,
    targetconfig,
    typed_passes,
)
from numba.core.analysis import dead_branch_prune
from numba.core.ir_utils import build_definitions

from nqk._runtime import interrupts
from nqk._runtime.internals.calls import TypingContext, define_function
from nqk._runtime.internals.library import Library
from nqk._runtime.internals.lowering import Lower, TargetContext
from nqk._runtime.internals.values import stack_slot

_compiling: list[Any] = []
"""The target context of the kernel that is being compiled."""


@functools.cache
def _context() -> Any:
    context = TargetContext(TypingContext())
    context.refresh()
    return context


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


def _lowered(function: Any, arguments: tuple[Any, ...], *, inline: bool) -> Lower:
    interrupts.deliver()
    context = _compiling[-1]
    state = _typed(function, arguments, context)
    description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        *(state.func_ir, state.typemap, state.return_type, state.calltypes),
        mangler=context.mangler,
        inline=inline,
        noalias=False,
        abi_tags=(),
    )
    library = Library(context.codegen(), function.__qualname__)
    with context.push_code_library(library):
        lower = Lower(context, library, description, state.func_ir, metadata={})
        lower.lower()
    return lower


class _Helper:
    """A helper's LLVM code for one set of argument types."""

    def __init__(self, lower: Lower) -> None:
        self.signature = lower.fndesc.restype(*lower.fndesc.argtypes)
        self._library = lower.library
        self._name, self._type = lower.function.name, lower.function.function_type

    def call(self, context: Any, builder: Any, *values: Any) -> Any:
        context.active_code_library.add_helper(self._library)
        module, model = builder.module, context.data_model_manager[self.signature.return_type]
        callee = module.globals.get(self._name) or ir.Function(module, self._type, self._name)
        # By Numba's convention the result and any error go through pointers, and 0 is success.
        result = stack_slot(builder, model.get_return_type())
        status = builder.call(callee, (result, builder.function.args[1], *values))
        with builder.if_then(builder.icmp_signed("!=", status, status.type(0)), likely=False):
            builder.ret(status)
        return model.from_return(builder, builder.load(result))


def define_helper(function: Any, choose: Callable[..., Any], *, force_inline: bool) -> None:
    """Compile calls of `function` as calls of the body that `choose` picks for their types."""

    @functools.cache
    def lowered(arguments: tuple[Any, ...]) -> _Helper | None:
        body = choose(*arguments)
        return body and _Helper(_lowered(body, arguments, inline=force_inline))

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

    define_function(function, resolve)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Compiling makes a great many objects, and each search for garbage would visit them all."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class KernelCompiler:
    """What `numba.njit` takes as its `pipeline_class`."""

    def __init__(self, *given: Any) -> None:
        _, _, _, self._arguments, _, self._flags, _ = given

    def compile_extra(self, function: Any) -> Any:
        context = compiler._make_subtarget(_context(), self._flags)
        _compiling.append(context)
        try:
            with _without_collecting(), targetconfig.ConfigStack().enter(self._flags.copy()):
                kernel = _lowered(function, tuple(self._arguments), inline=False)
                with context.push_code_library(kernel.library):
                    kernel.create_cpython_wrapper(self._flags.release_gil)
        finally:
            _compiling.pop()
        library, description = kernel.library, kernel.fndesc
        library.exported = (
            description.llvm_func_name,
            description.llvm_cpython_wrapper_name,
            context.get_env_name(description),
        )
        library.enable_object_caching()
        return compiler.compile_result(
            typing_context=context.typing_context,
            target_context=context,
            entry_point=context.get_executable(library, description, kernel.env),
            library=library,
            signature=description.restype(*description.argtypes),
            objectmode=False,
            lifted=(),
            fndesc=description,
            environment=kernel.env,
            metadata={},
            reload_init=[],
        )
