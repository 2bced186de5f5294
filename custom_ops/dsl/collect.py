"""Collects Numba's unoptimized LLVM IR, and bypasses its JIT.

The JIT would optimize each function for this machine and compile it again into every caller. That takes minutes, for
code that never runs in this process. This module depends on Numba's internals, so the build pins Numba's version.
"""

from typing import Any
from unittest.mock import patch

from llvmlite import binding as llvm
from numba import types
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from custom_ops.dsl.jit import get_dispatcher

_get_call_type = types.Dispatcher.get_call_type


def _get_nonliteral_call_type(callee: types.Dispatcher, context: Any, arguments: Any, keywords: Any) -> Any:
    """Numba would compile a function again for each constant argument. LLVM folds those anyway."""
    keywords = {name: types.unliteral(argument) for name, argument in keywords.items()}
    return _get_call_type(callee, context, tuple(map(types.unliteral, arguments)), keywords)


def _link_modules(modules: list[llvm.ModuleRef]) -> llvm.ModuleRef:
    """Link as a binary tree, because the time of each step is proportional to the size of its destination."""
    if len(modules) > 1:
        middle = len(modules) // 2
        _link_modules(modules[:middle]).link_in(_link_modules(modules[middle:]))
    return modules[0]


def generate_llvm_ir(root: Any) -> str:
    """Return one module with the function `root`, which takes one integer, and everything that it calls."""
    modules: list[llvm.ModuleRef] = []

    class CollectingLibrary(JITCodeLibrary):
        def add_llvm_module(self, module: llvm.ModuleRef) -> None:
            modules.append(module)

        def finalize(self) -> None:
            self._finalized = True

    rtsys.initialize(cpu_target.target_context)  # Numba's own runtime does need the JIT.
    with (
        patch.multiple(JITCPUCodegen, _library_class=CollectingLibrary, set_env=lambda *_: None),
        patch.object(types.Dispatcher, "get_call_type", _get_nonliteral_call_type),
    ):
        get_dispatcher(root).compile((types.int64,))
    return str(_link_modules(modules))
