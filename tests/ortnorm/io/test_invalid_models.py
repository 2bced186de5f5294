"""Loading rejects an invalid model with a one-line `OrtnormError`."""

import gzip
import io
import os
import random
import re
import tarfile
import zipfile
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto

from ortnorm import OrtnormError
from ortnorm.io import load, to_proto
from tests.ortnorm.io.helpers import (
    CASE_PATHS,
    FUNCTION_HEADER,
    MISSING_FILE_PATTERN,
    create_tiny_model,
    create_weighted_model,
    get_load_error,
    pass_to_runtime,
)
from tests.support.systems import CAN_SYMLINK


def create_zip_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model.onnx", create_tiny_model().SerializeToString())
    return buffer.getvalue()


def create_tar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return buffer.getvalue()


def create_modified_model(modify):
    proto = create_tiny_model()
    modify(proto)
    return proto


def create_model_with_tensor(**fields):
    return create_modified_model(lambda proto: proto.graph.initializer.add(name="w\n", **fields))


def create_nested_model(depth):
    proto = create_tiny_model()
    graph = proto.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "inner"
    return proto


def create_call_chain_model(function_count, body_template):
    """Return a model with a chain of local functions. In `body_template`, `{callee}` is the next one's name."""
    functions = []
    for index in range(function_count):
        body = body_template.format(callee=f"local.F{index + 1}")
        functions.append(f"{FUNCTION_HEADER} F{index} (x) => (y) {{ {body} }}")
    return create_tiny_model("y = local.F0(x)", " ".join(functions))


# Each key is a substring of the expected error message.
INVALID_MODELS = {
    "is empty": b"",
    "is truncated or corrupt": create_weighted_model().SerializeToString()[:5000],
    "declares no opset": create_modified_model(lambda proto: proto.ClearField("opset_import")),
    "not an ONNX model": b"hello, world\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    ".ort format": b"\x14\0\0\0ORTM" + bytes(32),
    "a zip archive": create_zip_archive(),
    "a tar archive": create_tar_archive(),
    "a gzip archive": gzip.compress(b"model"),
    "web page": b"<!DOCTYPE html><html>",
    "cycle": create_tiny_model("a = Add(x, y) y = Relu(a)"),
    "reads 'undefined'": create_tiny_model("y = Relu(undefined)"),
    "its output 'y'": create_tiny_model("z = Relu(x)"),
    "'y' is defined twice": create_tiny_model("y = Relu(x) y = Neg(x)"),
    "uses opset 999": create_modified_model(lambda proto: setattr(proto.opset_import[0], "version", 999)),
    "uses ai.onnx.ml opset 99": create_modified_model(
        lambda proto: proto.opset_import.add(domain="ai.onnx.ml", version=99)
    ),
    "uses IR version 99": create_modified_model(lambda proto: setattr(proto, "ir_version", 99)),
    "holds 4 bytes": create_model_with_tensor(data_type=TensorProto.FLOAT, dims=[2**40], raw_data=bytes(4)),
    "holds 0 values": create_model_with_tensor(data_type=TensorProto.FLOAT, dims=[2]),
    "holds 1 strings": create_model_with_tensor(data_type=TensorProto.STRING, dims=[2], string_data=[b"a"]),
    "invalid type or shape": create_model_with_tensor(data_type=TensorProto.FLOAT, dims=[-1, -1], float_data=[1]),
    "not a valid DataType": create_model_with_tensor(data_type=99),
    "more than 24 deep": create_nested_model(25),
    "nests subgraphs": create_nested_model(40),
    "'F0' is recursive": create_call_chain_model(1, "y = local.F0(x)"),
    "more than 64 deep": create_call_chain_model(70, "y = {callee}(x)"),
    "more than 1,000,000 nodes": create_call_chain_model(40, "h = {callee}(x) y = {callee}(h)"),
    "sparse tensor '' is invalid": create_modified_model(lambda proto: proto.graph.sparse_initializer.add()),
    "training_info": create_modified_model(lambda proto: proto.training_info.add()),
}


@pytest.mark.parametrize("expected_message", INVALID_MODELS)
def test_an_invalid_file_raises_a_one_line_error(tmp_path, expected_message, capfd):
    model = INVALID_MODELS[expected_message]
    (tmp_path / "m.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    assert expected_message in get_load_error(tmp_path / "m.onnx")
    assert capfd.readouterr() == ("", "")


def test_nesting_up_to_the_limit_is_accepted():
    assert str(to_proto(load(create_nested_model(24)))).count("then_branch") == 24


def test_a_source_that_is_not_a_file_is_rejected(tmp_path):
    assert re.search(MISSING_FILE_PATTERN, get_load_error(tmp_path / "missing.onnx"))
    assert "directory" in get_load_error(tmp_path)
    with pytest.raises(OrtnormError, match="not NoneType"):
        load(None)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="needs POSIX permissions and a non-root user")
def test_an_unreadable_file_is_rejected(source_path):
    source_path.chmod(0)
    assert "Permission denied" in get_load_error(source_path)


def test_the_error_names_the_newest_opset_that_the_runtime_supports():
    with pytest.raises(OrtnormError) as caught:
        load(INVALID_MODELS["uses opset 999"])
    max_opset = int(re.search(r"up to (\d+);", str(caught.value))[1])
    proto = create_tiny_model()
    proto.opset_import[0].version = max_opset
    assert ort.InferenceSession(pass_to_runtime(load(proto))).get_inputs()[0].name == "x"
    proto.opset_import[0].version = max_opset + 1
    with pytest.raises(Exception, match=r"(?i)opset"):
        ort.InferenceSession(proto.SerializeToString())


def test_corruption_raises_only_the_documented_error():
    original_bytes = CASE_PATHS[0].read_bytes()
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(300):
        corrupt_bytes = bytearray(original_bytes)
        corrupt_bytes[rng.randrange(len(corrupt_bytes))] = rng.randrange(256)
        try:
            pass_to_runtime(load(bytes(corrupt_bytes)))
        except OrtnormError:
            rejected_count += 1
    assert rejected_count > 0


def test_missing_or_truncated_external_data_is_rejected(source_path):
    model = load(source_path)
    data_path = source_path.with_suffix(".onnx.data")
    os.truncate(data_path, 100)
    assert "'model.onnx.data' is truncated" in get_load_error(source_path)
    with pytest.raises(OrtnormError, match="truncated after"):
        to_proto(model)
    data_path.unlink()
    assert "'model.onnx.data' is missing" in get_load_error(source_path)


def test_a_model_with_external_data_must_be_passed_as_a_path(source_path):
    for source in (source_path.read_bytes(), onnx.load(source_path, load_external_data=False)):
        with pytest.raises(OrtnormError, match="pass the model's path"):
            load(source)


OUTSIDE_LOCATIONS = ["../outside", "sub/../../outside", "{tmp_path}/outside", "/outside"]
if CAN_SYMLINK:
    OUTSIDE_LOCATIONS += ["link", "up/outside"]


@pytest.mark.parametrize("location", OUTSIDE_LOCATIONS)
def test_data_outside_the_model_directory_is_rejected(source_path, tmp_path, location):
    (tmp_path / "outside").write_bytes(bytes(2**16))
    if CAN_SYMLINK:
        (source_path.parent / "link").symlink_to(Path("../outside"))
        (source_path.parent / "up").symlink_to("..", target_is_directory=True)
    proto = onnx.load(source_path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(tmp_path=tmp_path)
    source_path.write_bytes(proto.SerializeToString())
    assert "outside the model's directory" in get_load_error(source_path)
