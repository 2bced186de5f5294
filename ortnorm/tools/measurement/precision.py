"""Infers the tolerance of each output of a model from the narrowest type in which it is computed."""

import onnx_ir as ir

from ortnorm.error_metrics import TOLERANCES
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.nodes import get_attribute, get_inputs, is_custom_op, iter_subgraphs
from ortnorm.schemas.common import Precision
from ortnorm.schemas.quantized_conv import QuantizedConv


def _propagate_tolerances(
    analysis: GraphAnalysis, graph: ir.Graph, tolerances: dict[ir.Value, float], input_tolerance: float
) -> None:
    """Add the values of `graph` and its subgraphs to `tolerances`. The inputs of `graph` get `input_tolerance`."""
    tolerances.update(dict.fromkeys(graph.inputs, input_tolerance))
    for node in graph:
        tolerance = max((tolerances.get(value, 0.0) for value in get_inputs(node)), default=0.0)
        for subgraph in iter_subgraphs(node):
            _propagate_tolerances(analysis, subgraph, tolerances, tolerance)
            tolerance = max([tolerance, *(tolerances.get(value, 0.0) for value in subgraph.outputs)])
        for value in node.outputs:
            info = analysis[value]
            if not info.is_shape_derived:  # A weight that is only stored as float16 is exact.
                dtype_tolerance = TOLERANCES.get(info.dtype.numpy().name, 0.0) if info.dtype else 0.0
                tolerances[value] = max(tolerance, dtype_tolerance)


def infer_output_tolerances(model: ir.Model) -> dict[str, float]:
    """Return the tolerances by output name. A float32 output that depends on float16 values has that of float16."""
    tolerances: dict[ir.Value, float] = {}
    _propagate_tolerances(analyze_model(model), model.graph, tolerances, input_tolerance=0.0)
    return {value.name or "": tolerances.get(value, 0.0) for value in model.graph.outputs}


def uses_int16_precision(model: ir.Model) -> bool:
    """A QuantizedConv does not count, because its products are exact in int16."""
    nodes = (node for node in model.graph.all_nodes() if is_custom_op(node) and node.op_type != QuantizedConv.__name__)
    return any(get_attribute(node, "precision") == Precision.int16.name for node in nodes)
