"""The element types of an op's tensors."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np


class DType(IntEnum):
    """The values are those of `onnx.TensorProto.DataType`."""

    FLOAT32 = 1
    UINT8 = 2
    INT16 = 5
    INT64 = 7
    FLOAT16 = 10

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(self.name.lower())


class TypeVariable(Enum):
    """Like a type constraint in an ONNX schema: inputs that declare the same variable have the same dtype."""

    DATA = auto()
    """The dtype of the tensors that flow through the model, and of all outputs."""
    PARAMETER = auto()
    """The dtype of weights and per-channel parameters. Kernels read them as float32."""


class TypeBinding(NamedTuple):
    """A dtype for each `TypeVariable`."""

    data: DType
    parameter: DType

    def resolve_dtype(self, declared: DType | TypeVariable) -> DType:
        if isinstance(declared, DType):
            return declared
        return self.data if declared == TypeVariable.DATA else self.parameter


FLOAT32_BINDING = TypeBinding(data=DType.FLOAT32, parameter=DType.FLOAT32)
MIXED_BINDING = TypeBinding(data=DType.FLOAT16, parameter=DType.FLOAT32)
FLOAT16_BINDING = TypeBinding(data=DType.FLOAT16, parameter=DType.FLOAT16)
FLOAT_BINDINGS = (FLOAT32_BINDING, MIXED_BINDING, FLOAT16_BINDING)
