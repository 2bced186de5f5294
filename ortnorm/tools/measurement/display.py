"""Prints measurement results to the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ortnorm.errors import escape_control_characters
from ortnorm.io.datasets import DataSet
from ortnorm.tools.measurement.bench import BenchmarkResult, ModelCost
from ortnorm.tools.measurement.profile import CATEGORIES
from ortnorm.tools.measurement.timing import format_seconds
from ortnorm.tools.measurement.verify import OutputCheck, Verdict, Verification

VERDICT_MESSAGES = {
    Verdict.SAME: "The models agree.",
    Verdict.CLOSER: "The models agree: they differ by the original's own rounding error.",
    Verdict.STEPPED: "The models agree: they differ only by how values round where the model quantizes or compares.",
    Verdict.SENSITIVE: "The models agree as far as can be told: the original is sensitive, and moves about as far "
    "when its inputs change by one rounding step.",
    Verdict.UNSTABLE: "On these inputs one rounding step changes the original's outputs throughout, so they cannot be "
    "compared: pass real --inputs, which `ortnorm run --record` saves.",
    Verdict.RANDOM: "The original's outputs change from run to run, so they cannot be compared: "
    "pass --inputs that turn its noise off.",
    Verdict.DIFFERENT: "The models differ.",
}
_MIN_DISPLAYED_SHARE = 0.005


def create_plain_text(text: object, style: str = "") -> Text:
    """Return `text` as literal Rich text. It may contain a model's names, and Rich would parse a str as markup."""
    return Text(escape_control_characters(text), style)


def print_text(text: object, style: str = "") -> None:
    Console(soft_wrap=True).print(create_plain_text(text, style))


def create_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def print_generated_inputs(data_set: DataSet) -> None:
    """Describe the inputs if `data_set` is generated. Call this before running the model, which may reject them."""
    if data_set.input_descriptions:
        print_text(f"Inputs: {data_set.origin}")
    for description in data_set.input_descriptions:
        print_text(f"  {description}")


def _format_output_row(output: OutputCheck) -> list[Text]:
    error = output.reason or f"{output.error:.1e}"
    sensitivity = "" if output.sensitivity is None else f"{output.sensitivity:.1e}"
    cells = [output.name, error, f"{output.tolerance:g}", sensitivity, output.verdict]
    return [create_plain_text(cell) for cell in cells]


def print_verification(verification: Verification, data_sets: Sequence[DataSet]) -> None:
    for data_set in data_sets:
        if not data_set.input_descriptions:
            print_text(f"Inputs: {data_set.origin}")
        table = create_table("output", "error", "tolerance", "sensitivity", "verdict")
        for output in verification.outputs:
            if output.origin == data_set.origin:
                table.add_row(*_format_output_row(output))
        Console().print(table)
    for note in verification.notes:
        print_text(note)


def _format_category_time(cost: ModelCost, category: str) -> str:
    share = cost.category_shares[category]
    return f"{format_seconds(share * cost.run_seconds)} ({share:.0%})" if share else "-"


def _create_benchmark_table(result: BenchmarkResult) -> Table:
    costs = (result.before, result.after)
    headers = ("original", "optimized") if result.report else ("first", "second")
    table = create_table("", *headers)
    run_label = f"a run (the median of {result.timing.rounds} rounds)"
    table.add_row(run_label, *(format_seconds(cost.run_seconds) for cost in costs))
    for category in CATEGORIES:
        if max(cost.category_shares[category] for cost in costs) >= _MIN_DISPLAYED_SHARE:
            table.add_row(f"  {category}", *(_format_category_time(cost, category) for cost in costs))
    table.add_row("peak memory", *(f"{cost.footprint.peak_bytes / 1e6:.0f} MB" for cost in costs))
    table.add_row("open and first run", *(format_seconds(cost.footprint.first_result_seconds) for cost in costs))
    return table


def print_benchmark(result: BenchmarkResult) -> None:
    Console().print(_create_benchmark_table(result))
    if result.report:
        print_text(f"Fused: {result.report.format_counts()}")
    verification = result.verification
    print_text(f"Difference: {verification.difference}. {VERDICT_MESSAGES[verification.verdict]}")
    if verification.verdict is not Verdict.DIFFERENT:
        print_text(result.conclusion, "bold")
