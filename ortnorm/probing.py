"""Probes: small, short-lived sessions that query the behaviour of ONNX Runtime. This module does not import onnx."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime as ort
from onnxruntime.capi import _pybind_state

# A program may have replaced `ort.InferenceSession` with `ortnorm.InferenceSession`.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as RuntimeSession

CPU_PROVIDER = "CPUExecutionProvider"
IDENTITY_MODEL = bytes.fromhex("08073a1d120570726f62655a0f0a0178120a0a08080112040a02080162030a017842040a00100d")
"""The result of `small_models.serialize_identity_model()`, precomputed because a cache hit must not import onnx."""

_LOG_SEVERITY_FATAL = 4


class PlainSession(RuntimeSession):
    """A session that loads its model unoptimized, even while `ortnorm.patch()` is active."""

    is_never_patched = True


def open_probe(model: bytes | Path, options: ort.SessionOptions, thread_count: int = 1) -> PlainSession:
    """Create a CPU session that logs nothing. This modifies `options`."""
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.enable_cpu_mem_arena = False
    if options.has_providers():
        # Copied options retain only the selection policy. Passing `providers` as well would cause a warning.
        options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
        providers = None
    else:
        providers = [CPU_PROVIDER]
    if options.use_per_session_threads:
        options.intra_op_num_threads = thread_count
        try:
            return PlainSession(model, options, providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
            if "use_per_session_threads" not in str(error):
                raise
    # The process has a global thread pool, which can be detected only by the error above.
    options.use_per_session_threads = False
    options.intra_op_num_threads = 0
    return PlainSession(model, options, providers, enable_fallback=False)


def create_unoptimized_options() -> ort.SessionOptions:
    """Return options that disable ONNX Runtime's graph optimizations."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


@contextmanager
def suspend_file_output(options: ort.SessionOptions) -> Iterator[None]:
    """Prevent sessions that are created with `options` inside the block from writing a profile or a model file."""
    was_profiling = options.enable_profiling
    model_path = options.optimized_model_filepath
    options.enable_profiling = False
    options.optimized_model_filepath = ""
    try:
        yield
    finally:
        options.enable_profiling = was_profiling
        options.optimized_model_filepath = model_path


def copy_options(options: ort.SessionOptions) -> ort.SessionOptions:
    """Copy the settings and overrides of `options`, but not the custom ops, the providers or the output files."""
    with suspend_file_output(options):
        # Only a session can copy options. This session is never initialized.
        return _pybind_state.InferenceSession(options, IDENTITY_MODEL, False, False).session_options
