"""Converts each layout region that a rewrite has touched to its cheapest axis order, in one traversal of the graph."""

from dataclasses import replace

import onnx_ir as ir

from ortnorm.optimizer.analysis.layout_regions import BLOCKED, LayoutRegion, ReorderCost, TensorUse, find_layout_regions
from ortnorm.optimizer.analysis.nodes import get_input, get_op_type, get_permutation, get_sole_consumer, has_trait
from ortnorm.optimizer.analysis.permutations import Permutation, compose_permutations, invert_permutation
from ortnorm.optimizer.analysis.resampling import has_rounding_error, to_custom_op
from ortnorm.optimizer.matchers.axes import create_layout, flatten_layout, propagate_layout
from ortnorm.optimizer.matchers.norms import LayoutValue
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.op_traits import Trait
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.layout_conversion import convert_node_layout, is_trivial_conversion
from ortnorm.optimizer.transforms.rearrangement import LayoutBuilder
from ortnorm.report import MatchFailure

_FUSIBLE_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid")


def _remove_blocked_layout(use: TensorUse) -> TensorUse:
    """Return `use` with its permutation in the graph substituted for ONNX Runtime's blocked layout."""
    if not use.is_blocked:
        return use
    assert use.allowed_permutations is not None
    return replace(use, allowed_permutations=(use.permutation, *use.allowed_permutations[1:]))


def _select_permutation(region: LayoutRegion) -> Permutation | None:
    """Return the permutation with the lowest copy cost, or None if that is to leave `region` unchanged.

    Ties go to the one with the fewest Transposes, because ONNX Runtime may fail to fuse a Transpose into its reorder.
    """
    copy_costs = ReorderCost(region, region.uses).costs
    transpose_costs = ReorderCost(region, map(_remove_blocked_layout, region.uses)).costs
    candidates = [permutation for permutation in copy_costs if permutation != BLOCKED]
    return min(candidates, key=lambda permutation: (copy_costs[permutation], transpose_costs[permutation]))


def _find_transpose_chain(transpose: ir.Node) -> list[ir.Node]:
    """Return the nodes of a chain of a Transpose, one or more views, and `transpose`; or [] if there is none."""
    chain = [transpose]
    value = get_input(transpose, 0)
    while (producer := value.producer()) and has_trait(producer, Trait.VIEW) and get_sole_consumer(value):
        chain.insert(0, producer)
        value = get_input(producer, 0)
    if len(chain) > 1 and producer and get_op_type(producer) == "Transpose":
        return [producer, *chain]
    return []


def _emit_equivalent_reshape(replacement: ReplacementSubgraph, chain: list[ir.Node]) -> ir.Value | None:
    """Add a Reshape that computes `chain` and return its output, if `chain` preserves the order of the elements."""
    analysis = replacement.analysis
    x = get_input(chain[0], 0)
    values = [x, *(node.outputs[0] for node in chain)]
    if any(analysis.get_shape(value) is None for value in values) or not analysis[x].dtype:
        return None
    input_layout = create_layout(analysis.get_shape(x))
    layout = input_layout
    try:
        for node in chain:
            layout = propagate_layout(layout, node, analysis.get_shape(node.outputs[0]))
        if flatten_layout(layout) != flatten_layout(input_layout):
            return None
        return LayoutBuilder(replacement, x).convert_layout(LayoutValue(x, input_layout), layout)
    except MatchFailure:
        return None


def _simplify_transpose(rewriter: GraphRewriter, transpose: ir.Node, is_in_region: bool) -> None:
    """Remove `transpose` or merge it with an earlier one, if the layout changes have made that possible."""
    x = get_input(transpose, 0)
    y = transpose.outputs[0]
    chain = _find_transpose_chain(transpose)
    is_new_chain = bool(chain) and (chain[0] in rewriter.created_nodes or transpose in rewriter.created_nodes)
    with rewriter.attempt_rewrite("layout", transpose) as replacement:
        if is_new_chain and (reshaped := _emit_equivalent_reshape(replacement, chain)):
            rewriter.commit_replacement(replacement, {y: reshaped}, [get_input(chain[0], 0)])
        elif is_in_region:
            result = replacement.add_transpose(x, get_permutation(transpose, len(rewriter.analysis.get_shape(x))))
            is_unchanged = bool(replacement.nodes) and get_input(replacement.nodes[0], 0) is x
            if not is_unchanged:
                rewriter.commit_replacement(replacement, {y: result}, exact=True)


def _permute_node(
    rewriter: GraphRewriter, sensitivity: RoundingSensitivity, node: ir.Node, permutation: Permutation
) -> None:
    """Replace `node` with one that runs on tensors transposed by `permutation`, and transpose its outputs back."""
    analysis = rewriter.analysis
    with rewriter.attempt_rewrite("layout", node) as replacement:
        changes_rounding = has_rounding_error(to_custom_op(analysis, node))
        if changes_rounding and (reason := sensitivity.explain_sensitivity(node.outputs[0])):
            raise MatchFailure(reason)
        permuted_outputs = convert_node_layout(replacement, node, permutation)
        new_values = {
            output: replacement.add_transpose(permuted_output, invert_permutation(permutation))
            for output, permuted_output in zip(node.outputs, permuted_outputs, strict=True)
        }
        rewriter.commit_replacement(replacement, new_values, exact=is_trivial_conversion(analysis, node))
        rewriter.remarks.record_successor(node, permuted_outputs[0])


def _is_builtin_epilogue(node: ir.Node) -> bool:
    """Return whether `node` is an activation that ONNX Runtime fuses into its own Conv, if they stay adjacent."""
    x = get_input(node, 0)
    return (
        get_op_type(node) in _FUSIBLE_ACTIVATIONS and get_op_type(x.producer()) == "Conv" and bool(get_sole_consumer(x))
    )


def select_layouts(rewriter: GraphRewriter) -> None:
    seed_nodes = [
        node for node in rewriter.iter_nodes() if node in rewriter.created_nodes and not has_trait(node, Trait.WEIGHTED)
    ]
    node_permutations: dict[ir.Node | None, Permutation] = {}
    region_transposes = set[ir.Node]()
    for region in find_layout_regions(rewriter.analysis, seed_nodes):
        region_permutation = _select_permutation(region)
        region_transposes |= region.transposes
        for use in region.uses:
            permutation = use.resolve_permutation(region_permutation)
            if permutation not in (use.permutation, BLOCKED):
                node_permutations[use.node] = compose_permutations(invert_permutation(use.permutation), permutation)

    sensitivity = RoundingSensitivity(rewriter.analysis)
    for node in rewriter.iter_nodes():
        if node in node_permutations and not _is_builtin_epilogue(node):
            _permute_node(rewriter, sensitivity, node, node_permutations[node])
        elif get_op_type(node) == "Transpose":
            _simplify_transpose(rewriter, node, is_in_region=node in region_transposes)
