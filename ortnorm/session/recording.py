"""Saves a session's model and its real inputs, in the directory structure that `ortnorm zoo` reads."""

import hashlib
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortnorm import io
from ortnorm.errors import OrtnormError, escape_control_characters
from ortnorm.io.datasets import DataSet, write_data_set
from ortnorm.probing import RuntimeSession

_MAX_DATA_SETS = 4
_FEED_PARAMETERS = {"run": "input_feed", "run_async": "input_feed", "run_with_ort_values": "input_dict_ort_values"}
"""The session methods that are recorded, each with the name of its second parameter, which holds the inputs."""


class _Recorder:
    def __init__(self, model_path: Path, parent_directory: Path) -> None:
        model = io.load(model_path)
        self.input_types = {value.name: value.type for value in model.graph.inputs}
        self.recorded_shapes: set[frozenset[tuple[str, tuple[int, ...]]]] = set()
        safe_stem = re.sub(r"[^A-Za-z0-9_.-]", "_", model_path.stem)[:100]
        # Many models are named model.onnx, so the directory name includes a digest of the full path.
        path_digest = hashlib.sha256(bytes(model_path.absolute())).hexdigest()[:8]
        self.directory = parent_directory / f"{safe_stem}-{path_digest}"
        self.directory.mkdir(parents=True, exist_ok=True)
        io.save(model, self.directory / "model.onnx")

    def _convert_input(self, name: str, value: Any) -> np.ndarray:
        input_type = self.input_types[name]
        if not isinstance(input_type, ir.TensorType):
            raise OrtnormError(f"its input {name} is not a tensor")
        return np.asarray(value.numpy() if isinstance(value, ort.OrtValue) else value, input_type.dtype.numpy())

    def record_inputs(self, feed: Mapping[str, Any]) -> None:
        """Save `feed` as a data set, unless inputs with the same shapes have been saved already."""
        if len(self.recorded_shapes) >= _MAX_DATA_SETS:
            return
        inputs = {name: self._convert_input(name, value) for name, value in feed.items()}
        shapes = frozenset((name, array.shape) for name, array in inputs.items())
        if shapes in self.recorded_shapes:
            return
        self.recorded_shapes.add(shapes)
        # Other processes may record concurrently, so the data set is staged and then renamed. The rename fails if the
        # index is already in use.
        with tempfile.TemporaryDirectory(dir=self.directory, prefix=".") as temporary_directory:
            staging_directory = Path(temporary_directory, "staged")
            write_data_set(staging_directory, DataSet(inputs))
            for index in range(_MAX_DATA_SETS):
                with suppress(OSError):
                    staging_directory.rename(self.directory / f"test_data_set_{index}")
                    return


_recorders = WeakKeyDictionary[RuntimeSession, _Recorder]()


def _abort_recording(session: RuntimeSession, error: Exception) -> None:
    _recorders.pop(session, None)
    message = f"ortnorm: cannot record {session._model_path or 'a model'}: {error}"
    print(escape_control_characters(message), file=sys.stderr)


def _wrap_run_method(method_name: str, feed_parameter: str) -> None:
    original_method = getattr(RuntimeSession, method_name)

    def run_and_record(session: RuntimeSession, *args: Any, **kwargs: Any) -> Any:
        result = original_method(session, *args, **kwargs)  # This runs first, so that invalid inputs are not recorded.
        try:
            if recorder := _recorders.get(session):
                recorder.record_inputs(kwargs[feed_parameter] if feed_parameter in kwargs else args[1])
        except Exception as error:  # A failure to record must not stop the program.
            _abort_recording(session, error)
        return result

    setattr(RuntimeSession, method_name, run_and_record)


for _method_name, _feed_parameter in _FEED_PARAMETERS.items():
    _wrap_run_method(_method_name, _feed_parameter)


def start_recording(session: RuntimeSession, directory: Path) -> None:
    try:
        if not session._model_path:
            raise OrtnormError("it was given as bytes, which ortnorm never writes to disk")
        _recorders[session] = _Recorder(Path(session._model_path), directory)
    except (OrtnormError, OSError) as error:
        _abort_recording(session, error)
