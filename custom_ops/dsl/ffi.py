"""Calls to and from C.

A signature reads like `int(word, word, ...)`. A *word* is an address or a 64-bit integer, which every platform passes
in the same way. Kernels see each argument and result as a word.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from custom_ops.dsl.jit import INT32, INT64, Emitter, intrinsic
from custom_ops.dsl.memory import emit_word_cast

_C_TYPES = {"word": INT64, "int": INT32, "void": ir.VoidType()}


def _parse_signature(signature: str) -> ir.FunctionType:
    return_type, *parameters = signature.translate(str.maketrans("(,)", "   ")).split()
    parameter_types = [_C_TYPES[parameter] for parameter in parameters if parameter != "..."]
    return ir.FunctionType(_C_TYPES[return_type], parameter_types, var_arg="..." in parameters)


def _emit_call(
    builder: ir.IRBuilder, function: ir.Value, function_type: ir.FunctionType, arguments: list[ir.Value]
) -> ir.Value:
    """For a variadic function, the last of `arguments` is a tuple of the variadic ones."""
    variadic = cgutils.unpack_tuple(builder, arguments.pop()) if function_type.var_arg else []
    fixed = [
        builder.trunc(emit_word_cast(builder, value), parameter_type)
        for value, parameter_type in zip(arguments, function_type.args, strict=True)
    ]
    result = builder.call(function, fixed + [emit_word_cast(builder, value) for value in variadic])
    return INT64(0) if function_type.return_type == _C_TYPES["void"] else builder.sext(result, INT64)


def declare_external(name: str, signature: str) -> Any:
    """Declare a C function with up to six parameters, which the linker resolves."""

    def emit_call(
        emitter: Emitter,
        a: ir.Value = None,
        b: ir.Value = None,
        c: ir.Value = None,
        d: ir.Value = None,
        e: ir.Value = None,
        f: ir.Value = None,
    ) -> ir.Value:
        function_type = _parse_signature(signature)
        function = cgutils.get_or_insert_function(emitter.builder.module, function_type, name)
        arguments = [argument for argument in (a, b, c, d, e, f) if argument is not None]
        return _emit_call(emitter.builder, function, function_type, arguments)

    return intrinsic(types.int64)(emit_call)


def declare_table_entry(index: int, signature: str) -> Any:
    """Declare a C function in a table of function pointers. Call it with the table and a tuple of the arguments."""

    def emit_call(emitter: Emitter, table: ir.Value, arguments: ir.Value) -> ir.Value:
        builder = emitter.builder
        function_type = _parse_signature(signature)
        function = builder.inttoptr(builder.load(builder.gep(table, [INT64(index)])), function_type.as_pointer())
        return _emit_call(builder, function, function_type, cgutils.unpack_tuple(builder, arguments))

    return intrinsic(types.int64)(emit_call)


@intrinsic(types.int32)
def to_c_int(emitter: Emitter, value: int) -> int:
    """Convert the result of a callback that C declares as an int or an enum."""
    return emitter.builder.trunc(value, INT32)


@intrinsic(types.int64)
def get_return_address(emitter: Emitter) -> int:
    """The calling function must be inlined into the C function whose return address is needed."""
    address = emitter.call_symbol("llvm.returnaddress", INT64.as_pointer(), INT32(0))
    return emit_word_cast(emitter.builder, address)


def _emit_c_wrapper(emitter: Emitter, name: str, leading_arguments: Sequence[int] = ()) -> ir.Function:
    callee = emitter.argument_types[0]
    parameter_types = [types.unliteral(example) for example in emitter.argument_types[1]]
    argument_types = [types.int64] * len(leading_arguments) + parameter_types
    result_type = callee.get_call_type(emitter.context.typing_context, argument_types, {}).return_type
    c_result_type = {types.none: ir.VoidType(), types.int32: INT32}.get(result_type, INT64)
    signature = ir.FunctionType(c_result_type, list(map(emitter.get_llvm_type, parameter_types)))
    wrapper = ir.Function(emitter.builder.module, signature, name)
    builder = ir.IRBuilder(wrapper.append_basic_block())
    result = emitter.call_compiled(builder, callee, argument_types, [*map(INT64, leading_arguments), *wrapper.args])
    if result_type == types.none:
        builder.ret_void()
    else:
        builder.ret(builder.trunc(emit_word_cast(builder, result), c_result_type))
    return wrapper


def _emit_callback(emitter: Emitter, leading_arguments: Sequence[int] = ()) -> ir.Value:
    name = emitter.builder.module.get_unique_name(emitter.argument_types[0].dispatcher.__name__)
    wrapper = _emit_c_wrapper(emitter, name, leading_arguments)
    wrapper.linkage = "internal"
    return emit_word_cast(emitter.builder, wrapper)


@intrinsic(types.int64)
def create_callback[*Ts](emitter: Emitter, callee: Callable[[*Ts], object], examples: tuple[*Ts]) -> int:
    """Return a C function pointer to `callee`, compiled for arguments of the types that `examples` have."""
    return _emit_callback(emitter)


@intrinsic(lambda callee, examples, count, index: types.int64 if isinstance(count, types.IntegerLiteral) else None)
def create_indexed_callback[*Ts](
    emitter: Emitter, callee: Callable[[int, *Ts], object], examples: tuple[*Ts], count: int, index: int
) -> int:
    """Like `create_callback`, but `callee` first receives `index`, which must be less than the constant `count`."""
    builder = emitter.builder
    result = INT64(0)
    for case in range(emitter.argument_types[2].literal_value):
        result = builder.select(builder.icmp_signed("==", index, INT64(case)), _emit_callback(emitter, [case]), result)
    return result


@intrinsic(lambda callee, examples, name: types.none if isinstance(name, types.StringLiteral) else None)
def export_function[*Ts](emitter: Emitter, callee: Callable[[*Ts], object], examples: tuple[*Ts], name: str) -> None:
    """Like `create_callback`, but define the C function as the symbol `name`."""
    _emit_c_wrapper(emitter, emitter.argument_types[2].literal_value)
