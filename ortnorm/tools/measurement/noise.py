"""Replaces random ops with deterministic noise, so that two models that draw random numbers can be compared."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortnorm import io
from ortnorm.directories import create_temporary_directory
from ortnorm.io.traversal import list_all_nodes
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_op_type

_REPLACEABLE_RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_RANDOM_OPS = (*_REPLACEABLE_RANDOM_OPS, "Bernoulli", "Multinomial")
_NOISE_TABLE_SIZE = 65_537
_MIN_OPSET = 11
"""The replacement uses Range, which this opset introduced."""


def _is_random_node(node: ir.Node) -> bool:
    # The third input of Dropout enables training mode.
    return node.op_type in _RANDOM_OPS or (node.op_type == "Dropout" and len(node.inputs) > 2)


def find_random_op_types(model: ir.Model) -> set[str]:
    return {node.op_type for node in list_all_nodes(model) if _is_random_node(node)}


def _sample_noise_table(node: ir.Node) -> np.ndarray:
    """Return samples from the distribution of the random `node`, drawn with a fixed seed."""
    rng = np.random.default_rng(0)
    if "Normal" in node.op_type:
        return rng.normal(get_attribute(node, "mean", 0), get_attribute(node, "scale", 1), _NOISE_TABLE_SIZE)
    return rng.uniform(get_attribute(node, "low", 0), get_attribute(node, "high", 1), _NOISE_TABLE_SIZE)


def _replace_with_noise_table(node: ir.Node, dtype: ir.DataType) -> None:
    """Replace the random `node` with a cyclic lookup in a constant table of type `dtype`.

    Setting the node's seed is not enough, because each run of a session would still draw new values.
    """
    new_nodes: list[ir.Node] = []

    def add_node(op_type: str, *inputs: ir.Value, **attributes: ir.TensorProtocol) -> ir.Value:
        new_node = ir.node(op_type, inputs, attributes)
        new_nodes.append(new_node)
        output = new_node.outputs[0]
        output.name = f"{node.outputs[0].name}_fixed_{len(new_nodes)}"
        return output

    def add_constant(value: object, numpy_dtype: np.dtype | type = np.int64) -> ir.Value:
        return add_node("Constant", value=ir.tensor(np.array(value, numpy_dtype)))

    shape = add_node("Shape", get_input(node, 0)) if node.inputs else add_constant(get_attribute(node, "shape"))
    element_count = add_node("Size", add_node("Expand", add_constant(0, np.uint8), shape))
    flat_indices = add_node("Range", add_constant(0), element_count, add_constant(1))
    table_indices = add_node("Mod", flat_indices, add_constant(_NOISE_TABLE_SIZE))
    table = add_constant(_sample_noise_table(node), dtype.numpy())
    noise = add_node("Reshape", add_node("Gather", table, table_indices), shape)
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], new_nodes, node.outputs, [noise])


def _replace_random_nodes(model: ir.Model) -> bool:
    """Replace the normal and uniform random nodes of `model` in place, and return whether any was replaced."""
    nodes = [node for node in model.graph.all_nodes() if get_op_type(node) in _REPLACEABLE_RANDOM_OPS]
    if not nodes:
        return False
    analysis = analyze_model(model)
    if analysis.opset < _MIN_OPSET:
        return False
    for node in nodes:
        input_dtype = analysis[get_input(node, 0)].dtype if node.inputs else None
        dtype = ir.DataType(get_attribute(node, "dtype", input_dtype or ir.DataType.FLOAT))
        _replace_with_noise_table(node, dtype)
    return True


@contextmanager
def make_noise_deterministic(path: Path) -> Iterator[Path]:
    """Yield a temporary copy of the model with deterministic noise, or `path` if no random node can be replaced."""
    model = io.load(path)
    if not _replace_random_nodes(model):
        del model  # Release the weights while the caller runs the model.
        yield path
        return
    with create_temporary_directory() as directory:
        copy_path = directory / path.name
        io.save(model, copy_path)
        del model
        yield copy_path
