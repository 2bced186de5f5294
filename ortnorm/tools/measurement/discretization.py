"""Compares two models that contain discretizing nodes: those that quantize, round or compare.

At such a node, which the user docs call a *step*, the last bit of an input can change the result by a whole unit, and
later ones amplify the difference. The candidate model is therefore *synchronized*: it runs with the reference model's
result at every discretizing node. The inputs of those nodes and the graph outputs must then agree as closely as in any
other model.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm import io
from ortnorm.directories import create_temporary_directory
from ortnorm.error_metrics import compute_error, get_tolerance
from ortnorm.io.datasets import Tensors
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.nodes import get_input, get_inputs, get_op_type, has_trait
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.tools.measurement.fused_quantizers import bypass_fused_quantizers
from ortnorm.tools.measurement.sessions import create_unoptimized_runner

# The output of a discretizing node may differ in this fraction of its elements, or in this count if that is larger.
_MAX_MISMATCH_FRACTION = 0.01
_ALLOWED_MISMATCH_COUNT = 2


class SynchronizedRun(NamedTuple):
    outputs: dict[str, Any]
    """The outputs of the synchronized candidate."""
    expected: dict[str, Any]
    """Those of the reference, without the quantizers that the candidate has fused."""
    mismatch_count: int
    """The number of elements at which the candidate's own discretizing nodes differ from the reference's."""


def _is_discretizing(analysis: GraphAnalysis, node: ir.Node) -> bool:
    if not get_inputs(node):
        return False
    input_info = analysis[get_input(node, 0)]
    if input_info.is_shape_derived or not (input_info.dtype and input_info.dtype.is_floating_point()):
        return False
    output_dtype = analysis[node.outputs[0]].dtype
    is_integer_cast = get_op_type(node) == "Cast" and output_dtype is not None and not output_dtype.is_floating_point()
    is_discretizing_contrib_op = node.domain == "com.microsoft" and node.op_type in get_op_types(Trait.DISCRETIZING)
    return is_discretizing_contrib_op or has_trait(node, Trait.DISCRETIZING) or is_integer_cast


def _find_discretizing_nodes(model: ir.Model) -> dict[tuple[str | None, ...], ir.Node]:
    """Return the main graph's discretizing nodes, keyed by op type and output names to match them across models."""
    analysis = analyze_model(model)
    nodes = (node for node in model.graph if _is_discretizing(analysis, node))
    return {(node.op_type, *(value.name for value in node.outputs)): node for node in nodes}


def is_quantized(path: Path) -> bool:
    """Return whether the model at `path` has a QuantizeLinear, DequantizeLinear or DynamicQuantizeLinear node.

    Weight-only quantization counts, because ONNX Runtime may then quantize the activations too.
    """
    return any("uantizeLinear" in node.op_type for node in io.load(path).graph.all_nodes())


def has_discretizing_nodes(path: Path) -> bool:
    return bool(_find_discretizing_nodes(io.load(path)))


def _create_probes(nodes: list[ir.Node], direction: Literal["in", "out"]) -> dict[str, ir.Value]:
    """Return the inputs or the outputs of `nodes`, keyed by probe names that depend only on their indices."""
    probes = {}
    for node_index, node in enumerate(nodes):
        values = node.inputs if direction == "in" else node.outputs
        for value_index, value in enumerate(values):
            if value is not None and value.name:
                probes[f"ortnorm_{direction}_{node_index}_{value_index}"] = value
    return probes


def _add_graph_outputs(model: ir.Model, probes: Mapping[str, ir.Value]) -> None:
    for name, value in probes.items():
        identity = ir.node("Identity", [value])
        model.graph.append(identity)
        identity.outputs[0].name = name
        model.graph.outputs.append(identity.outputs[0])


def _replace_with_graph_input(model: ir.Model, value: ir.Value, name: str, array: np.ndarray) -> None:
    """Redirect the consumers of `value` to a new graph input called `name`, with the type and shape of `array`."""
    graph_input = ir.val(name, ir.tensor(array).dtype, array.shape)
    model.graph.inputs.append(graph_input)
    for node, input_index in list(value.uses()):
        node.replace_input_with(input_index, graph_input)


def _run_model(model: ir.Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    with create_temporary_directory() as directory:
        path = directory / "model.onnx"
        io.save(model, path)
        return create_unoptimized_runner(path)(inputs)


def _is_within_tolerance(actual: np.ndarray, expected: np.ndarray, tolerance: float | None) -> bool:
    """Compare with `tolerance` if it is set and `expected` is floating-point, and else with the type's tolerance."""
    if tolerance is None or expected.dtype.kind != "f":
        tolerance = get_tolerance(expected)
    return compute_error(actual, expected).maximum <= tolerance


def _count_mismatches(actual: np.ndarray, expected: np.ndarray, tolerance: float | None) -> int | None:
    """Return how many elements of a discretizing node's output differ, or None if rounding cannot explain them."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return None
    if _is_within_tolerance(actual, expected, tolerance):
        return 0
    mismatch_count = int(np.count_nonzero(actual != expected))
    if mismatch_count > max(_MAX_MISMATCH_FRACTION * expected.size, _ALLOWED_MISMATCH_COUNT):
        return None
    return mismatch_count


def run_synchronized(
    reference: ir.Model, candidate: ir.Model, inputs: Tensors, tolerance: float | None
) -> SynchronizedRun | None:
    """Run `candidate` with the results of `reference` at their common discretizing nodes. This modifies both models.

    Return None if the models disagree at an input of such a node, or at too many elements of its output.
    """
    bypass_fused_quantizers(reference, candidate)
    reference_nodes_by_key = _find_discretizing_nodes(reference)
    candidate_nodes_by_key = _find_discretizing_nodes(candidate)
    common_keys = [key for key in reference_nodes_by_key if key in candidate_nodes_by_key]
    reference_nodes = [reference_nodes_by_key[key] for key in common_keys]
    candidate_nodes = [candidate_nodes_by_key[key] for key in common_keys]

    reference_input_probes = _create_probes(reference_nodes, "in")
    _add_graph_outputs(reference, reference_input_probes | _create_probes(reference_nodes, "out"))
    expected = _run_model(reference, inputs)

    output_probes = _create_probes(candidate_nodes, "out")
    overrides = {}
    for name, value in output_probes.items():
        override_name = f"{name}_override"
        overrides[override_name] = expected[name]
        _replace_with_graph_input(candidate, value, override_name, expected[name])
    # Create these after the replacement, because one discretizing node may consume the output of another.
    input_probes = _create_probes(candidate_nodes, "in")
    _add_graph_outputs(candidate, input_probes | output_probes)
    actual = _run_model(candidate, inputs | overrides)

    if input_probes.keys() != reference_input_probes.keys():
        return None
    if not all(_is_within_tolerance(actual[name], expected[name], tolerance) for name in input_probes):
        return None
    total_mismatch_count = 0
    for name, value in output_probes.items():
        mismatch_count = _count_mismatches(actual[name], expected[name], tolerance)
        if mismatch_count is None:
            return None
        total_mismatch_count += mismatch_count
        if value.is_graph_output():  # This output has just passed, so it must not fail the caller's stricter check.
            actual[str(value.name)] = expected[name]
    return SynchronizedRun(actual, expected, total_mismatch_count)
