"""Loading preserves the content of a valid model."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from ortnorm.io import load, to_proto
from tests.ortnorm.io.helpers import (
    CASE_PATHS,
    FUNCTION_HEADER,
    create_tiny_model,
    create_weighted_model,
    pass_to_runtime,
    run_weighted_model,
    write_external_model,
)
from tests.support.systems import needs_symlinks


def test_every_case_keeps_its_nodes_in_order():
    assert CASE_PATHS
    for path in CASE_PATHS:
        if "sparse" in path.stem:
            continue
        expected = onnx.load(path).graph
        actual = to_proto(load(path)).graph
        for tensor in expected.initializer:
            tensor.ClearField("data_location")  # onnx.load sets it to its default when it reads external data.
        assert [node.op_type for node in actual.node] == [node.op_type for node in expected.node], path
        assert actual.input == expected.input
        assert actual.output == expected.output
        assert actual.initializer == expected.initializer


@pytest.mark.parametrize("single_data_file", [True, False])
@pytest.mark.parametrize("file_name", ["model.onnx", "a b/[é] (1).ONNX", "model.json"])
def test_external_data_is_loaded_for_every_kind_of_weight(tmp_path, file_name, single_data_file):
    model = load(write_external_model(tmp_path / file_name, single_data_file=single_data_file))
    assert run_weighted_model(to_proto(model).SerializeToString()) == 15
    assert isinstance(model.graph.initializers["a"].const_value, ir.ExternalTensor)


def test_a_relative_path_survives_a_change_of_working_directory(source_path, monkeypatch):
    monkeypatch.chdir(source_path.parent)
    model = load(source_path.name)
    monkeypatch.chdir("..")
    assert run_weighted_model(pass_to_runtime(model)) == 15


@needs_symlinks
def test_hugging_face_symlinks_are_followed(hugging_face_path):
    assert run_weighted_model(pass_to_runtime(load(hugging_face_path))) == 15


def test_packed_external_tensors_are_unpacked(tmp_path):
    proto = create_tiny_model()
    proto.graph.initializer.append(helper.make_tensor("w", TensorProto.UINT4, [3], b"\x21\x03", raw=True))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    tensor = load(tmp_path / "m.onnx").graph.initializers["w"].const_value
    assert np.asarray(tensor, np.uint8).tolist() == [1, 2, 3]


def test_the_callers_proto_is_not_modified():
    proto = create_weighted_model()
    load(proto).graph.initializers["a"].name = "renamed"
    assert proto == create_weighted_model()


def test_unsorted_nodes_are_sorted():
    model = load(create_tiny_model("y = Add(a, b) a = Relu(x) b = Neg(x)"))
    assert [node.op_type for node in model.graph] == ["Relu", "Neg", "Add"]


def test_a_round_trip_loses_nothing():
    function_text = f"{FUNCTION_HEADER} F (a) => (b) {{ b = Neg(a) }}"
    proto = create_tiny_model('h = local.F(x) y = other.Op<words = ["a"]>(h)', function_text)
    proto.opset_import.add(domain="other", version=7)
    proto.producer_name = "p"
    proto.producer_version = "1"
    proto.domain = "d"
    proto.model_version = 3

    graph = proto.graph
    graph.initializer.append(helper.make_tensor("f", TensorProto.FLOAT, [1], [2]))
    graph.initializer.append(helper.make_tensor("s", TensorProto.STRING, [2], [b"a\0", b"\xff"]))
    for tensor in graph.initializer:
        graph.value_info.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    graph.value_info.append(
        helper.make_tensor_value_info("h", TensorProto.FLOAT, ["n", None], shape_denotation=["DATA_BATCH", "C"])
    )
    graph.input[0].type.denotation = "IMAGE"
    map_type = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(map_type))
    graph.quantization_annotation.add(tensor_name="h").quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="f")

    function = proto.functions[0]
    function.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [2]))
    function.node[0].ClearField("domain")  # An empty and an unset domain are equivalent, but compare unequal.

    for message in (proto, graph, function, *graph.node, *graph.initializer, *graph.input, *graph.output):
        message.doc_string = "doc"
        message.metadata_props.add(key="k", value="v")
    assert to_proto(load(proto)) == proto
