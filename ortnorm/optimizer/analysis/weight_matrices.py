"""Finds the stored tensor behind the weight of a MatMul or a Gemm."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.nodes import get_input, get_op_type, get_permutation

WEIGHT_MATRIX = "ortnorm.weight_matrix"
"""The `meta` key of a packed constant, for the WeightMatrix that it holds."""

_EXACT_IN_FLOAT32 = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class WeightMatrix:
    """Some columns of a constant, as [input channels, output channels]."""

    source: ir.Value
    is_transposed: bool
    input_channels: int
    columns: range

    def read_array(self, analysis: GraphAnalysis) -> np.ndarray:
        """The result is float32 or float16."""
        tensor = analysis[self.source].tensor
        array = analysis.get_array(self.source) if tensor is None else read_weight(tensor)
        assert array is not None
        matrix = (array.T if self.is_transposed else array)[:, self.columns.start : self.columns.stop]
        return matrix if matrix.dtype == np.float16 else matrix.astype(np.float32, copy=False)


def find_weight_matrix(analysis: GraphAnalysis, weight: ir.Value, is_transposed: bool) -> WeightMatrix | None:
    """Return None unless the float32 `weight` is a constant matrix that can be read."""
    if not analysis[weight].is_constant or len(analysis.get_shape(weight) or ()) != 2:
        return None
    while analysis[weight].tensor is None and (node := weight.producer()):
        op_type = get_op_type(node)
        source = get_input(node, 0)
        if op_type == "Transpose":
            is_transposed ^= get_permutation(node, 2) == (1, 0)
        elif op_type != "Identity" and not (op_type == "Cast" and _is_exact_cast(analysis, source, weight)):
            break
        weight = source
    if analysis[weight].tensor is None and analysis.get_array(weight) is None:
        return None
    input_channels, output_channels = analysis.get_shape(weight)[:: -1 if is_transposed else 1]
    return WeightMatrix(weight, is_transposed, input_channels, range(output_channels))


def _is_exact_cast(analysis: GraphAnalysis, source: ir.Value, result: ir.Value) -> bool:
    return analysis[source].dtype in _EXACT_IN_FLOAT32 and analysis[result].dtype == ir.DataType.FLOAT
