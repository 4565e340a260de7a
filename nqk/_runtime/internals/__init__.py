"""Every use of Numba's and llvmlite's private parts. After an upgrade, look here first.

Most of it is a short route through Numba's compiler. The usual route optimizes each helper and
makes machine code for it, again at every level of calls. This one only types a helper and lowers it
to LLVM, and optimizes the finished kernel once. It has its own typing and target contexts, so other
code in the process compiles as it would without nqk.
"""

from nqk._runtime.internals.calls import Emitted as Emitted
from nqk._runtime.internals.calls import Emitter as Emitter
from nqk._runtime.internals.calls import define_instruction as define_instruction
from nqk._runtime.internals.compiler import define_helper as define_helper
from nqk._runtime.internals.dispatch import new_kernel as new_kernel
from nqk._runtime.internals.dispatch import use_cache as use_cache
from nqk._runtime.internals.values import array_parts as array_parts
from nqk._runtime.internals.values import converted as converted
from nqk._runtime.internals.values import flat_array as flat_array
from nqk._runtime.internals.values import forbid_unrolling as forbid_unrolling
from nqk._runtime.internals.values import raise_error as raise_error
from nqk._runtime.internals.values import stack_slot as stack_slot
