"""The `python` backend: onnxruntime-extensions calls the NumPy definitions.

Importing this module declares the ops for the whole process, so only `register` does, and only when asked.
"""

import numpy as np
from onnxruntime_extensions import PyCustomOpDef, get_library_path, onnx_op

from ortnorm.schemas.dtypes import DType
from ortnorm.schemas.registry import OPS
from ortnorm.schemas.schema import DOMAIN, Array, AttributeValue, Op

__all__ = ["get_library_path"]

_TYPES = {float: PyCustomOpDef.dt_float, int: PyCustomOpDef.dt_int64, str: PyCustomOpDef.dt_string}
_INTEGER_TYPES: dict[object, int] = {DType.INT64: PyCustomOpDef.dt_int64, DType.UINT8: PyCustomOpDef.dt_uint8}


def _declare_op(op: type[Op]) -> None:
    def compute_outputs(*inputs: Array, **attributes: AttributeValue) -> Array | tuple[Array, ...]:
        reference = op.from_node(inputs, attributes).evaluate_reference()
        outputs = tuple(np.ascontiguousarray(output, np.float32) for output in reference)
        return outputs if len(outputs) > 1 else outputs[0]

    onnx_op(
        op_type=f"{DOMAIN}::{op.__name__}",
        inputs=[_INTEGER_TYPES.get(dtype, _TYPES[float]) for dtype in op.get_input_dtypes().values()],
        outputs=[_TYPES[float]] * len(op.OUTPUTS),
        attrs={name: _TYPES[type(value)] for name, value in op(x=None).attribute_values.items()},
    )(compute_outputs)


for _op in OPS.values():
    _declare_op(_op)
