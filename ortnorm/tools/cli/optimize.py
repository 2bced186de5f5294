"""The `optimize`, `explain`, `demo` and `library` commands."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

import ortnorm
from ortnorm import progress
from ortnorm.errors import OrtnormError, escape_control_characters
from ortnorm.rewrites import MaskedOutputs, PrecisionName, Target, validate_choices
from ortnorm.runtime import PRELOAD_LIBRARY
from ortnorm.tools.cli.options import (
    SHAPE_METAVAR,
    JsonOption,
    MaskedOutputsOption,
    PrecisionOption,
    SkipOption,
    TargetOption,
    parse_shapes,
)

if TYPE_CHECKING:
    from ortnorm.optimizer import Result

CheckOption = Annotated[bool, typer.Option(help="Run each rewrite against the original, and drop one that disagrees.")]
InputShapeOption = Annotated[
    list[str] | None,
    typer.Option(metavar=SHAPE_METAVAR, help="Fix an input's shape; the result accepts no other. Repeatable."),
]
ShapeHintOption = Annotated[
    list[str] | None,
    typer.Option(metavar=SHAPE_METAVAR, help="An input's typical shape; its dims stay dynamic. Repeatable."),
]


def _create_optimizer(
    target: str,
    check: bool,
    skip: list[str] | None,
    input_shapes: list[str] | None,
    shape_hints: list[str] | None,
    masked_outputs: str,
    precision: str,
) -> Callable[[Path], "Result"]:
    """Validate the command-line options, and return `ortnorm.optimize` with them bound."""
    skipped = validate_choices(target, skip or (), masked_outputs, precision).skipped
    parsed_input_shapes = parse_shapes(input_shapes)
    parsed_shape_hints = parse_shapes(shape_hints)
    return partial(
        ortnorm.optimize,
        target=cast(Target, target),
        check=check,
        skip=skipped,
        input_shapes=parsed_input_shapes,
        shape_hints=parsed_shape_hints,
        masked_outputs=cast(MaskedOutputs, masked_outputs),
        precision=cast(PrecisionName, precision),
    )


def _optimize_file(source: Path, output: Path, optimizer: Callable[[Path], "Result"], as_json: bool) -> None:
    with progress.enable_progress():
        result = optimizer(source)
        result.save(output)
    if as_json:
        print(json.dumps(result.report.as_dict(), indent=2))
    else:
        print(f"{result.report}\nSaved {escape_control_characters(output)}")


def _optimize_directory(source: Path, output: Path, optimizer: Callable[[Path], "Result"], as_json: bool) -> None:
    from ortnorm.optimizer.model_directories import optimize_directory

    with progress.enable_progress():
        reports, failures = optimize_directory(source, output, optimizer)
    if as_json:
        print(json.dumps({name: report.as_dict() for name, report in reports.items()}, indent=2))
    else:
        print("\n".join(f"{escape_control_characters(name)}\n{report}\n" for name, report in reports.items()))
        print(f"Saved {escape_control_characters(output)}")
    if failures:
        raise OrtnormError(f"left unchanged: {'; '.join(failures)}")


def optimize_models(
    source: Annotated[Path, typer.Argument(metavar="IN", help="An .onnx file, or a directory of them.")],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="Where to save the result. It may be IN.")],
    target: TargetOption = "ortnorm",
    check: CheckOption = True,
    skip: SkipOption = None,
    input_shape: InputShapeOption = None,
    shape_hint: ShapeHintOption = None,
    masked_outputs: MaskedOutputsOption = "keep",
    precision: PrecisionOption = "float32",
    as_json: JsonOption = False,
) -> None:
    """Optimize a model, or all in a directory, and save the result."""
    if not output.absolute().parent.is_dir():
        raise OrtnormError(f"cannot save {output}: there is no directory {output.parent}")
    optimizer = _create_optimizer(target, check, skip, input_shape, shape_hint, masked_outputs, precision)
    if source.is_dir():
        _optimize_directory(source, output, optimizer, as_json)
    else:
        _optimize_file(source, output, optimizer, as_json)


def explain_model(
    source: Annotated[Path, typer.Argument(metavar="IN", help="An .onnx file.")],
    show_all: Annotated[bool, typer.Option("--all", help="List each finding, and do not group similar ones.")] = False,
    target: TargetOption = "ortnorm",
    check: CheckOption = True,
    skip: SkipOption = None,
    input_shape: InputShapeOption = None,
    shape_hint: ShapeHintOption = None,
    masked_outputs: MaskedOutputsOption = "keep",
    precision: PrecisionOption = "float32",
    as_json: JsonOption = False,
) -> None:
    """Show what would be fused, what would not, and why."""
    optimizer = _create_optimizer(target, check, skip, input_shape, shape_hint, masked_outputs, precision)
    with progress.enable_progress():
        report = optimizer(source).report
    print(json.dumps(report.as_dict(), indent=2) if as_json else report.explain(grouped=not show_all))


def run_demo() -> None:
    """Optimize a built-in model, run it before and after, and compare."""
    from ortnorm.tools import demo

    raise typer.Exit(0 if demo.run_demo() else 1)


def print_library_path(
    preload: Annotated[bool, typer.Option("--preload", help="Print the library for LD_PRELOAD instead.")] = False,
) -> None:
    """Print the path of the custom-op library, for hosts other than Python."""
    if preload and not PRELOAD_LIBRARY.exists():
        raise OrtnormError("ortnorm has a preload library only for Linux on x86-64 and Arm")
    print(PRELOAD_LIBRARY if preload else ortnorm.get_library_path())
