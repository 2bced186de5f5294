"""Models that an earlier release saved still run, and models that need a newer library fail to load."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortnorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.registry import OPS
from ortnorm.schemas.schema import UNVERSIONED, serialize_attribute
from tests.support.models import load_case_data, run_model
from tests.support.native import INSTRUCTION_SETS, compute_relative_error, create_op_model, create_session, select_isa
from tests.support.nodes import create_ones

RELEASED_FILES = sorted((Path(__file__).parents[2] / "cases").glob("released*/*.onnx"))

VARIANCE_DEFAULTS = {"epsilon": 1e-5, "epsilon_outside": 0.0, "correction": 0, "centered": 1}
AFFINE_DEFAULTS = VARIANCE_DEFAULTS | {"activation": "None", "add_residual": "before"}
PADDED_NORM_DEFAULTS = AFFINE_DEFAULTS | {"data_format": "NCHW", "pad_mode": "constant", "pad_value": 0.0}
CONV_DEFAULTS = AFFINE_DEFAULTS | {
    "statistics": "none",
    "groups": 0,
    "pad_mode": "constant",
    "upsample": 1,
    "stride": 1,
    "dilation": 1,
    "transposed": 0,
    "output_activation": "None",
}
EXTENDED_CONV_DEFAULTS = CONV_DEFAULTS | {
    "filter_groups": 1,
    "planar_input": 0,
    "planar_output": 0,
    "depth_stride": 0,
    "height_stride": 0,
    "depth_dilation": 0,
    "height_dilation": 0,
}
RELEASED_SCHEMAS = {
    "FusedBatchNorm": (
        "x gamma beta mean variance activation_a activation_b residual pads",
        PADDED_NORM_DEFAULTS | {"is_training": 0},
    ),
    "InstanceNormAffine": (
        "x gamma beta activation_a activation_b residual pads",
        PADDED_NORM_DEFAULTS | {"groups": 0},
    ),
    "LayerNormAffine": ("x gamma beta activation_a activation_b residual", AFFINE_DEFAULTS | {"data_format": "NCHW"}),
    "Moments": ("x", VARIANCE_DEFAULTS | {"data_format": "NCHW"}),
    "NormConv": ("x weight bias gamma beta activation_a activation_b residual pads output_a output_b", CONV_DEFAULTS),
    "ClampedNorm": (
        "x gamma beta activation_a activation_b residual",
        AFFINE_DEFAULTS | {"data_format": "NCHW", "least_deviation": 0.0, "flat_is_zero": 0},
    ),
    "ModulatedNorm": (
        "x gamma beta mean variance scale activation_a activation_b residual",
        AFFINE_DEFAULTS | {"data_format": "NCHW", "over": "instance", "groups": 0, "scale_offset": 0.0},
    ),
    "GlobalResponseNorm": ("x gamma beta", {"data_format": "NCHW", "epsilon": 1e-6, "passed": 1.0}),
    "ExtendedConv": (
        "x weight bias gamma beta activation_a activation_b residual pads output_a output_b addend x2 x3 x4 x5",
        EXTENDED_CONV_DEFAULTS,
    ),
    "Pool": ("x window strides pads", {"reduction": "largest"}),
    "Enlarge": ("x factors", {"sampling": "nearest"}),
    "Shuffle": ("x", {"block": 2, "packing": "DCR", "to_depth": 0}),
    "Reformat": ("x", {"to": "NHWC"}),
}
"""The input names and the attribute defaults of each op, as released."""


def load_with_register(path):
    options = ort.SessionOptions()
    ortnorm.register(options)
    return ort.InferenceSession(path, options)


def load_with_library_path(path):
    options = ort.SessionOptions()
    options.register_custom_ops_library(ortnorm.get_library_path())
    return ort.InferenceSession(path, options)


def test_all_released_files_are_found():
    assert len(RELEASED_FILES) == 26 + 29


@pytest.mark.parametrize("path", RELEASED_FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
@pytest.mark.parametrize("load_session", [load_with_register, load_with_library_path, ortnorm.InferenceSession])
def test_released_file_gives_its_recorded_outputs(path, load_session):
    """`ortnorm.InferenceSession` optimizes the file for the first instruction set, and then uses the cache entry."""
    feeds, expected_outputs = load_case_data(path)
    for isa in INSTRUCTION_SETS:
        with select_isa(isa):
            actual_outputs = load_session(path).run(list(expected_outputs), feeds)
        for actual, expected in zip(actual_outputs, expected_outputs.values(), strict=True):
            assert compute_relative_error(actual, expected) < 2e-4, isa


@pytest.mark.parametrize("op_name", RELEASED_SCHEMAS)
def test_released_op_gains_no_attribute(op_name):
    """A library cannot list a node's attributes, so an older one would ignore a new one and give wrong results."""
    op = OPS[op_name]
    released_inputs, released_defaults = RELEASED_SCHEMAS[op_name]
    input_names = released_inputs.split()
    assert list(op.INPUTS[: len(input_names)]) == input_names
    defaults = {name: serialize_attribute(spec.default) for name, spec in op.get_attribute_specs().items()}
    assert defaults == released_defaults


def test_only_released_ops_lack_a_schema_version():
    assert {name for name, op in OPS.items() if op.SCHEMA_VERSION == UNVERSIONED} == set(RELEASED_SCHEMAS)


def create_future_model(edit_node):
    """Return a model of one node, to which `edit_node` applies a change that a future release might make."""
    node = {"x": create_ones(1, 2, 3), "activation": "Relu"}
    model = onnx.load_from_string(create_op_model(InstanceNormAffine, node))
    edit_node(model.graph.node[0])
    return model


@pytest.mark.parametrize(
    ("edit_node", "message"),
    [
        (lambda node: setattr(node, "op_type", "InstanceNormAffine2"), "InstanceNormAffine2"),
        (lambda node: node.input.append("x"), "input size 8"),
        (lambda node: setattr(node.attribute[0], "s", b"Unknown"), "activation must be one of"),
        (lambda node: node.attribute.append(onnx.helper.make_attribute("centered", 2)), "centered must be"),
    ],
    ids=["op", "input", "choice", "range"],
)
def test_older_library_rejects_every_kind_of_schema_extension(edit_node, message):
    with pytest.raises(Exception, match=message):
        create_session(create_future_model(edit_node).SerializeToString())


def test_optimizer_leaves_a_node_with_an_unknown_attribute_unchanged():
    model = create_future_model(lambda node: node.attribute.append(onnx.helper.make_attribute("unknown", 1)))
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 2, 3]))
    model.graph.node.append(onnx.helper.make_node("Add", ["out_y", "x"], ["sum"]))
    model.graph.output[0].name = "sum"
    assert [node.op_type for node in ortnorm.optimize(model).model.graph.node] == ["InstanceNormAffine", "Add"]

    # Without that attribute, the Add is fused.
    del model.graph.node[0].attribute[-1]
    optimized_model = ortnorm.optimize(model).model
    assert [node.op_type for node in optimized_model.graph.node] == ["InstanceNormAffine"]
    np.testing.assert_array_equal(run_model(optimized_model, {"x": create_ones(1, 2, 3)})["sum"], 1)
