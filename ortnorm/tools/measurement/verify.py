"""Checks whether the outputs of a candidate model agree with those of a reference model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortnorm import io, progress
from ortnorm.error_metrics import TOLERANCES, OutputError, compute_error, flatten_output, get_tolerance
from ortnorm.errors import OrtnormError
from ortnorm.io.datasets import DataSet, Tensors
from ortnorm.io.error_context import add_error_context
from ortnorm.optimizer.analysis.validity import require_well_formed
from ortnorm.optimizer.validation.float64_reference import run_in_float64
from ortnorm.tools.measurement.discretization import (
    SynchronizedRun,
    has_discretizing_nodes,
    is_quantized,
    run_synchronized,
)
from ortnorm.tools.measurement.noise import find_random_op_types, make_noise_deterministic
from ortnorm.tools.measurement.padding import read_zeroed_outputs, zero_padded_outputs
from ortnorm.tools.measurement.precision import infer_output_tolerances, uses_int16_precision
from ortnorm.tools.measurement.sessions import Runner, create_unoptimized_runner

_PERTURBED_RUN_COUNT = 3
_SENSITIVITY_MARGIN = 10
"""The error may exceed the sensitivity by this factor.

A perturbation is one rounding error in the input, whereas a rewrite rounds differently in every layer.
"""
_MAX_ACCEPTED_RMS_ERROR = 0.05
"""Above this RMS error, no sensitivity is evidence that two outputs agree."""
_STORED_OUTPUT_MARGIN = 10
"""The reference may differ from a data set's stored output by this multiple of the tolerance without a note."""
_CLOSER_FACTOR = 10
"""A candidate that is this many times closer to float64 than the reference may exceed the tolerance by this factor."""
_FLOAT_TYPES = {ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE}


class Verdict(StrEnum):
    """The result of a comparison, ordered from best to worst. docs/zoo.md defines each verdict."""

    SAME = "same"
    CLOSER = "closer"
    STEPPED = "stepped"
    SENSITIVE = "sensitive"
    UNSTABLE = "unstable"
    RANDOM = "random"
    DIFFERENT = "different"


@dataclass(frozen=True)
class OutputCheck:
    """The comparison of one output on one data set."""

    name: str
    origin: str
    """The origin of the data set."""
    verdict: Verdict
    error: float
    tolerance: float
    sensitivity: float | None = None
    """The change in the reference's output under perturbed inputs. It is measured only if `tolerance` is exceeded."""
    reason: str = ""
    """Why the outputs cannot be compared numerically, or "" if they can."""


@dataclass
class Verification:
    outputs: list[OutputCheck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of any output."""
        return max((output.verdict for output in self.outputs), key=list(Verdict).index, default=Verdict.SAME)

    @property
    def agrees(self) -> bool:
        return self.verdict not in (Verdict.UNSTABLE, Verdict.RANDOM, Verdict.DIFFERENT)

    @property
    def error(self) -> float:
        return max((output.error for output in self.outputs), default=0.0)

    @property
    def difference(self) -> str:
        """The largest error as text, or the reason why an output cannot be compared numerically."""
        for output in self.outputs:
            if output.reason:
                return f"{output.name}: {output.reason}"
        return f"{self.error:.1e}"


def verify_models(
    reference_path: Path, candidate_path: Path, data_sets: Sequence[DataSet], tolerance: float | None = None
) -> Verification:
    """Compare the candidate, run as it would be deployed, with the reference, run without graph optimizations.

    If `tolerance` is None, each output gets the tolerance of the narrowest type in which it is computed.
    """
    model = io.load(reference_path)
    with add_error_context(str(reference_path)):
        require_well_formed(model)
    random_op_types = sorted(find_random_op_types(model) | find_random_op_types(io.load(candidate_path)))
    output_tolerances = infer_output_tolerances(model)
    del model  # Release the weights before the sessions load them.

    checks: list[OutputCheck] = []
    zeroed_outputs = read_zeroed_outputs(candidate_path)
    notes = [f"The padded positions of {name} must be zeros in the second model." for name in zeroed_outputs]
    if uses_int16_precision(io.load(candidate_path)):
        output_tolerances = {name: max(value, TOLERANCES["float16"]) for name, value in output_tolerances.items()}
        notes.append("The second model multiplies in int16, so it has the tolerance of float16.")
    with (
        zero_padded_outputs(reference_path, zeroed_outputs) as zeroed_reference_path,
        make_noise_deterministic(zeroed_reference_path) as deterministic_reference_path,
        make_noise_deterministic(candidate_path) as deterministic_candidate_path,
    ):
        reference = create_unoptimized_runner(deterministic_reference_path)
        candidate = Runner(deterministic_candidate_path)
        if random_op_types:
            note = f"The model draws random numbers ({', '.join(random_op_types)})"
            if deterministic_reference_path != zeroed_reference_path:
                note += ", for which both get the same fixed ones"
            notes.append(f"{note}.")
        for data_set in progress.track_items(data_sets, lambda data_set: f"Comparing on {data_set.origin}"):
            stored_outputs = {name: array for name, array in data_set.outputs.items() if name not in zeroed_outputs}
            comparison = _Comparison(reference, candidate, data_set, tolerance, output_tolerances)
            random_outputs = comparison.find_random_outputs() if random_op_types else set()
            checks += [comparison.check_output(name, is_random=name in random_outputs) for name in comparison.expected]
            notes += _collect_output_notes(stored_outputs, comparison.actual, comparison.expected) + comparison.notes
    return Verification(checks, notes=list(dict.fromkeys(notes)))


class _Comparison:
    """Compares both models on one data set. The cached properties need extra runs, so they are computed on demand."""

    def __init__(
        self,
        reference: Runner,
        candidate: Runner,
        data_set: DataSet,
        user_tolerance: float | None,
        output_tolerances: Mapping[str, float],
    ) -> None:
        self.reference = reference
        self.candidate = candidate
        self.data_set = data_set
        self.user_tolerance = user_tolerance
        self.output_tolerances = output_tolerances
        self.expected = reference(data_set.inputs)
        self.actual = candidate(data_set.inputs)
        self.notes: list[str] = []

    def find_random_outputs(self) -> set[str]:
        """Return the names of the outputs that change when the reference runs again on the same inputs."""
        outputs = self.reference(self.data_set.inputs)
        return {name for name, output in outputs.items() if compute_error(output, self.expected[name]).maximum > 0}

    def check_output(self, name: str, is_random: bool) -> OutputCheck:
        tolerance = self._get_tolerance(name)
        is_missing = name not in self.actual
        if is_missing:
            error = OutputError(math.inf, math.inf, reason="missing")
        else:
            error = compute_error(self.actual[name], self.expected[name])

        sensitivity = None
        if is_random and not is_missing:
            verdict = Verdict.RANDOM
        elif error.maximum <= tolerance:
            verdict = Verdict.SAME
        elif is_missing:
            verdict = Verdict.DIFFERENT
        elif not error.reason and self._is_discretization_error(name, error):
            verdict = Verdict.STEPPED
        elif self._is_closer_to_float64(name, tolerance):
            verdict = Verdict.CLOSER
        else:
            if not self.is_sensitivity_due_to_quantization:
                sensitivity = self.sensitivities.get(name)
            verdict = _classify_by_sensitivity(error, sensitivity)
        return OutputCheck(
            name=name,
            origin=self.data_set.origin,
            verdict=verdict,
            error=error.maximum,
            tolerance=tolerance,
            sensitivity=sensitivity.maximum if sensitivity else None,
            reason=error.reason,
        )

    @cached_property
    def float64_expected(self) -> dict[str, np.ndarray]:
        return _compute_float64_outputs(self.reference.path, self.data_set.inputs, self.expected)

    @cached_property
    def float64_actual(self) -> dict[str, np.ndarray]:
        return _compute_float64_outputs(self.candidate.path, self.data_set.inputs, self.actual)

    @cached_property
    def deployed_expected(self) -> dict[str, Any]:
        """The reference's outputs with graph optimizations, which change the arithmetic of a quantized model."""
        return Runner(self.reference.path)(self.data_set.inputs)

    @cached_property
    def sensitivities(self) -> dict[str, OutputError]:
        return _measure_sensitivities(self.reference, self.data_set.inputs, self.expected)

    @cached_property
    def is_quantized(self) -> bool:
        return is_quantized(self.reference.path)

    @cached_property
    def synchronized_run(self) -> SynchronizedRun | None:
        if has_discretizing_nodes(self.reference.path) or self.is_quantized:
            return self._run_synchronized(io.load(self.candidate.path))
        return None

    @cached_property
    def is_sensitivity_due_to_quantization(self) -> bool:
        """Whether the reference is quantized, and is not sensitive once its discretizing nodes are synchronized.

        Any perturbation changes some roundings in a quantized model, and that sensitivity could hide a wrong weight.
        """
        if not self.is_quantized:
            return False
        perturbed_model = io.load(self.reference.path)
        _perturb_initializers(perturbed_model)
        run = self._run_synchronized(perturbed_model)
        return run is not None and all(self._is_within_tolerance(run, name) for name in self.expected)

    def _run_synchronized(self, model: ir.Model) -> SynchronizedRun | None:
        tolerance = self.user_tolerance
        max_output_tolerance = max(self.output_tolerances.values(), default=0.0)
        if tolerance is None and max_output_tolerance > TOLERANCES["float32"]:
            tolerance = max_output_tolerance
        try:
            return run_synchronized(io.load(self.reference.path), model, self.data_set.inputs, tolerance)
        except OrtnormError:  # The unmodified models have already run, so the instrumentation caused this error.
            return None

    def _get_tolerance(self, name: str) -> float:
        if self.user_tolerance is not None:
            return self.user_tolerance
        dtype_tolerance = get_tolerance(self.expected[name])
        if dtype_tolerance == 0:  # Integers must be equal, even if they are computed from float16 values.
            return 0.0
        return max(dtype_tolerance, self.output_tolerances[name])

    def _is_within_tolerance(self, run: SynchronizedRun, name: str) -> bool:
        return compute_error(run.outputs[name], run.expected[name]).maximum <= self._get_tolerance(name)

    def _is_discretization_error(self, name: str, error: OutputError) -> bool:
        """Return whether the discretizing nodes explain the `error` of output `name`. This may add a note."""
        run = self.synchronized_run
        if run is None or not self._is_within_tolerance(run, name):
            return False
        if run.mismatch_count == 0 and not self.is_quantized:  # The discretizing nodes cannot be the cause.
            return False
        self.notes.append(f"At the steps, {run.mismatch_count} values of the second model go the other way.")
        max_rms_error = _MAX_ACCEPTED_RMS_ERROR
        if self.is_quantized:
            deployment_error = compute_error(self.deployed_expected[name], self.expected[name])
            max_rms_error = max(max_rms_error, 2 * deployment_error.rms)
        return error.rms <= max_rms_error

    def _is_closer_to_float64(self, name: str, tolerance: float) -> bool:
        """Return whether output `name` passes when compared with the reference's float64 run, and add a note if so."""
        if name not in self.float64_expected:
            return False
        candidate_error = compute_error(self.actual[name], self.float64_expected[name])
        reference_error = compute_error(self.expected[name], self.float64_expected[name])
        if candidate_error.maximum > tolerance:
            is_closer = (
                not reference_error.reason
                and candidate_error.maximum < reference_error.maximum
                and candidate_error.rms < reference_error.rms
            )
            if not (is_closer and self._is_rounding_error(name, candidate_error, reference_error, tolerance)):
                return False
        self.notes.append(
            f"{name} is within {candidate_error.maximum:.1e} of the original in float64, "
            f"and the original itself within {reference_error.maximum:.1e}."
        )
        return True

    def _is_rounding_error(
        self, name: str, candidate_error: OutputError, reference_error: OutputError, tolerance: float
    ) -> bool:
        """Return whether rounding explains `candidate_error`.

        Being below `reference_error` is not enough, because that may be large enough to hide a wrong weight.
        """
        if candidate_error.maximum <= min(tolerance * _CLOSER_FACTOR, reference_error.maximum / _CLOSER_FACTOR):
            return True
        if name not in self.float64_actual:
            return False
        return compute_error(self.float64_actual[name], self.float64_expected[name]).maximum <= tolerance


def _compute_float64_outputs(path: Path, inputs: Tensors, native_outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Run the model at `path` in float64, and cast each tensor output to its type in `native_outputs`."""
    outputs = run_in_float64(io.load(path), inputs)
    return {
        name: output.astype(native_outputs[name].dtype)
        for name, output in outputs.items()
        if isinstance(output, np.ndarray)
    }


def _classify_by_sensitivity(error: OutputError, sensitivity: OutputError | None) -> Verdict:
    if sensitivity is None:
        return Verdict.DIFFERENT
    is_within_margin = (
        error.maximum <= _SENSITIVITY_MARGIN * sensitivity.maximum
        and error.rms <= _SENSITIVITY_MARGIN * sensitivity.rms
    )
    if not is_within_margin:
        return Verdict.DIFFERENT
    if error.rms <= _MAX_ACCEPTED_RMS_ERROR:
        return Verdict.SENSITIVE
    return Verdict.UNSTABLE if sensitivity.rms > _MAX_ACCEPTED_RMS_ERROR / 2 else Verdict.DIFFERENT


def _measure_sensitivities(reference: Runner, inputs: Tensors, expected: Mapping[str, Any]) -> dict[str, OutputError]:
    """Return how far each output deviates from `expected` when every floating-point input changes by one ULP."""
    rng = np.random.default_rng(0)
    if any(array.dtype.kind != "f" for array in inputs.values()):
        # Token ids cannot be perturbed, so perturb the embedding tables and weight matrices instead.
        reference = create_unoptimized_runner(reference.path, _create_perturbed_weights(reference.path, rng))
    runs = []
    for _ in range(_PERTURBED_RUN_COUNT):
        runs.append(reference({name: _perturb_array(array, rng) for name, array in inputs.items()}))

    sensitivities = {}
    for name, expected_output in expected.items():
        errors = [compute_error(outputs[name], expected_output) for outputs in runs]
        # A perturbation that changes an output's shape is no evidence about its values, and must not justify an error.
        if numeric_errors := [error for error in errors if not error.reason]:
            sensitivities[name] = OutputError(
                maximum=max(error.maximum for error in numeric_errors), rms=max(error.rms for error in numeric_errors)
            )
    return sensitivities


def _perturb_array(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `array` with each finite, nonzero floating-point element moved by one ULP in a random direction."""
    if array.dtype.kind != "f":
        return array
    directions = np.where(rng.integers(2, size=array.shape, dtype=bool), np.inf, -np.inf).astype(array.dtype)
    # Zeros are often flags or padding, and are not the result of rounding.
    return np.where((array == 0) | ~np.isfinite(array), array, np.nextafter(array, directions))


def _create_perturbed_weights(path: Path, rng: np.random.Generator) -> Tensors:
    """Return perturbed copies of the floating-point initializers of rank 2 or more in the model at `path`."""
    weights = {}
    for name, value in io.load(path).graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and tensor.dtype in _FLOAT_TYPES and len(tensor.shape) > 1:
            weights[name] = _perturb_array(tensor.numpy(), rng)
    return weights


def _perturb_initializers(model: ir.Model) -> None:
    """Perturb the floating-point initializers of `model` in place, except for scalars and whole numbers."""
    rng = np.random.default_rng(0)
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if tensor is not None and tensor.dtype in _FLOAT_TYPES and tensor.size > 1:
            array = tensor.numpy()
            perturbed = np.where(array % 1 == 0, array, _perturb_array(array, rng))
            value.const_value = ir.tensor(perturbed, name=value.name)


def _collect_output_notes(stored: Tensors, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Return notes about extra outputs, non-finite outputs, and outputs that differ from the `stored` ones."""
    notes = [f"Only the second model has the output {name}." for name in actual if name not in expected]
    for name, output in expected.items():
        if any(tensor.dtype.kind == "f" and not np.isfinite(tensor).all() for tensor in flatten_output(output)):
            notes.append(f"The original's {name} holds NaN or infinity on these inputs, which proves little.")
        if name in stored:
            error = compute_error(output, stored[name]).maximum
            if error > _STORED_OUTPUT_MARGIN * get_tolerance(output):
                notes.append(f"The original's own {name} is {error:.1e} away from the one stored with the inputs.")
    return notes
