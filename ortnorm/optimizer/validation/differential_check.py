"""Runs a rewritten region and the original on the same generated inputs, with ONNX Runtime's optimizations disabled."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ortnorm.error_metrics import compute_error
from ortnorm.errors import get_first_line
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.validation.float64_reference import run_in_float64
from ortnorm.optimizer.validation.input_generation import (
    OUTLIER_VALUES,
    Feeds,
    create_pixel_pattern,
    insert_outlier,
    iter_fallback_feeds,
    iter_noise_feeds,
)
from ortnorm.optimizer.validation.regions import Region
from ortnorm.optimizer.validation.signatures import compute_signature
from ortnorm.probing import RuntimeSession
from ortnorm.report import MatchFailure
from ortnorm.small_models import create_plain_session

_TOLERANCES = {"float16": 5e-3, "float32": 5e-5, "float64": 5e-8}
_WIDE_RANGE_TOLERANCE_FACTOR = 10
"""Inputs with a wide dynamic range make all arithmetic less accurate, including that of the original."""
_THREAD_COUNT = 2
_MULTITHREADING_THRESHOLD = 1 << 16
"""A region runs on `_THREAD_COUNT` threads if its constants have more elements than this, and otherwise on one."""
_MAX_EXACT_INTEGER = 256
_COINCIDENTAL_INTEGER_FRACTION = 1e-4
"""The fraction of an output's elements that may be integers by coincidence."""

_MISMATCH_MESSAGE = "the check found the rewrite to differ from the original {}, so it was dropped"


def _has_inexact_integers(actual: np.ndarray, expected: np.ndarray, absolute_tolerance: float) -> bool:
    """Return whether `actual` differs where `expected` is zero or a small integer.

    Such an element is likely to be exact in the original, however large the other elements are.
    """
    if expected.dtype.name not in ("float32", "float64") or actual.shape != expected.shape:
        return False
    is_small_integer = (expected == np.rint(expected)) & (np.abs(expected) <= _MAX_EXACT_INTEGER)
    differences = np.abs(actual[is_small_integer] - expected[is_small_integer])
    mismatch_count = int(np.count_nonzero(differences > absolute_tolerance))
    return mismatch_count > round(_COINCIDENTAL_INTEGER_FRACTION * expected.size)


def _compute_max_error(actual: np.ndarray, expected: np.ndarray, baseline: np.ndarray | None = None) -> float:
    """Return the maximum error of `actual`.

    `baseline` is the expected output without the outlier. The elements that the outlier changes are measured separately
    from the others, so that their magnitude hides no error.
    """
    if baseline is None or actual.shape != expected.shape:
        return compute_error(actual.astype(expected.dtype, copy=False), expected).maximum
    is_changed = expected != baseline
    return max(compute_error(actual[mask], expected[mask]).maximum for mask in (is_changed, ~is_changed))


@dataclass(frozen=True)
class _Trial:
    """The outputs of the original and of the rewrite for one set of feeds."""

    feeds: Feeds
    old_outputs: list[np.ndarray]
    new_outputs: list[np.ndarray]
    baseline_outputs: Sequence[np.ndarray] = ()
    """If `feeds` contain an outlier, the outputs of the original without it."""

    @cached_property
    def max_error(self) -> float:
        outputs = itertools.zip_longest(self.new_outputs, self.old_outputs, self.baseline_outputs)
        return max(itertools.starmap(_compute_max_error, outputs))


class _Comparison:
    """Runs the old and the new values of a rewrite in one session."""

    def __init__(
        self, analysis: GraphAnalysis, value_map: Mapping[ir.Value, ir.Value], inputs: Sequence[ir.Value]
    ) -> None:
        self._old_values = list(value_map)
        self.region = Region(analysis, [*value_map, *value_map.values()], inputs)
        dtype = ir.DataType.FLOAT16 if self.region.has_float16_scalars else analysis[self._old_values[0]].dtype
        self.tolerance = _TOLERANCES.get(dtype.numpy().name, 0) if dtype else 0

    @cached_property
    def _session(self) -> RuntimeSession:
        weight_count = sum(math.prod(tensor.dims) for tensor in self.region.constants)
        thread_count = _THREAD_COUNT if weight_count > _MULTITHREADING_THRESHOLD else 1
        return create_plain_session(self.region.create_model(), thread_count)

    def run_trial(self, feeds: Feeds) -> _Trial:
        try:
            outputs = self._session.run([value.name for value in self.region.outputs], feeds)
        except Exception as error:  # ONNX Runtime's exceptions have no more specific base class.
            raise MatchFailure(f"it cannot be checked, because ONNX Runtime says: {get_first_line(error)}") from error
        old_count = len(self._old_values)
        return _Trial(feeds, old_outputs=outputs[:old_count], new_outputs=outputs[old_count:])

    def _try_trial(self, feeds: Feeds) -> _Trial | MatchFailure:
        try:
            return self.run_trial(feeds)
        except MatchFailure as failure:
            return failure

    def run_noise_trials(self) -> _Trial:
        """Return the first trial that is within the tolerance, or else the one at the full shapes.

        If ONNX Runtime rejects the full shapes, return the first trial with guessed shapes that it accepts.
        """
        for feeds in iter_noise_feeds(self.region):
            result = self._try_trial(feeds)
            if isinstance(result, _Trial) and result.max_error <= self.tolerance:
                break
        if isinstance(result, _Trial):
            return result
        for feeds in iter_fallback_feeds(self.region):
            result = self._try_trial(feeds)
            if isinstance(result, _Trial):
                return result
        raise result

    def require_close(self, trial: _Trial, tolerance: float) -> None:
        """Raise `MatchFailure` unless the rewrite is within `tolerance`, or is closer to float64 than the original."""
        if trial.max_error <= tolerance:
            return
        old_region = Region(self.region.analysis, self._old_values, self.region.data_inputs)
        reference_outputs = run_in_float64(ir.from_proto(old_region.create_model()), trial.feeds).values()
        if reference_outputs:
            new_error = max(map(_compute_max_error, trial.new_outputs, reference_outputs))
            old_error = max(map(_compute_max_error, trial.old_outputs, reference_outputs))
            if new_error < old_error:
                return
        raise MatchFailure(_MISMATCH_MESSAGE.format(f"by {trial.max_error:.1e}"))


@np.errstate(all="ignore")
def _run_trials(comparison: _Comparison, is_sensitive: Sequence[bool]) -> None:
    """`is_sensitive` says for each output whether its integers must be exact.

    The first trial feeds noise. If the first input is a floating-point tensor, two more trials add an outlier to that
    input and replace it with a pixel pattern.
    """
    noise_trial = comparison.run_noise_trials()
    comparison.require_close(noise_trial, comparison.tolerance)

    if not comparison.region.data_inputs:
        return
    input_name = comparison.region.data_inputs[0].name or ""
    noise = noise_trial.feeds[input_name]
    if noise.dtype.name not in OUTLIER_VALUES or noise.size == 0 or noise.ndim == 0:
        return
    tolerance = comparison.tolerance * _WIDE_RANGE_TOLERANCE_FACTOR

    outlier_trial = comparison.run_trial(noise_trial.feeds | {input_name: insert_outlier(noise)})
    comparison.require_close(replace(outlier_trial, baseline_outputs=noise_trial.old_outputs), tolerance)

    pixel_trial = comparison.run_trial(noise_trial.feeds | {input_name: create_pixel_pattern(noise)})
    comparison.require_close(pixel_trial, tolerance)
    integer_tolerances = [0 if is_exact else tolerance for is_exact in is_sensitive]
    if any(map(_has_inexact_integers, pixel_trial.new_outputs, pixel_trial.old_outputs, integer_tolerances)):
        raise MatchFailure(_MISMATCH_MESSAGE.format("where that gives whole numbers"))


def check_replacements(
    analysis: GraphAnalysis, value_map: Mapping[ir.Value, ir.Value], inputs: Sequence[ir.Value]
) -> None:
    """Raise `MatchFailure` unless each new value in `value_map` agrees with its old one, as a function of `inputs`."""
    sensitivity = RoundingSensitivity(analysis)
    is_sensitive = tuple(bool(sensitivity.explain_sensitivity(old_value)) for old_value in value_map)
    signature = compute_signature(analysis, value_map, inputs), is_sensitive
    if signature not in analysis.checked_rewrites:
        _run_trials(_Comparison(analysis, value_map, inputs), is_sensitive)
        analysis.checked_rewrites.add(signature)
