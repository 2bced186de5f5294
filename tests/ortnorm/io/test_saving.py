"""Saving is atomic, and never deletes data that a model still references."""

import gc
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx.parser import parse_model

from ortnorm import OrtnormError
from ortnorm.io import load, save, serializing, to_proto
from tests.ortnorm.io.helpers import (
    MISSING_FILE_PATTERN,
    MODEL_HEADER,
    create_tiny_model,
    create_weighted_model,
    get_load_error,
    pass_to_runtime,
    run_weighted_model,
    write_external_model,
)
from tests.support.systems import needs_posix, needs_symlinks, needs_windows


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def run_script(code, *arguments):
    """Run `code` in a new interpreter, in which `load` and `save` are imported."""
    command = [sys.executable, "-c", f"from ortnorm.io import load, save\n{code}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.fixture
def output_path(tmp_path):
    """The path of a previously saved model, which outputs 30."""
    path = tmp_path / "out" / "fast.onnx"
    path.parent.mkdir()
    save(load(write_external_model(tmp_path / "previous" / "model.onnx", scale=2)), path)
    return path


def test_a_self_contained_model_is_saved_as_one_file(tmp_path):
    save(load(create_weighted_model()), tmp_path / "a b [é].ONNX")
    assert list(read_files(tmp_path)) == ["a b [é].ONNX"]
    assert run_weighted_model(tmp_path / "a b [é].ONNX") == 15


def test_saving_is_idempotent(source_path, output_path):
    save(load(source_path), output_path)
    expected_files = read_files(output_path.parent)
    save(load(source_path), output_path)
    assert read_files(output_path.parent) == expected_files
    save(load(output_path), output_path)
    assert read_files(output_path.parent) == expected_files
    assert len(expected_files) == 2
    assert run_weighted_model(output_path) == 15


def test_a_loaded_model_remains_usable_after_a_save_deletes_its_data_file(output_path):
    model = load(output_path)
    value = model.graph.initializers["a"]
    old_tensor = value.const_value
    value.const_value = ir.LazyTensor(
        lambda tensor=old_tensor: ir.tensor(tensor.numpy() + 100), old_tensor.dtype, old_tensor.shape
    )
    for _ in range(2):
        save(model, output_path)
        assert run_weighted_model(output_path) == run_weighted_model(pass_to_runtime(model)) == 130
    del model, value, old_tensor
    gc.collect()  # Windows may list a deleted file until it is closed.
    assert len(read_files(output_path.parent)) == 2


def test_data_that_ortnorm_did_not_write_is_kept(source_path):
    original_data = read_files(source_path.parent)["model.onnx.data"]
    save(load(source_path), source_path)
    assert run_weighted_model(source_path) == 15
    assert read_files(source_path.parent)["model.onnx.data"] == original_data


@pytest.mark.parametrize("create_backup", [shutil.copy, shutil.move, os.link])
def test_a_backup_of_the_output_keeps_its_data(source_path, output_path, create_backup):
    backup_path = output_path.with_name("fast.bak")
    create_backup(output_path, backup_path)
    save(load(source_path), output_path)
    assert run_weighted_model(output_path) == 15
    assert run_weighted_model(backup_path) == 30


def test_overwriting_a_copy_keeps_the_data_of_the_original(source_path, output_path):
    save(load(source_path), shutil.copy(output_path, output_path.with_name("copy.onnx")))
    assert run_weighted_model(output_path) == 30


def test_a_data_file_is_rejected_as_the_output(source_path, output_path):
    for data_path in (source_path.with_suffix(".onnx.data"), *output_path.parent.glob("*.data")):
        with pytest.raises(OrtnormError, match="external data of a model"):
            save(load(create_tiny_model()), data_path)
    assert run_weighted_model(source_path) == 15
    assert run_weighted_model(output_path) == 30


@needs_symlinks
def test_saving_into_a_hugging_face_cache_preserves_the_blobs(hugging_face_path, tmp_path):
    original_blobs = read_files(tmp_path / "blobs")
    save(load(hugging_face_path), hugging_face_path)
    assert read_files(tmp_path / "blobs") == original_blobs
    assert run_weighted_model(hugging_face_path) == 15


@needs_posix
def test_permissions_follow_the_umask_or_the_previous_output(source_path, output_path, tmp_path):
    def get_file_modes():
        return {path.stat().st_mode for path in output_path.parent.iterdir()}

    (tmp_path / "default").touch()
    assert get_file_modes() == {(tmp_path / "default").stat().st_mode}
    output_path.chmod(0o640)
    save(load(source_path), output_path)
    assert get_file_modes() == {0o100640}


@pytest.mark.parametrize(("file_name", "message_pattern"), [("", "directory"), ("no/m.onnx", MISSING_FILE_PATTERN)])
def test_an_invalid_output_path_is_rejected(tmp_path, file_name, message_pattern):
    with pytest.raises(OrtnormError, match=f"cannot save .*: .*({message_pattern})"):
        save(load(create_tiny_model()), tmp_path / file_name)


@needs_posix
def test_a_pipe_is_rejected_as_input_and_as_output(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in get_load_error(tmp_path / "pipe")
    with pytest.raises(OrtnormError, match="not a regular file"):
        save(load(create_tiny_model()), tmp_path / "pipe")


@pytest.mark.parametrize("scale", [2, 3])
def test_a_model_that_a_session_is_using_can_be_overwritten(output_path, tmp_path, scale):
    session = ort.InferenceSession(output_path)
    save(load(write_external_model(tmp_path / "next" / "model.onnx", scale)), output_path)
    assert run_weighted_model(session) == 30
    assert run_weighted_model(output_path) == 15 * scale
    assert not list(output_path.parent.glob(".*"))


@needs_windows
def test_an_output_that_another_program_has_open_is_unchanged(source_path, output_path):
    original_files = read_files(output_path.parent)
    with output_path.open("rb"), pytest.raises(OrtnormError, match="cannot save"):
        save(load(source_path), output_path)
    assert read_files(output_path.parent) == original_files


def test_concurrent_saves_leave_one_complete_model(output_path, tmp_path):
    models = [load(write_external_model(tmp_path / str(scale) / "m.onnx", scale)) for scale in range(3, 11)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda model: save(model, output_path), models))
    assert run_weighted_model(output_path) in range(45, 151, 15)
    assert len(read_files(output_path.parent)) == 2


SAVE_WITH_FILE_SIZE_LIMIT = """
import resource, sys
model = load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
save(model, sys.argv[2])
"""


@pytest.mark.parametrize("is_self_contained", [False, True])
@needs_posix
def test_a_full_disk_preserves_the_previous_output(source_path, output_path, is_self_contained):
    if is_self_contained:
        onnx.save(create_weighted_model(), source_path)
    original_files = read_files(output_path.parent)
    result = run_script(SAVE_WITH_FILE_SIZE_LIMIT, source_path, output_path)
    assert result.stderr.endswith(f"OrtnormError: cannot save {output_path}: File too large\n")
    assert read_files(output_path.parent) == original_files


# For each file operation of a save, this forks a process that saves into a new copy of the output directory, and that
# receives the signal at that operation. It stops after the first save that completes.
INTERRUPT_EVERY_OPERATION = """
import itertools, os, shutil, signal, sys
import filelock  # Otherwise each save would import it, and each module that it opens would count as an operation.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with SIGINT ignored.
model = load(sys.argv[1])
output_directory, output_name = os.path.split(sys.argv[2])
signal_number = int(sys.argv[3])
operation_indices = itertools.count()

def interrupt_operation(event, _):
    if event in ("open", "os.rename", "os.remove", "os.chmod") and next(operation_indices) == interrupt_index:
        os.kill(os.getpid(), signal_number)

for interrupt_index in itertools.count():
    directory_copy = shutil.copytree(output_directory, f"{output_directory}-{interrupt_index}")
    pid = os.fork()
    if pid == 0:
        sys.addaudithook(interrupt_operation)
        exit_code = 1
        try:
            save(model, os.path.join(directory_copy, output_name))
            exit_code = 0
        finally:
            os._exit(exit_code)
    _, wait_status = os.waitpid(pid, 0)
    if wait_status == 0:
        break
"""


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
@needs_posix
def test_a_signal_at_any_file_operation_leaves_a_complete_model(source_path, output_path, tmp_path, signal_name):
    result = run_script(INTERRUPT_EVERY_OPERATION, source_path, output_path, signal.Signals[signal_name].value)
    assert result.returncode == 0
    values_by_path = {path: run_weighted_model(path) for path in tmp_path.glob("out-*/fast.onnx")}
    assert len(values_by_path) > 10
    assert set(values_by_path.values()) == {15, 30}
    model = load(source_path)
    for path, value in values_by_path.items():
        if signal_name == "SIGINT" and value == 30:
            file_names = {name for name in read_files(path.parent) if "lock" not in name}
            assert file_names == set(read_files(output_path.parent))
        save(model, path)
        assert not list(path.parent.glob(".*"))


def test_a_model_too_large_for_protobuf_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(serializing, "MAX_INLINE_BYTES", 5000)
    model = load(create_weighted_model())
    save(model, tmp_path / "m.onnx")
    assert len(read_files(tmp_path)) == 2
    assert run_weighted_model(tmp_path / "m.onnx") == 15
    with pytest.raises(OrtnormError, match="over 2 GB"):
        to_proto(model)


SAVE_AND_PRINT_PEAK_MEMORY = """
import sys
save(load(sys.argv[1]), sys.argv[2])
from ortnorm.tools.measurement.footprint import get_peak_resident_bytes
print(get_peak_resident_bytes())
"""


@pytest.mark.slow
def test_a_model_over_2_gb_is_streamed(tmp_path):
    weight_count = 9
    weight_length = 2**26
    gather_nodes = " ".join(f"p{index} = Gather(w{index}, i)" for index in range(weight_count))
    sum_inputs = ", ".join(f"p{index}" for index in range(weight_count))
    proto = parse_model(f"{MODEL_HEADER} g (int64[1] i) => (float[1] y) {{ {gather_nodes} y = Sum({sum_inputs}) }}")
    model = ir.from_proto(proto)
    for index, node in enumerate(list(model.graph)[:weight_count]):
        node.inputs[0].const_value = ir.LazyTensor(
            lambda value=index: ir.tensor(np.full(weight_length, value, np.float32)),
            ir.DataType.FLOAT,
            ir.Shape([weight_length]),
        )
        model.graph.register_initializer(node.inputs[0])
    total_weight_bytes = weight_count * weight_length * 4
    try:
        save(model, tmp_path / "a.onnx")
        result = run_script(SAVE_AND_PRINT_PEAK_MEMORY, tmp_path / "a.onnx", tmp_path / "b.onnx")
        assert int(result.stdout) < total_weight_bytes / 8
        session = pass_to_runtime(load(tmp_path / "b.onnx"))
        assert session.run(None, {"i": np.array([weight_length - 1])})[0] == sum(range(weight_count))
    finally:
        shutil.rmtree(tmp_path)
