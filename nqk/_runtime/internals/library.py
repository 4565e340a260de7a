"""A kernel's LLVM code, from its helpers' modules to machine code."""

from typing import Any

from llvmlite import binding
from numba.core import codegen

from nqk._runtime import interrupts
from nqk._runtime.internals import settings


class Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is not optimized until it is a whole kernel."""

    exported: tuple[str, ...] = ()
    """The symbols that must outlive optimizing."""

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self._helpers: dict[Library, None] = {}

    def add_helper(self, helper: "Library") -> None:
        self._helpers |= {**helper._helpers, helper: None}

    def add_ir_module(self, module: Any) -> None:
        self._final_module.link_in(binding.parse_assembly(str(module)))

    def finalize(self) -> None:
        for helper in self._helpers:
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
        level, *vectorizes = settings.optimization()
        options = binding.create_pipeline_tuning_options(speed_level=level)
        options.loop_vectorization, options.slp_vectorization = vectorizes
        passes = binding.create_pass_builder(self._codegen._tm, options)
        passes.getModulePassManager().run(module, passes)
        interrupts.deliver()
