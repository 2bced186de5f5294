"""Compiles kernel functions as the library does, but into this process, for their tests and benchmarks.

Numba caches what it has compiled, so a process can collect the IR of one root only, and cannot also use Numba's JIT.
"""

import ctypes
from collections.abc import Callable

from llvmlite import binding as llvm

from custom_ops.codegen import create_target_machine, optimize_module, parse_module
from custom_ops.platform.targets import InstructionSet, get_target


class StandaloneModule:
    def __init__(self, source: str, instruction_set: InstructionSet, exports: list[str]) -> None:
        """`source` is from `generate_llvm_ir`. The processor must support `instruction_set`."""
        machine = create_target_machine(get_target().llvm_triple, instruction_set)
        module = parse_module(source, instruction_set)
        optimize_module(module, machine, exports, speed_level=3)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def get_function(self, name: str, argument_count: int) -> Callable[..., None]:
        """Return a function of integers and addresses, which is valid as long as this module exists."""
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * argument_count)
        return signature(self._engine.get_function_address(name))
