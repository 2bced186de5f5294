"""The `verify`, `bench` and `zoo` commands."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from ortnorm import progress
from ortnorm.errors import OrtnormError
from ortnorm.tools.cli.options import (
    SHAPE_METAVAR,
    JsonOption,
    MaskedOutputsOption,
    PrecisionOption,
    SkipOption,
    TargetOption,
    parse_shapes,
)

InputsOption = Annotated[
    Path | None,
    typer.Option(
        "--inputs",
        metavar="PATH",
        help="An .npz file or a test_data_set_N directory. "
        "By default, such directories beside the model, or else generated inputs.",
    ),
]
InputShapeOption = Annotated[
    list[str] | None, typer.Option(metavar=SHAPE_METAVAR, help="The shape of a generated input. Repeatable.")
]
SeedOption = Annotated[int, typer.Option(min=0, help="The seed of generated inputs.")]
ThreadsOption = Annotated[
    int | None, typer.Option("--threads", min=1, max=1024, help="Threads per session. By default, one per core.")
]


def _require_finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"must be a finite number, not {value}")
    return value


def verify_outputs(
    reference_path: Annotated[Path, typer.Argument(metavar="A", help="The reference model.")],
    candidate_path: Annotated[Path, typer.Argument(metavar="B", help="The model to check.")],
    inputs_path: InputsOption = None,
    input_shape: InputShapeOption = None,
    seed: SeedOption = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, callback=_require_finite, help="The error to allow. By default it depends on the type."),
    ] = None,
) -> None:
    """Check that two models give the same outputs."""
    from ortnorm.tools.measurement.display import (
        VERDICT_MESSAGES,
        print_generated_inputs,
        print_text,
        print_verification,
    )
    from ortnorm.tools.measurement.inputs import add_generated_input_hint, find_inputs
    from ortnorm.tools.measurement.verify import Verdict, verify_models

    data_sets = find_inputs(reference_path, inputs_path, parse_shapes(input_shape), seed)
    print_generated_inputs(data_sets[0])
    with progress.enable_progress(), add_generated_input_hint(data_sets):
        verification = verify_models(reference_path, candidate_path, data_sets, tolerance)
    print_verification(verification, data_sets)
    message = VERDICT_MESSAGES[verification.verdict]
    if verification.verdict in (Verdict.UNSTABLE, Verdict.RANDOM):
        raise OrtnormError(f"{reference_path}: {message}")
    print_text(message, "bold")
    raise typer.Exit(0 if verification.agrees else 1)


def benchmark_models(
    original_path: Annotated[Path, typer.Argument(metavar="A", help="The original model.")],
    second_path: Annotated[
        Path | None, typer.Argument(metavar="[B]", help="By default, A once it is optimized.")
    ] = None,
    inputs_path: InputsOption = None,
    input_shape: InputShapeOption = None,
    seed: SeedOption = 0,
    thread_count: ThreadsOption = None,
    seconds: Annotated[float, typer.Option(min=0, callback=_require_finite, help="How long to time for.")] = 3,
    target: TargetOption = "ortnorm",
    skip: SkipOption = None,
    masked_outputs: MaskedOutputsOption = "keep",
    precision: PrecisionOption = "float32",
    as_json: JsonOption = False,
) -> None:
    """Time a model before and after optimizing, or two models, on this machine."""
    from ortnorm.tools.measurement.bench import create_optimized_file, run_benchmark
    from ortnorm.tools.measurement.display import print_benchmark, print_generated_inputs, print_text
    from ortnorm.tools.measurement.inputs import add_generated_input_hint, find_inputs
    from ortnorm.tools.measurement.machine import describe_machine
    from ortnorm.tools.measurement.sessions import get_default_thread_count
    from ortnorm.tools.measurement.verify import Verdict

    if second_path and (skip or target != "ortnorm" or masked_outputs != "keep" or precision != "float32"):
        options = "--masked-outputs, --precision, --skip and --target"
        raise OrtnormError(f"{options} configure the optimizer, but with two models nothing is optimized")
    data_set = find_inputs(original_path, inputs_path, parse_shapes(input_shape), seed)[0]
    thread_count = thread_count or get_default_thread_count()
    if not as_json:
        header = f"{describe_machine()}. Threads: {thread_count}."
        if not data_set.input_descriptions:
            header += f" Inputs: {data_set.origin}"
        print_text(header)
        print_generated_inputs(data_set)

    candidate = (
        nullcontext((second_path, None))
        if second_path
        else create_optimized_file(
            original_path, target=target, skip=skip or (), masked_outputs=masked_outputs, precision=precision
        )
    )
    with progress.enable_progress(), add_generated_input_hint([data_set]), candidate as (candidate_path, report):
        result = run_benchmark(original_path, candidate_path, report, data_set, thread_count, seconds)

    if as_json:
        setup = {
            "machine": describe_machine(),
            "threads": thread_count,
            "inputs": data_set.origin,
            "generated": data_set.input_descriptions,
        }
        print(json.dumps(setup | result.as_dict(), indent=2))
    else:
        print_benchmark(result)
    raise typer.Exit(1 if result.verification.verdict is Verdict.DIFFERENT else 0)


def run_zoo(
    directory: Annotated[Path | None, typer.Argument(help="Your own models, instead of the built-in ones.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A model, or a group: published, pytorch, transformers, tensorflow or quantized. Repeatable.",
        ),
    ] = None,
    thread_count: ThreadsOption = None,
    seconds: Annotated[
        float, typer.Option(min=0, callback=_require_finite, help="How long to time each model for. 0 skips timing.")
    ] = 3,
    baseline_path: Annotated[
        Path | None, typer.Option("--baseline", help="Fail on a regression against these results.")
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", "--save-baseline", help="Write the results, which serve as a baseline.")
    ] = None,
    html_path: Annotated[
        Path | None, typer.Option("--html", help="Write a self-contained report with a chart.")
    ] = None,
) -> None:
    """Check the outputs, fusions and speed of many models."""
    from ortnorm.tools.measurement.machine import describe_machine
    from ortnorm.tools.measurement.sessions import get_default_thread_count
    from ortnorm.tools.zoo import catalog, report, results, suite

    models = suite.find_user_models(directory, only or ()) if directory else catalog.select_models(only or ())
    baseline = results.read_baseline(baseline_path) if baseline_path else None
    for path in json_path, html_path:
        if path:
            _validate_output_path(path)  # Fail now, and not after minutes of measuring.

    thread_count = thread_count or get_default_thread_count()
    current = results.Results(describe_machine(), thread_count)
    with progress.enable_progress():
        current.models = [
            suite.check_in_subprocess(model, thread_count, seconds) for model in report.track_model_progress(models)
        ]
    if baseline:
        results.compare_with_baseline(current, baseline, is_complete_run=not only)

    report.print_results(current)
    if json_path:
        with _translate_write_errors(json_path):
            json_path.write_text(current.as_json(), encoding="utf-8")
    if html_path:
        with _translate_write_errors(html_path):
            html_path.write_text(report.render_html(current), encoding="utf-8")
    raise typer.Exit(1 if current.failed else 0)


def _validate_output_path(path: Path) -> None:
    with _translate_write_errors(path):
        if path.is_dir() or not path.parent.is_dir():
            raise OrtnormError(f"cannot write {path}: it must be a file in an existing directory")


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OrtnormError(f"cannot write {path}: {error.strerror}") from error
