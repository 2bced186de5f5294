"""`ortnorm.InferenceSession` supports every use of `onnxruntime.InferenceSession`."""

import errno
import multiprocessing
import os
import platform
import warnings
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortnorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.norm_conv import NormConv
from tests.support.drop_in import (
    CPU_PROVIDERS,
    FEEDS,
    assert_matches_runtime,
    assert_same_output_metadata,
    create_block_model,
    create_free_dimension_options,
    create_override_options,
)
from tests.support.models import create_conv_weights, parse_model
from tests.support.native import create_op_model, create_session, run_op
from tests.support.nodes import create_normal
from tests.support.subprocesses import run_in_subprocess
from tests.support.systems import START_METHODS, needs_posix

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def create_data_directory_options(directory):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(directory))
    return options


def create_profiling_options(directory):
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(directory / "profile")
    return options


def assert_single_profile(session, directory):
    assert [session.end_profiling()] == list(map(str, directory.glob("profile*")))


def test_the_model_attributes_refer_to_the_original(model_path, external_model_path):
    for source in model_path, external_model_path, model_path.read_bytes():
        session, reference = assert_matches_runtime(source)
        session.set_providers(CPU_PROVIDERS)
        assert session._model_path == reference._model_path
        assert session._model_bytes == reference._model_bytes
        assert session.report.fused


def _replace_runtime_class():
    ort.InferenceSession = ortnorm.InferenceSession
    assert ort.InferenceSession(create_block_model().SerializeToString()).report.fused
    assert ortnorm.optimize(create_block_model()).report.fused


def test_the_class_can_replace_onnx_runtimes():
    assert run_in_subprocess(_replace_runtime_class).stderr == ""


def _use_global_thread_pool():
    def create_options():
        options = ort.SessionOptions()
        options.use_per_session_threads = False
        return options

    ort.capi._pybind_state.set_global_thread_pool_sizes(2, 1)
    assert_matches_runtime(create_block_model().SerializeToString(), create_options)
    assert ortnorm.optimize(create_block_model()).report.counts()["instance norm"] == 1


def test_a_global_thread_pool_is_supported():
    assert run_in_subprocess(_use_global_thread_pool).stderr == ""


def test_the_options_of_another_session_can_be_reused(model_path, capfd):
    session = ortnorm.InferenceSession(model_path)
    for _ in range(3):
        session = ortnorm.InferenceSession(model_path, session.get_session_options())
        assert session.report.fused
    options = session.get_session_options()
    ortnorm.register(options)
    assert ort.InferenceSession(ortnorm.optimize(model_path).model.SerializeToString(), options).run(None, FEEDS)
    assert capfd.readouterr() == ("", "")


def test_the_library_may_already_be_registered_manually(model_path):
    def create_options():
        options = ort.SessionOptions()
        options.register_custom_ops_library(ortnorm.get_library_path())
        return options

    assert_matches_runtime(model_path, create_options)


@pytest.mark.parametrize("is_constant_node", [False, True])
def test_add_initializer_overrides_a_gamma(is_constant_node):
    model = create_block_model()
    if is_constant_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["g"], value=model.graph.initializer.pop(0)))
    gamma = ort.OrtValue.ortvalue_from_numpy(np.linspace(-2, 2, 32, dtype=np.float32))
    session, _ = assert_matches_runtime(model.SerializeToString(), partial(create_override_options, "g", gamma))
    default_session = ortnorm.InferenceSession(model.SerializeToString())
    assert np.abs(session.run(None, FEEDS)[0] - default_session.run(None, FEEDS)[0]).max() > 0.1


@pytest.mark.parametrize("is_bytes", [False, True])
@pytest.mark.parametrize("data_source", ["values", "memory", "directory"])
def test_the_options_may_supply_external_data(external_model_path, data_source, is_bytes):
    weights = -create_conv_weights(32, 32, 3, 3)
    weights_value = ort.OrtValue.ortvalue_from_numpy(weights)
    weights_bytes = weights.tobytes()
    data_directory = external_model_path.parent / "data"
    data_directory.mkdir()
    (data_directory / "weights").write_bytes(weights_bytes)

    def create_options():
        if data_source == "directory":
            return create_data_directory_options(data_directory)
        options = ort.SessionOptions()
        if data_source == "values":
            options.add_external_initializers(["w"], [weights_value])
        else:
            options.add_external_initializers_from_files_in_memory(["weights"], [weights_bytes], [len(weights_bytes)])
        return options

    source = external_model_path.read_bytes() if is_bytes else external_model_path
    expected = ort.InferenceSession(source, create_options()).run(None, FEEDS)[0]
    expect_fallback = data_source != "directory"
    ortnorm.InferenceSession(external_model_path)
    for _ in range(2):  # The second iteration may be a cache hit.
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            session = ortnorm.InferenceSession(source, create_options())
        assert bool(caught_warnings) == expect_fallback
        assert (session.report is None) == expect_fallback
        np.testing.assert_allclose(session.run(None, FEEDS)[0], expected, atol=1e-4)


def test_the_options_may_set_a_data_directory_for_a_model_without_external_data(model_path):
    for _ in range(2):
        assert_matches_runtime(model_path, partial(create_data_directory_options, model_path.parent))


def _assert_denormals_are_flushed(model_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    x = np.full((1, 4, 2), 1e-40, np.float32)
    session = ortnorm.InferenceSession(model_path, options)
    assert session.report.fused
    assert not session.run(["sum"], {"x": x})[0].view(np.int32).any()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="ONNX Runtime has the option on x86 only")
def test_denormals_are_flushed_on_a_cache_miss_and_on_a_hit(tmp_path):
    text = "(float[1,4,2] x) => (float[] y, float[] sum) { y = InstanceNormalization (x, g, g)  sum = Add (x, x) }"
    onnx.save(parse_model(text, g=(4,)), tmp_path / "model.onnx")
    for _ in range(2):
        run_in_subprocess(_assert_denormals_are_flushed, str(tmp_path / "model.onnx"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("selection", ["cpu policy", "gpu policy", "devices"])
def test_the_options_may_select_the_cpu_provider(model_path, tmp_path, selection):
    options = create_profiling_options(tmp_path)
    if selection == "devices":
        cpu_devices = [device for device in ort.get_ep_devices() if device.ep_name in CPU_PROVIDERS]
        options.add_provider_for_devices(cpu_devices, {})
    else:
        policies = ort.OrtExecutionProviderDevicePolicy
        options.set_provider_selection_policy(policies.PREFER_CPU if selection == "cpu policy" else policies.PREFER_GPU)
    session = ortnorm.InferenceSession(model_path, options)
    assert session.report.target == "ortnorm"
    assert session.report.counts()["instance norm"] == 1
    assert session.run(None, FEEDS)
    assert_single_profile(session, tmp_path)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_listed_provider_may_fall_back_to_the_cpu(model_path, monkeypatch):
    """This simulates onnxruntime-gpu without the CUDA libraries."""
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", *CPU_PROVIDERS])
    session = ortnorm.InferenceSession(model_path, providers=["CUDAExecutionProvider", *CPU_PROVIDERS])
    assert session.get_providers() == CPU_PROVIDERS
    assert session.report.target == "ortnorm"
    assert session.run(None, FEEDS)


def test_a_session_drops_a_rewrite_that_fails_the_check(model_path, monkeypatch):
    monkeypatch.setattr("ortnorm.optimizer.passes.fuse_norms.LayoutBuilder.emit_parameter", lambda *_: np.float32([7]))
    for source in model_path, model_path, model_path.read_bytes():
        session, _ = assert_matches_runtime(source)
        assert "the check found the rewrite to differ" in session.report.explain()


@pytest.mark.parametrize("dimensions", [{}, {"N": 5, "H": 5}, {"N": 5, "H": 5, "W": 5}])
@pytest.mark.parametrize(
    ("input_shape", "output_shape"),
    [("N,32,H,W", ""), ("N,32,H,W", "A,B,?,D"), ("5,32,5,5", ""), ("5,32,5,5", "5,32,5,5")],
)
def test_the_output_shapes_match_onnx_runtimes(input_shape, output_shape, dimensions):
    model_bytes = create_block_model(input_shape, output_shape).SerializeToString()
    session, reference = assert_matches_runtime(model_bytes, partial(create_free_dimension_options, dimensions))
    assert_same_output_metadata(session, reference)


def test_profiling_writes_one_file(model_path, tmp_path):
    session = ortnorm.InferenceSession(model_path, create_profiling_options(tmp_path))
    session.get_outputs()
    assert_single_profile(session, tmp_path)


@pytest.mark.parametrize("op", [InstanceNormAffine, LayerNormAffine, NormConv], ids=lambda op: op.__name__)
@pytest.mark.parametrize("aliased_input", ["x", "residual"])
def test_the_output_may_alias_an_input(op, aliased_input):
    rng = np.random.default_rng(0)
    input_names = ("x", "residual")
    node = {name: create_normal(rng, 1, 45, 47, 19) for name in input_names}
    if op is NormConv:
        node |= {"weight": create_conv_weights(19, 19, 3, 3), "pads": np.ones(4, np.int64)}
    [expected] = run_op(op, node, input_names)

    session = create_session(create_op_model(op, node, input_names))
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(node[name]) for name in input_names}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("out_y", values[aliased_input])
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(values[aliased_input].numpy(), expected)


def _create_global_session(model_path):
    """Create a session that exists until the worker process is terminated."""
    ortnorm.worker_session = ortnorm.InferenceSession(model_path)
    return bool(ortnorm.worker_session.report.fused)


def _create_sessions_in_pool(model_path):
    with multiprocessing.get_context(START_METHODS[-1]).Pool(2) as pool:
        assert all(pool.map(_create_global_session, [model_path] * 4))


def test_pool_workers_leave_nothing_in_the_temporary_directory(external_model_path, tmp_path):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    run_in_subprocess(_create_sessions_in_pool, str(external_model_path), TMPDIR=str(temporary_directory))
    assert not list(temporary_directory.glob("*/model*"))


@needs_posix
def test_a_full_temporary_directory_is_reported(external_model_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("ortnorm.io.session_input.write_weights", raise_disk_full)
    with pytest.warns(RuntimeWarning, match="temporary directory .*No space left"):
        assert_matches_runtime(external_model_path, expect_fusion=False)
