"""Finds the weights that a session's options override.

Overrides cannot be read from the options, so the options are applied to probe models that output their own constants.
"""

import numpy as np
import onnxruntime as ort

from ortnorm.errors import OrtnormError, get_first_line
from ortnorm.preload_protocol import DATA_DIRECTORY_ENTRY
from ortnorm.probing import copy_options, open_probe
from ortnorm.session.options import get_config_entry
from ortnorm.session.prepared import OverrideProbes

SENTINEL_ARRAY = np.zeros((0, 7, 0), np.float32)
"""The value of every constant in a probe. An output with any other shape has been overridden."""


def _run_probe(probe: bytes, options: ort.SessionOptions) -> dict[str, np.ndarray]:
    probe_options = copy_options(options)
    probe_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = open_probe(probe, probe_options)
        output_names = [output.name for output in session.get_outputs()]
        return dict(zip(output_names, session.run(None, {}), strict=True))
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
        raise OrtnormError(f"the options supply weights that ortnorm cannot read: {get_first_line(error)}") from error


def _get_load_error(probe: bytes, options: ort.SessionOptions) -> str:
    try:
        _run_probe(probe, options)
    except OrtnormError as error:
        return str(error)
    return ""


def _check_data_is_on_disk(probe: bytes, options: ort.SessionOptions) -> None:
    """Raise `OrtnormError` if `options` supply external data from memory, which changes the error for `probe`."""
    baseline_options = ort.SessionOptions()
    if directory := get_config_entry(options, DATA_DIRECTORY_ENTRY):
        baseline_options.add_session_config_entry(DATA_DIRECTORY_ENTRY, directory)
    if _get_load_error(probe, options) != _get_load_error(probe, baseline_options):
        raise OrtnormError("the options supply its external data, which ortnorm cannot read from them")


def find_overrides(probes: OverrideProbes, options: ort.SessionOptions) -> dict[str, np.ndarray]:
    """Return the arrays that were passed to `options.add_initializer`, by name."""
    if probes.external_data:
        _check_data_is_on_disk(probes.external_data, options)
    constants = _run_probe(probes.constants, options) if probes.constants else {}
    return {name: array for name, array in constants.items() if array.shape != SENTINEL_ARRAY.shape}
