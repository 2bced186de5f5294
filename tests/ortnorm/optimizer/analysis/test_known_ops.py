"""A node with an attribute or a schema version that the matchers do not know is never rewritten."""

import onnx
import pytest

import ortnorm
from ortnorm.io.versions import is_supported_by_runtime
from ortnorm.optimizer.analysis import known_ops
from ortnorm.optimizer.op_traits import OP_TRAITS
from tests.support.models import (
    assert_outputs_preserved,
    count_ops,
    create_conv_weights,
    create_instance_norm,
    create_seeded_inputs,
    parse_model,
)

# ONNX Runtime ignores an attribute whose name starts with two underscores.
UNKNOWN_ATTRIBUTE = onnx.helper.make_attribute("__future", 1)


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize("across_channels", [0, 1, 2])
@pytest.mark.parametrize("normalize_variance", [0, 1, 2])
def test_legacy_mean_variance_normalization_keeps_its_results(opset, across_channels, normalize_variance):
    attributes = f"across_channels = {across_channels}, normalize_variance = {normalize_variance}"
    body = f"y = MeanVarianceNormalization <{attributes}> (x)"
    model = parse_model(f"(float[2,8,5,6] x) => (float[] y) {{ {body} }}", opset)
    assert_outputs_preserved(model, create_seeded_inputs(model))


@pytest.mark.parametrize("op_type", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_an_unknown_attribute_that_the_runtime_accepts_prevents_fusion(op_type):
    model = parse_model(f"(float[2,8] x) => (float[] y) {{ y = {op_type} <shift = 1> (x, g) }}", 15, g=(8,))
    result = assert_outputs_preserved(model, create_seeded_inputs(model))
    assert count_ops(result.model) == {op_type: 1}
    assert f"does not know the attribute shift of {op_type}" in result.report.explain()


@pytest.mark.parametrize("node_index", range(6))
def test_any_node_of_a_block_is_preserved_if_it_has_an_unknown_attribute(node_index):
    body = """n = InstanceNormalization (x, g, g)  r = Relu (n)  c = Conv <pads = [1, 1, 1, 1]> (r, w)  a = Add (c, x)
        p = MaxPool <kernel_shape = [2, 2]> (a)  y = Conv (p, w)"""
    weights = create_conv_weights(64, 64, 3, 3)
    model = parse_model(f"(float[1,64,H,W] x) => (float[] y) {{ {body} }}", g=(64,), w=weights)
    modified_node = model.graph.node[node_index]
    modified_node.attribute.append(UNKNOWN_ATTRIBUTE)
    optimized_model = assert_outputs_preserved(model, create_seeded_inputs(model)).model
    op_types = [node.op_type for node in optimized_model.graph.node if UNKNOWN_ATTRIBUTE in node.attribute]
    assert op_types == [modified_node.op_type]


def test_a_newer_schema_version_prevents_fusion(monkeypatch):
    monkeypatch.setattr(known_ops, "NEWEST_KNOWN_OPSET", 13)
    monkeypatch.setattr(known_ops, "_find_unknown_part", known_ops._find_unknown_part.__wrapped__)
    assert ortnorm.optimize(create_instance_norm(opset=13)).report.fused
    report = ortnorm.optimize(create_instance_norm(opset=14)).report
    assert not report.fused
    assert "does not know version 14 of Sub" in report.explain()


def test_every_attribute_up_to_the_newest_known_opset_is_listed():
    assert is_supported_by_runtime("", known_ops.NEWEST_KNOWN_OPSET)
    for op_type, entry in OP_TRAITS.items():
        for opset in range(7, known_ops.NEWEST_KNOWN_OPSET + 1):
            if entry.attributes and onnx.defs.has(op_type, opset):
                assert onnx.defs.get_schema(op_type, opset).attributes.keys() <= set(entry.attributes.split())


def test_a_conv_keeps_its_exact_rounding_before_an_unknown_node():
    weights = create_conv_weights(64, 64, 3, 3)
    model = parse_model("(float[1,64,H,W] x) => (float[] y) { c = Conv (x, w)  y = Floor (c) }", w=weights)
    model.graph.node[1].attribute.append(UNKNOWN_ATTRIBUTE)
    assert "may matter to the Floor" in ortnorm.optimize(model).report.explain()


def test_the_trait_table_has_no_misspelled_op_type():
    assert [op_type for op_type in OP_TRAITS if not onnx.defs.has(op_type)] == ["SimplifiedLayerNormalization"]
