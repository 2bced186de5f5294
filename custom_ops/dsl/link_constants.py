"""Symbols that the build defines for each instruction set.

Numba compiles the kernels once. The build links these definitions in before it optimizes, so they fold as constants.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from llvmlite import ir
from numba.core.imputils import lower_constant
from numba.extending import typeof_impl

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.jit import INT64
from custom_ops.dsl.structs import Struct
from ortnorm.planning.tuning import Tuning

TUNING_SYMBOL = "ortnorm_tuning"
_FENCE_SYMBOL = "ortnorm_store_fence"


def declare_link_constant[Record](record_class: type[Record], symbol: str) -> Record:
    """Declare a named tuple of integers and floats, which `define_link_constant` defines."""
    struct_class: Any = type(symbol, (Struct,), {"__annotations__": record_class.__annotations__})
    typeof_impl.register(struct_class)(lambda *_: struct_class.NUMBA_TYPE)

    @lower_constant(type(struct_class.NUMBA_TYPE))
    def lower_reference(context: Any, builder: ir.IRBuilder, numba_type: object, value: object) -> ir.Value:
        return builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, INT64, symbol)

    return cast(Record, struct_class(0))


def define_link_constant(symbol: str, record: NamedTuple) -> str:
    """Return LLVM IR."""
    fields = zip(record, type(record).__annotations__.values(), strict=True)
    words = ", ".join(f"i64 {np.array(value, dtype).view(np.int64)}" for value, dtype in fields)
    return f"@{symbol} = constant [{len(record)} x i64] [{words}]"


def define_store_fence(instruction: str) -> str:
    """Return LLVM IR."""
    return f"define void @{_FENCE_SYMBOL}() {{\n{instruction}\nret void\n}}"


TUNING = declare_link_constant(Tuning, TUNING_SYMBOL)
store_fence: Callable[[], object] = declare_external(_FENCE_SYMBOL, "void()")
"""Make non-temporal stores visible to other threads."""
