"""How functions are compiled: with no Python objects, no allocation and no exceptions.

Any function of `custom_ops` or `ortnorm.planning` is compiled when compiled code calls it. It needs no decorator.
"""

import inspect
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from types import FunctionType
from typing import Any, Concatenate

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable, typeof_impl

JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
REGISTERED_FUNCTIONS: set[object] = set()
"""Intrinsics and methods. Numba has their typing rules already, so they get no dispatcher."""

_COMPILED_PACKAGES = ("custom_ops.", "ortnorm.planning.")
_inlined_functions: set[object] = set()


def always_inline[F: Callable[..., object]](function: F) -> F:
    """Decorate a function whose constant arguments must be folded, or a large one in an inner loop."""
    _inlined_functions.add(function)
    return function


@cache
def get_dispatcher(function: Callable[..., object]) -> Any:
    return njit(**JIT_OPTIONS, forceinline=function in _inlined_functions)(function)


@typeof_impl.register(FunctionType)
def _get_function_type(function: FunctionType, context: object) -> types.Type | None:
    is_compiled = function.__module__.startswith(_COMPILED_PACKAGES) and function not in REGISTERED_FUNCTIONS
    return types.Dispatcher(get_dispatcher(function)) if is_compiled else None


class Emitter:
    """The first argument of an intrinsic's body: the IR builder, and the Numba types of the call."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any) -> None:
        self.context = context
        self.builder = builder
        self.argument_types = signature.args
        self.return_type = signature.return_type

    def get_llvm_type(self, numba_type: types.Type) -> ir.Type:
        return self.context.get_value_type(numba_type)

    @property
    def llvm_return_type(self) -> ir.Type:
        return self.get_llvm_type(self.return_type)

    def call_symbol(self, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic or an external function."""
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def call_compiled(self, builder: ir.IRBuilder, callee: Any, argument_types: list[Any], values: list[Any]) -> Any:
        """Compile a Python function for `argument_types`, and call it."""
        callee.dispatcher.compile(tuple(argument_types))
        overload = callee.dispatcher.overloads[tuple(argument_types)]
        self.context.add_linking_libs([overload.library])
        return self.context.call_internal_no_propagate(builder, overload.fndesc, overload.signature, values)[1]


def intrinsic[**P, R](
    return_type: Any, operator: object = None, operand_types: tuple[type, ...] = ()
) -> Callable[[Callable[Concatenate[Emitter, P], R]], Callable[P, R]]:
    """Define an operation by the LLVM instructions that the decorated function emits.

    Its annotations are the types that kernels see, but its body receives LLVM values. `return_type` is a Numba type, or
    a function from the argument types to one. With `operator`, the function implements that for `operand_types`.
    """

    def register_intrinsic(emit: Any) -> Any:
        def infer_type(*argument_types: types.Type) -> types.Type | None:
            matches = len(argument_types) == len(operand_types) and all(map(isinstance, argument_types, operand_types))
            if operand_types and not matches:
                return None
            return return_type if isinstance(return_type, types.Type) else return_type(*argument_types)

        def lower_call(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
            value = emit(Emitter(context, builder, signature), *values)
            return context.get_dummy_value() if signature.return_type == types.none else value

        parameters = list(inspect.signature(emit).parameters.values())[1:]
        infer_type.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        type_callable(operator or emit)(lambda _: infer_type)
        lower_builtin(operator or emit, *operand_types or [types.VarArg(types.Any)])(lower_call)
        REGISTERED_FUNCTIONS.add(emit)
        return emit

    return register_intrinsic


@intrinsic(types.none)
def call_specialized[Case: IntEnum, *Ts](
    emitter: Emitter, callee: Callable[[Case, *Ts], None], case: Case, arguments: tuple[*Ts]
) -> None:
    """Call `callee(case, *arguments)`, which is compiled once for each member of the enum, with `case` as a constant.

    Each specialization is a separate function. In a single one, they would spill each other's registers.
    """
    builder = emitter.builder
    callee_type, case_type, argument_types = emitter.argument_types
    exit_block = builder.append_basic_block()
    argument_pointer = cgutils.alloca_once_value(builder, arguments)
    switch = builder.switch(case, exit_block)
    signature = ir.FunctionType(ir.VoidType(), [argument_pointer.type])
    for member in case_type.instance_class:
        specialization = ir.Function(builder.module, signature, builder.module.get_unique_name(member.name))
        specialization.linkage = "internal"
        specialization.attributes.add("noinline")
        body = ir.IRBuilder(specialization.append_basic_block())
        values = cgutils.unpack_tuple(body, body.load(specialization.args[0]))
        emitter.call_compiled(body, callee_type, [case_type, *argument_types], [INT64(member.value), *values])
        body.ret_void()

        case_block = builder.append_basic_block()
        switch.add_case(INT64(member.value), case_block)
        builder.position_at_end(case_block)
        builder.call(specialization, [argument_pointer])
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


@intrinsic(lambda count, callee, arguments: types.none if isinstance(count, types.IntegerLiteral) else None)
def call_unrolled[*Ts](emitter: Emitter, count: int, callee: Callable[[int, *Ts], None], arguments: tuple[*Ts]) -> None:
    """Call `callee(index, *arguments)` for each index below the constant `count`. LLVM unrolls only small loops."""
    count_type, callee_type, argument_types = emitter.argument_types
    values = cgutils.unpack_tuple(emitter.builder, arguments)
    for index in range(count_type.literal_value):
        emitter.call_compiled(emitter.builder, callee_type, [types.int64, *argument_types], [INT64(index), *values])


def create_switch(cases: Sequence[Callable[..., object]], first_index: int = 0) -> Callable[[int, tuple], None]:
    """Return the kernel function `dispatch(index, arguments)`, which calls `cases[index](*arguments)`.

    Numba cannot index a tuple of functions, so this is a chain of closures.
    """
    case = cases[first_index]

    def call_last_case(index: int, arguments: tuple) -> None:
        case(*arguments)

    if first_index == len(cases) - 1:
        return call_last_case
    dispatch_later = create_switch(cases, first_index + 1)

    def dispatch_case(index: int, arguments: tuple) -> None:
        if index == first_index:
            case(*arguments)
        else:
            dispatch_later(index, arguments)

    return dispatch_case
