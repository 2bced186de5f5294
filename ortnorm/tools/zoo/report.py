"""Render the suite's progress and results for the terminal, and as a self-contained HTML page."""

import math
from collections.abc import Iterator, Sequence

import jinja2
from rich.console import Console

from ortnorm import progress
from ortnorm.errors import escape_control_characters
from ortnorm.tools.measurement.display import create_plain_text, create_table, print_text
from ortnorm.tools.measurement.timing import format_seconds
from ortnorm.tools.measurement.verify import Verdict
from ortnorm.tools.zoo.catalog import ZooModel
from ortnorm.tools.zoo.results import Results
from ortnorm.tools.zoo.suite import ModelResult, UserModel


def track_model_progress(models: Sequence[ZooModel | UserModel]) -> Iterator[ZooModel | UserModel]:
    """Yield `models` under a progress bar. If stderr is not a terminal, print one line per model instead."""
    console = Console(stderr=True)
    for position, model in enumerate(progress.track_items(models, lambda model: model.name), start=1):
        if not console.is_terminal:
            console.print(create_plain_text(f"[{position}/{len(models)}] {model.name}"), soft_wrap=True)
        yield model


def print_results(results: Results) -> None:
    table = create_table("model", "weights", "error", "fused", "speed-up", "result")
    for result in results.models:
        speedup = result.timing.speedup if result.timing else ""
        cells = result.name, result.weights, _format_error(result), sum(result.fusions.values()), speedup
        status_cell = create_plain_text(_format_status(result), "red" if result.problems else "green")
        table.add_row(*map(create_plain_text, cells), status_cell)
    Console().print(table)
    for result in results.models:
        for message in result.problems + result.notes:
            print_text(f"{result.name}: {message}", "red" if message in result.problems else "")
    print_text(_format_summary(results), "bold")


def render_html(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ortnorm.tools.zoo", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "escape_control_characters": escape_control_characters,
        "format_seconds": format_seconds,
        "format_status": _format_status,
        "format_error": _format_error,
    }
    speedups = [(result, result.timing.speedup) for result in results.models if result.timing]
    speedups.sort(key=lambda pair: -pair[1].median)
    axis_max = 1.05 * max([1.0, *(speedup.high for _, speedup in speedups)])
    template = environment.get_template("report.html.jinja")
    return template.render(results=results, summary=_format_summary(results), speedups=speedups, axis_max=axis_max)


def _format_error(result: ModelResult) -> str:
    """Return an empty string if the outputs could not be compared. `result.problems` then gives the reason."""
    return f"{result.error:.0e}" if result.error is not None and math.isfinite(result.error) else ""


def _format_status(result: ModelResult) -> str:
    if result.problems:
        return "FAILED"
    return "ok" if result.verdict in (None, Verdict.SAME) else f"ok, {result.verdict}"


def _format_summary(results: Results) -> str:
    return f"{len(results.models) - len(results.failed)} of {len(results.models)} models passed."
