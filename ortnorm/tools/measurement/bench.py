"""Compares the speed, memory use and profile of two models on this machine."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ortnorm
from ortnorm import progress
from ortnorm.directories import create_temporary_directory
from ortnorm.io.datasets import DataSet, Tensors
from ortnorm.report import Report
from ortnorm.tools.measurement.footprint import Footprint, measure_footprint
from ortnorm.tools.measurement.noise import make_noise_deterministic
from ortnorm.tools.measurement.profile import profile_categories
from ortnorm.tools.measurement.sessions import Runner, create_session_options
from ortnorm.tools.measurement.timing import Speedup, time_interleaved
from ortnorm.tools.measurement.verify import Verification, verify_models

# A speedup between these bounds counts as measurement noise.
_SLOWDOWN_THRESHOLD = 0.98
_SPEEDUP_THRESHOLD = 1.02


@dataclass(frozen=True)
class TimingComparison:
    """The run times of two models. The field names are keys in the zoo's baseline format."""

    before_seconds: float
    after_seconds: float
    rounds: int
    speedup: Speedup

    @classmethod
    def from_samples(cls, before: Sequence[float], after: Sequence[float]) -> "TimingComparison":
        """Take both times from the round with the median ratio, so that their quotient is the reported speedup.

        The separate medians of `before` and `after` may have a different quotient.
        """
        rounds_by_ratio = sorted(zip(before, after, strict=True), key=lambda times: times[0] / times[1])
        round_count = len(rounds_by_ratio)
        before_seconds, after_seconds = rounds_by_ratio[(round_count - 1) // 2]
        ratio = before_seconds / after_seconds
        quartiles = Speedup.from_samples(before, after)
        speedup = Speedup(median=ratio, low=min(quartiles.low, ratio), high=quartiles.high)
        return cls(before_seconds, after_seconds, round_count, speedup)


@dataclass(frozen=True)
class ModelCost:
    """The measurements of one of the two models in a benchmark."""

    run_seconds: float
    footprint: Footprint
    category_shares: dict[str, float]
    """The fraction of the run time that each op category takes."""

    def as_dict(self) -> dict[str, Any]:
        return {"seconds": self.run_seconds, **asdict(self.footprint), "shares": self.category_shares}


@dataclass(frozen=True)
class BenchmarkResult:
    report: Report | None
    """The optimizer's report, or None if the user supplied the second model."""
    verification: Verification
    timing: TimingComparison
    before: ModelCost
    after: ModelCost

    @property
    def conclusion(self) -> str:
        speedup = self.timing.speedup
        if not self.report:
            return f"The second model runs at {speedup} the speed of the first."
        if not self.report.fused:
            return "Nothing to gain: ortnorm found nothing to fuse in this model."
        if speedup.high < _SLOWDOWN_THRESHOLD:
            return f"Nothing to gain: the optimized model is slower here, at {speedup}. Keep the original."
        if speedup.low <= 1 or speedup.median < _SPEEDUP_THRESHOLD:
            return f"Nothing to gain: {speedup} is within the noise of this machine."
        return f"Speed-up: {speedup}"

    def as_dict(self) -> dict[str, Any]:
        error = self.verification.error
        return {
            "before": self.before.as_dict(),
            "after": self.after.as_dict(),
            "rounds": self.timing.rounds,
            "speedup": asdict(self.timing.speedup),
            "verdict": self.verification.verdict,
            "error": error if math.isfinite(error) else None,
            "difference": self.verification.difference,
            "fused": self.report.counts() if self.report else None,
        }


@contextmanager
def create_optimized_file(path: Path, **options: Any) -> Iterator[tuple[Path, Report]]:
    """Optimize the model at `path` as `ortnorm optimize` does, and yield a temporary file with it and the report."""
    with create_temporary_directory() as directory:
        result = ortnorm.optimize(path, **options)
        optimized_path = directory / "optimized.onnx"
        result.save(optimized_path)
        report = result.report
        del result  # Release the weights, because the caller is about to load them twice more.
        yield optimized_path, report


def compare_timing(
    before_path: Path, after_path: Path, inputs: Tensors, thread_count: int, seconds: float
) -> TimingComparison:
    # Random values can determine the amount of work: in Piper, they determine the length of the speech.
    with make_noise_deterministic(before_path) as before, make_noise_deterministic(after_path) as after:
        runners = {
            "before": partial(Runner(before, create_session_options(thread_count)), inputs),
            "after": partial(Runner(after, create_session_options(thread_count)), inputs),
        }
        times = time_interleaved(runners, seconds)
        return TimingComparison.from_samples(times["before"], times["after"])


def run_benchmark(
    before_path: Path, after_path: Path, report: Report | None, data_set: DataSet, thread_count: int, seconds: float
) -> BenchmarkResult:
    inputs = data_set.inputs
    with progress.track_stages(4) as begin_stage:
        begin_stage("Verifying")
        verification = verify_models(before_path, after_path, [data_set])
        begin_stage("Timing")
        timing = compare_timing(before_path, after_path, inputs, thread_count, seconds)
        begin_stage("Measuring memory")
        before_footprint = measure_footprint(before_path, inputs, thread_count)
        after_footprint = measure_footprint(after_path, inputs, thread_count)
        begin_stage("Profiling")
        before_shares = profile_categories(before_path, inputs, thread_count)
        after_shares = profile_categories(after_path, inputs, thread_count)
    before = ModelCost(timing.before_seconds, before_footprint, before_shares)
    after = ModelCost(timing.after_seconds, after_footprint, after_shares)
    return BenchmarkResult(report, verification, timing, before, after)
