"""ONNX Runtime sessions that are configured for measurement, and that report failures as one-line errors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import SparseTensor

import ortnorm
from ortnorm.errors import OrtnormError
from ortnorm.probing import PlainSession

PROVIDERS = ["CPUExecutionProvider"]


def get_default_thread_count() -> int:
    """Return the number of processors that this process may use, given its CPU affinity and any quota."""
    return joblib.cpu_count()


def create_session_options(thread_count: int = 0) -> ort.SessionOptions:
    """Return session options for measurement. A `thread_count` of 0 selects the default thread count."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count or get_default_thread_count()
    # Log only fatal errors: the others arrive as exceptions, and the log would print a model's names unescaped.
    options.log_severity_level = 4
    # Worker threads spin between the nodes of a run as usual, but stop spinning when the run ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _convert_to_dense(output: Any) -> Any:
    """Return `output` in dense form. ONNX Runtime returns a sparse constant as a SparseTensor with flat indices."""
    if not isinstance(output, SparseTensor):
        return output
    dense = np.zeros(output.dense_shape(), output.values().dtype)
    dense.flat[output.get_coo_data().indices()] = output.values()
    return dense


class InferenceError(OrtnormError):
    """A model was loaded, but running it on its inputs failed."""


class Runner:
    """A session with ortnorm's custom ops registered. Calling it with inputs returns the outputs by name."""

    def __init__(
        self,
        path: Path,
        options: ort.SessionOptions | None = None,
        initializers: Mapping[str, ort.OrtValue] | None = None,
    ) -> None:
        """Load the model at `path`. `initializers` override the model's initializers of the same names."""
        self.path = path
        self._initializers = initializers or {}  # The session does not own these values, so keep them alive.
        options = options or create_session_options()
        for name, value in self._initializers.items():
            options.add_initializer(name, value)
        ortnorm.register(options)
        with self._translate_errors("load", OrtnormError):
            self.session = PlainSession(str(path), options, PROVIDERS, enable_fallback=False)
            self._output_names = [output.name for output in self.session.get_outputs()]

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with self._translate_errors("run", InferenceError):
            outputs = self.session.run(self._output_names, inputs)
            return dict(zip(self._output_names, map(_convert_to_dense, outputs), strict=True))

    @contextmanager
    def _translate_errors(self, action: str, error_type: type[OrtnormError]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base class.
            cause = " ".join(str(error).split())
            raise error_type(f"ONNX Runtime cannot {action} {self.path}: {cause}") from error


def create_unoptimized_runner(path: Path, weights: Mapping[str, np.ndarray] | None = None) -> Runner:
    """Return a runner with ONNX Runtime's graph optimizations disabled, because those can be wrong too.

    `weights` override the model's initializers of the same names.
    """
    options = create_session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    initializers = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in (weights or {}).items()}
    return Runner(path, options, initializers)
