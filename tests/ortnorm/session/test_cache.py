"""A second session loads the optimized model from the cache, and never a stale or corrupt one."""

import errno
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortnorm
from ortnorm.directories import CANNOT_DELETE_OPEN_FILES
from ortnorm.probing import IDENTITY_MODEL
from ortnorm.session import cache, loading, preparing
from ortnorm.small_models import serialize_identity_model
from tests.support.drop_in import (
    FEEDS,
    assert_matches_runtime,
    assert_same_output_metadata,
    create_block_model,
    create_free_dimension_options,
    create_override_options,
)
from tests.support.measuring import RELU_GRAPH, run_cli, write_model
from tests.support.subprocesses import run_in_subprocess
from tests.support.systems import needs_posix

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ENTRY_FILE_NAMES = ["model.onnx", "manifest.json", "ortnorm.lock"]
if not CANNOT_DELETE_OPEN_FILES:
    ENTRY_FILE_NAMES.append("model.data")


def call_before_optimizing(monkeypatch, callback):
    optimize_model = preparing.optimize_model

    def call_and_optimize(*args, **kwargs):
        callback()
        return optimize_model(*args, **kwargs)

    monkeypatch.setattr(preparing, "optimize_model", call_and_optimize)


@pytest.fixture
def optimizer_calls(monkeypatch):
    """A list that gains an element each time the optimizer runs. A mock would keep the model's files open."""
    calls = []
    call_before_optimizing(monkeypatch, lambda: calls.append(None))
    return calls


@pytest.fixture(params=["model_path", "external_model_path"])
def source_path(request):
    """The path of a model without external data, and then of one with it."""
    return request.getfixturevalue(request.param)


def list_cached_files():
    return sorted(cache.get_entries_directory().glob("*/*"))


def test_a_cache_hit_gives_the_same_session_as_a_miss(source_path, optimizer_calls):
    first_session = assert_matches_runtime(source_path).session
    second_session, reference = assert_matches_runtime(source_path)
    assert len(optimizer_calls) == 1
    assert first_session.report == second_session.report
    assert_same_output_metadata(second_session, reference)
    np.testing.assert_array_equal(first_session.run(None, FEEDS), second_session.run(None, FEEDS))


def test_a_cache_hit_does_not_import_onnx(source_path):
    assert_matches_runtime(source_path)
    code = f"""import sys, ortnorm, onnxruntime
session = ortnorm.InferenceSession({str(source_path)!r}, onnxruntime.SessionOptions())
assert session.report.fused and session.get_outputs()[0].shape[1] == 32
assert not {{"onnx", "onnx_ir"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert serialize_identity_model() == IDENTITY_MODEL


def test_a_model_with_nothing_to_fuse_is_cached_too(tmp_path, optimizer_calls):
    for _ in range(2):
        assert ortnorm.InferenceSession(write_model(tmp_path / "a.onnx", RELU_GRAPH)).report.fused == []
    assert len(optimizer_calls) == 1


def test_the_key_depends_on_the_content_the_software_and_the_options(model_path, optimizer_calls, monkeypatch):
    ortnorm.InferenceSession(model_path)
    moved_path = model_path.rename(model_path.with_name("moved.onnx"))
    ortnorm.InferenceSession(moved_path)
    assert len(optimizer_calls) == 1
    assert "convolution" not in ortnorm.InferenceSession(moved_path, skip=["conv"]).report.counts()
    assert ortnorm.InferenceSession(moved_path, target="onnx").report.target == "onnx"
    monkeypatch.setattr(cache, "_compute_software_digest", lambda: "the next version")
    ortnorm.InferenceSession(moved_path)
    assert len(optimizer_calls) == 4


def negate_conv_weights(model_path):
    """Edit the file that holds the weights in place, preserving its size and timestamps."""
    path = model_path.with_name("weights") if model_path.stem == "external" else model_path
    status = path.stat()
    weights = create_block_model().graph.initializer[-1].raw_data
    negated_weights = (-np.frombuffer(weights, np.float32)).tobytes()
    path.write_bytes(path.read_bytes().replace(weights, negated_weights))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_modified_file_is_never_served_stale(source_path):
    [old_output] = assert_matches_runtime(source_path).session.run(None, FEEDS)
    negate_conv_weights(source_path)
    [new_output] = assert_matches_runtime(source_path).session.run(None, FEEDS)
    assert np.abs(new_output - old_output).max() > 0.1


def test_a_file_that_is_modified_during_optimization_is_not_cached(source_path, monkeypatch):
    call_before_optimizing(monkeypatch, lambda: negate_conv_weights(source_path))
    ortnorm.InferenceSession(source_path)
    assert list_cached_files() == []


def test_bytes_and_overridden_weights_are_never_written_to_disk(model_path):
    gamma = ort.OrtValue.ortvalue_from_numpy(np.linspace(-2, 2, 32, dtype=np.float32))
    create_gamma_options = partial(create_override_options, "g", gamma)
    assert_matches_runtime(model_path.read_bytes())
    assert_matches_runtime(model_path, create_gamma_options)
    assert list_cached_files() == []
    for create_options in ort.SessionOptions, create_gamma_options, ort.SessionOptions:
        assert_matches_runtime(model_path, create_options)


def test_free_dimension_overrides_apply_to_a_cached_model(model_path):
    for dimensions in {}, {"N": 5}, {}:
        session, reference = assert_matches_runtime(model_path, partial(create_free_dimension_options, dimensions))
        assert_same_output_metadata(session, reference)


def flip_middle_bit(path):
    content = bytearray(path.read_bytes())
    if content:
        content[len(content) // 2] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "flipped": flip_middle_bit,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "overwritten": lambda path: path.write_bytes(b"\xff" * 5000),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_of_any_file_costs_at_most_one_miss(external_model_path, corruption, optimizer_calls):
    expected = ortnorm.InferenceSession(external_model_path).run(None, FEEDS)
    for file_name in ENTRY_FILE_NAMES:
        [path] = cache.get_entries_directory().glob(f"*/{file_name}")
        optimizer_calls.clear()
        CORRUPTIONS[corruption](path)
        for _ in range(2):
            np.testing.assert_array_equal(ortnorm.InferenceSession(external_model_path).run(None, FEEDS), expected)
        assert len(optimizer_calls) <= 1, file_name
        assert len(cache.list_entries()) == len(list(cache.get_entries_directory().iterdir())) == 1


def test_a_session_works_if_the_cache_directory_cannot_be_created(model_path, monkeypatch):
    monkeypatch.setenv("ORTNORM_CACHE", str(model_path / "under a file"))
    assert_matches_runtime(model_path)


@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_leaves_no_entry(source_path, error_code, monkeypatch):
    original_open = Path.open

    def fail_cache_writes(path, mode="r", *args, **kwargs):
        if "w" in mode and path.is_relative_to(cache.get_entries_directory()):
            path.touch()
            raise OSError(error_code, os.strerror(error_code))
        return original_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", fail_cache_writes)
    assert_matches_runtime(source_path)
    assert list(cache.get_entries_directory().iterdir()) == []


def _exit_while_loading(model_path):
    loading._SessionLoader.load_prepared_model = lambda *_: os._exit(9)
    ortnorm.InferenceSession(model_path)


@pytest.mark.skipif(CANNOT_DELETE_OPEN_FILES, reason="the model is passed as bytes")
@pytest.mark.parametrize("is_cache_enabled", [True, False])
def test_the_next_session_removes_the_files_of_a_killed_process(
    external_model_path, tmp_path, monkeypatch, is_cache_enabled
):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    monkeypatch.setenv("ORTNORM_NO_CACHE", "0" if is_cache_enabled else "1")
    with pytest.raises(AssertionError):
        run_in_subprocess(_exit_while_loading, str(external_model_path))
    [data_path] = [*temporary_directory.glob("*/*.data"), *cache.get_entries_directory().glob("*/*.data")]
    assert data_path.is_relative_to(temporary_directory) != is_cache_enabled
    assert_matches_runtime(external_model_path)
    assert not data_path.parent.exists()
    assert not list(temporary_directory.glob("ortnorm*"))


def test_only_files_that_ortnorm_wrote_are_deleted(external_model_path, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ortnorm.InferenceSession(external_model_path)
    [entry] = cache.list_entries()
    user_file_names = ("model.onnx", "cache.db", "user/model.onnx", f"{'0' * 32}.onnx")
    user_files = [cache.get_entries_directory() / name for name in user_file_names]
    user_files += [entry.directory / "notes.txt", tmp_path / "ortnorm-user" / "model.onnx"]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    monkeypatch.setattr(cache, "MAX_BYTES", entry.byte_count)
    ortnorm.InferenceSession(external_model_path, skip=["fold"], target="onnx")
    ortnorm.InferenceSession(external_model_path, skip=["pad"])
    cache.clear_cache()
    monkeypatch.setenv("ORTNORM_NO_CACHE", "1")
    ortnorm.InferenceSession(external_model_path)
    assert cache.list_entries() == []
    assert [path.read_text() for path in user_files] == ["user data"] * len(user_files)


def _assert_session_writes_nothing(model_path):
    write_events = []

    def record_write_event(event, args):
        opens_for_writing = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and ".pyc" not in str(args[0])
        if opens_for_writing or event in ("os.chmod", "os.remove", "os.utime", "fcntl.flock", "tempfile.mkdtemp"):
            write_events.append((event, args))

    sys.addaudithook(record_write_event)
    assert ortnorm.InferenceSession(model_path, ort.SessionOptions()).report.fused
    assert write_events == []


def test_a_cache_hit_takes_no_lock_and_writes_nothing(source_path):
    ortnorm.InferenceSession(source_path)
    run_in_subprocess(_assert_session_writes_nothing, str(source_path))


def start_subprocess(function, model_path, **options):
    code = f"from {__name__} import {function.__name__} as function; function({str(model_path)!r})"
    return subprocess.Popen([sys.executable, "-c", code], **options)


def _block_while_publishing(model_path):
    def notify_parent_and_wait(*_):
        print(flush=True)
        sys.stdin.read()

    cache._write_manifest = notify_parent_and_wait
    ortnorm.InferenceSession(model_path)


def test_a_stalled_writer_blocks_others_until_a_timeout_and_keeps_its_files(
    external_model_path, optimizer_calls, monkeypatch
):
    monkeypatch.setattr(cache, "_WRITER_TIMEOUT_SECONDS", 0.1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_subprocess(_block_while_publishing, external_model_path, **pipes) as writer:
        writer.stdout.readline()
        [unpublished_path] = cache.get_entries_directory().glob("*/model.onnx")
        for _ in range(2):
            assert_matches_runtime(external_model_path)
        assert len(optimizer_calls) == 1
        cache.clear_cache()
        assert unpublished_path.exists()
    assert writer.returncode == 0


@pytest.mark.parametrize("prefix", ["~", "$HOME"])
def test_the_home_directory_is_expanded_in_the_cache_path(model_path, tmp_path, monkeypatch, optimizer_calls, prefix):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setenv("ORTNORM_CACHE", f"{prefix}/x")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert_matches_runtime(model_path)
    assert len(optimizer_calls) == 1
    assert cache.get_entries_directory() == tmp_path / "home/x/optimized"
    assert not (tmp_path / prefix).exists()


def _create_sessions_repeatedly(model_path):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        for iteration in range(6):
            assert_matches_runtime(model_path)
            if iteration == 2:
                cache.clear_cache()


@pytest.mark.exhaustive
def test_concurrent_processes_share_the_cache(external_model_path):
    processes = [start_subprocess(_create_sessions_repeatedly, external_model_path) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4


def test_a_model_is_cached_inline_if_its_data_file_cannot_be_written(model_path, optimizer_calls, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("ortnorm.io.session_input.write_weights", raise_disk_full)
    for _ in range(2):
        assert_matches_runtime(model_path)
    assert len(optimizer_calls) == 1


def test_a_session_outlives_its_entry(model_path):
    assert_matches_runtime(model_path)
    session = assert_matches_runtime(model_path).session
    expected = session.run(None, FEEDS)
    cache.clear_cache()
    np.testing.assert_array_equal(session.run(None, FEEDS), expected)


def test_the_oldest_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 200_000)
    for name in "abcdefgh":
        onnx.save(create_block_model(f"{name},32,H,W"), tmp_path / f"{name}.onnx")
        ortnorm.InferenceSession(tmp_path / f"{name}.onnx")
    cached_names = "".join(entry.original_name[0] for entry in cache.list_entries())
    assert 1 < len(cached_names) < 6
    assert "abcdefgh".endswith(cached_names)
    assert sum(path.stat().st_size for path in list_cached_files()) <= 200_000


@needs_posix
def test_only_the_owner_can_read_the_cache(model_path):
    cache.get_entries_directory().mkdir(0o777, parents=True)
    ortnorm.InferenceSession(model_path)
    assert cache.get_entries_directory().stat().st_mode & 0o777 == 0o700


@needs_posix
def test_the_cache_of_another_user_is_not_used(model_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert_matches_runtime(model_path)
    assert list_cached_files() == []


def test_an_environment_variable_disables_the_cache(model_path, monkeypatch):
    monkeypatch.setenv("ORTNORM_NO_CACHE", "1")
    assert_matches_runtime(model_path)
    assert not cache.get_entries_directory().exists()


def test_the_cache_command_lists_and_clears_entries(model_path):
    ortnorm.InferenceSession(model_path)
    zoo_directory = cache.get_entries_directory().with_name("zoo")
    zoo_directory.mkdir()
    assert "model.onnx: 1 x instance norm" in run_cli("cache").stdout
    assert run_cli("cache", "--clear").stdout.startswith("0 in ")
    assert list_cached_files() == []
    assert zoo_directory.exists()
