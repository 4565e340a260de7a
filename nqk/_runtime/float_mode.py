"""IEEE arithmetic for the length of a call, whatever mode the process left the CPU in.

Libraries built with -ffast-math, and `torch.set_flush_denormal`, make a thread flush subnormals.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from llvmlite import ir
from numba import types

from nqk._runtime import target
from nqk._runtime.instruction import I32, Emitted, call, instruction
from nqk._runtime.internals import stack_slot
from nqk._runtime.jit import kernel

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# MXCSR with every exception masked, or FPCR: nearest even, subnormals kept.
_STANDARD_MODE = 0x1F80 if target.IS_X86 else 0
_SUBNORMAL, _UNDER_A_TIE, _OVER_A_TIE = 5e-324, 2.0**-54, 3 * 2.0**-54


@instruction
def _exchange_control_register(_: Any) -> Emitted:
    def generate(_: Any, builder: Any, mode: Any) -> Any:
        if target.IS_ARM:
            before = call(builder, "llvm.aarch64.get.fpcr", mode.type)
            call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
            return before
        slot = stack_slot(builder, I32)
        address = builder.bitcast(slot, ir.IntType(8).as_pointer())
        call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
        before = builder.zext(builder.load(slot), mode.type)
        builder.store(builder.trunc(mode, I32), slot)
        call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)
        return before

    return types.int64, generate


@kernel
def _exchange_mode(mode: int) -> int:
    before: int = _exchange_control_register(mode)
    return before


def _mode_is_standard() -> bool:
    keeps_subnormals = _SUBNORMAL + _SUBNORMAL > 0.0
    return keeps_subnormals and 1.0 + _UNDER_A_TIE == 1.0 and 1.0 + _OVER_A_TIE > 1.0


def in_standard_float_mode(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """Run `function` with subnormals and nearest-even rounding, then restore the caller's mode."""

    @functools.wraps(function)
    def guarded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if _mode_is_standard():
            return function(*arguments, **options)
        if not (target.IS_X86 or target.IS_ARM):
            raise RuntimeError(
                "this thread flushes subnormals or does not round to nearest;"
                " restore the default mode, as torch.set_flush_denormal(False) does"
            )
        before = _exchange_mode(_STANDARD_MODE)
        try:
            return function(*arguments, **options)
        finally:
            _exchange_mode(before)

    return guarded
