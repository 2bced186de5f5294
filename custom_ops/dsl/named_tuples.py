"""Teaches Numba a named tuple's `_replace`."""

import inspect
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate, bound_function, infer_getattr, signature
from numba.extending import lower_builtin

_REPLACE = "namedtuple._replace"


@infer_getattr
class _NamedTupleMethods(AttributeTemplate):
    key = types.BaseNamedTuple

    @bound_function(_REPLACE)
    def resolve__replace(self, record_type: Any, positional: Any, keywords: dict[str, types.Type]) -> Any:
        """Every field is a parameter, and one that is not replaced has the type `none`. No field changes its type."""
        if positional or not set(keywords) <= set(record_type.fields):
            return None
        fields = zip(record_type.fields, record_type, strict=True)
        argument_types = [field_type if name in keywords else types.none for name, field_type in fields]
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
            for name in record_type.fields
        ]
        return signature(record_type, *argument_types).replace(pysig=inspect.Signature(parameters))


@lower_builtin(_REPLACE, types.BaseNamedTuple, types.VarArg(types.Any))
def _lower_replace(context: Any, builder: ir.IRBuilder, call_signature: Any, arguments: list[ir.Value]) -> ir.Value:
    record, *values = arguments
    for index, (value, value_type) in enumerate(zip(values, call_signature.args[1:], strict=True)):
        if value_type != types.none:
            record = builder.insert_value(record, value, index)
    return record
