"""Serialize the results of a suite run as JSON, and compare them with a baseline."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ortnorm.errors import OrtnormError
from ortnorm.tools.zoo.suite import ModelResult, describe_missing_fusions

_MIN_SPEEDUP_RATIO = 0.9
"""Speed has regressed if the speed-up's upper quartile is below this fraction of the baseline's lower quartile."""


@dataclass
class Results:
    """The results of one run of the suite. The field names are the keys of the baseline format."""

    # Outputs that cannot be compared have an infinite error, which a JSON number cannot represent.
    __pydantic_config__ = ConfigDict(ser_json_inf_nan="strings")

    machine: str
    threads: int
    models: list[ModelResult] = field(default_factory=list)

    @property
    def failed(self) -> list[ModelResult]:
        return [result for result in self.models if result.problems]

    def as_json(self) -> str:
        return TypeAdapter(Results).dump_json(self, indent=1, by_alias=True).decode() + "\n"


def read_baseline(path: Path) -> Results:
    try:
        return TypeAdapter(Results).validate_json(path.read_bytes())
    except OSError as error:
        raise OrtnormError(f"cannot read the baseline {path}: {error.strerror}") from error
    except ValidationError as error:
        raise OrtnormError(f"{path} is not a baseline from `ortnorm zoo`: {error.errors()[0]['msg']}") from error


def compare_with_baseline(results: Results, baseline: Results, is_complete_run: bool) -> None:
    """Append each regression against `baseline` to the problems of its model in `results`.

    In a complete run (one not filtered by name), a baseline model missing from `results` is a regression too.
    """
    unmatched_results = {result.name: result for result in baseline.models}
    is_same_setup = (results.machine, results.threads) == (baseline.machine, baseline.threads)
    for current in results.models:
        previous = unmatched_results.pop(current.name, None)
        if previous is None:
            current.notes.append("not in the baseline")
        elif current.verdict and previous.verdict:
            regressions = _describe_regressions(current, previous, is_same_setup)
            current.problems += [f"regression: {regression}" for regression in regressions]
            if current.timing and previous.timing and not is_same_setup:
                current.notes.append("speed not compared: the baseline is from another machine or thread count")
    if is_complete_run:
        for name in unmatched_results:
            results.models.append(ModelResult(name, problems=["regression: in the baseline, but not found"]))


def _merge_batch_norm_counts(fusion_counts: dict[str, int]) -> Counter[str]:
    """Count "scale and shift" fusions as "batch norm", as a baseline from version 0.1.0 does."""
    merged_counts = Counter(fusion_counts)
    merged_counts["batch norm"] += merged_counts.pop("scale and shift", 0)
    return merged_counts


def _describe_regressions(current: ModelResult, previous: ModelResult, is_same_setup: bool) -> list[str]:
    regressions = describe_missing_fusions(
        _merge_batch_norm_counts(current.fusions), _merge_batch_norm_counts(previous.fusions)
    )
    if current.chains_left > previous.chains_left:
        regressions.append(f"norm chains left: {current.chains_left}, was {previous.chains_left}")
    if is_same_setup and current.timing and previous.timing:
        speedup = current.timing.speedup
        previous_speedup = previous.timing.speedup
        if speedup.high < _MIN_SPEEDUP_RATIO * previous_speedup.low:
            regressions.append(f"speed-up {speedup}, was {previous_speedup}")
    return regressions
