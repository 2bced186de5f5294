"""Check one model for correct outputs, the expected fusions, remaining norm chains and speed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ortnorm import io
from ortnorm.errors import OrtnormError, escape_control_characters
from ortnorm.tools.measurement.bench import TimingComparison, compare_timing, create_optimized_file
from ortnorm.tools.measurement.inputs import add_generated_input_hint, find_inputs
from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.measurement.verify import Verdict, verify_models
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import ZooModel
from ortnorm.tools.zoo.chains import find_norm_chains

_MIN_SPEEDUP = 0.9
"""A model fails if its speed-up is below this in three rounds of four. Timing noise alone does not cause that."""


@dataclass(frozen=True)
class UserModel:
    name: str
    path: Path


@dataclass
class ModelResult:
    """The result of checking one model. The field names and aliases are the keys of the baseline format."""

    name: str
    weights: str = ""
    verdict: Verdict | None = None
    error: float | None = None
    fusions: dict[str, int] = field(default_factory=dict)
    chains_left: int = 0
    timing: TimingComparison | None = field(default=None, metadata={"alias": "race"})
    problems: list[str] = field(default_factory=list)
    """The model fails if this list is not empty."""
    notes: list[str] = field(default_factory=list)


def find_user_models(directory: Path, names: Collection[str] = ()) -> list[UserModel]:
    """Return the models under `directory`, restricted to `names` if that is not empty.

    A model's name is its path relative to `directory`, without the `.onnx` suffix.
    """
    if not directory.is_dir():
        raise OrtnormError(f"{directory} is not a directory")
    paths = sorted(path for path in directory.rglob("*.onnx") if not path.is_dir())
    if not paths:
        raise OrtnormError(f"{directory} contains no .onnx file")
    models = [
        UserModel(escape_control_characters(path.relative_to(directory).as_posix()).removesuffix(".onnx"), path)
        for path in paths
    ]
    if unknown_names := set(names) - {model.name for model in models}:
        raise OrtnormError(f"{directory} contains no model named {min(unknown_names)}")
    return [model for model in models if not names or model.name in names]


def check_in_subprocess(model: ZooModel | UserModel, threads: int, seconds: float) -> ModelResult:
    """Run `check_model` in a subprocess, and report any exception or crash as a problem of `model`."""
    try:
        if isinstance(model, ZooModel):
            # A separate process keeps the exporter's threads and memory from affecting the timing.
            run_in_fresh_process(fetch_model, model)
        return run_in_fresh_process(check_model, model, threads, seconds)
    except OrtnormError as error:
        return ModelResult(model.name, problems=[escape_control_characters(error)])
    except Exception as error:
        return ModelResult(model.name, problems=[escape_control_characters(f"{type(error).__name__}: {error}")])


def check_model(model: ZooModel | UserModel, threads: int = 0, seconds: float = 0) -> ModelResult:
    """Optimize and verify `model`, and time it for `seconds`. If `seconds` is 0, the timing is skipped."""
    path = fetch_model(model) if isinstance(model, ZooModel) else model.path
    npz_path = path.with_suffix(".npz")
    input_hint = f"store an array for each input in {npz_path.name} beside it, or use `ortnorm run --record`"
    data_sets = find_inputs(path, npz_path if npz_path.exists() else None, advice=input_hint)
    with create_optimized_file(path) as (optimized_path, report), add_generated_input_hint(data_sets, input_hint):
        verification = verify_models(path, optimized_path, data_sets)
        chains = find_norm_chains(io.load(optimized_path))
        result = ModelResult(
            model.name,
            verdict=verification.verdict,
            error=verification.error,
            fusions=report.counts(),
            chains_left=len(chains),
        )
        if seconds and verification.verdict is not Verdict.DIFFERENT:
            result.timing = compare_timing(path, optimized_path, data_sets[0].inputs, threads, seconds)

    if data_sets[0].input_descriptions:
        result.notes.append(f"generated inputs: {'; '.join(data_sets[0].input_descriptions)}")
    result.notes += verification.notes
    if verification.verdict is Verdict.RANDOM:
        result.problems.append("its outputs are random: store inputs beside it that turn the noise off")
    elif verification.verdict is Verdict.UNSTABLE:
        result.problems.append(f"it is too unstable on these inputs to be compared: {input_hint}")
    elif not verification.agrees:
        result.problems.append(f"outputs differ: {verification.difference}")
    if result.timing and report.fused and result.timing.speedup.high < _MIN_SPEEDUP:
        result.problems.append(f"slower than the original: {result.timing.speedup}")

    chain_messages = [f"norm chains left: {len(chains)}, the first at {chains[0]}"] if chains else []
    if isinstance(model, ZooModel):
        result.weights = model.weights
        result.problems += describe_missing_fusions(result.fusions, model.min_fusion_counts) + chain_messages
    else:
        # In a user's model, a chain may be a similar pattern that must not be fused. A baseline tracks the count.
        result.notes += chain_messages
    return result


def describe_missing_fusions(actual_counts: Mapping[str, int], expected_counts: Mapping[str, int]) -> list[str]:
    """Return one message for each kind of fusion whose actual count is below the expected count."""
    return [
        f"fused {actual_counts.get(kind, 0)} x {kind}, expected {expected_count}"
        for kind, expected_count in expected_counts.items()
        if actual_counts.get(kind, 0) < expected_count
    ]
