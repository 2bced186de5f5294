"""The Typer application, which registers every command."""

from typing import Annotated

import typer

from ortnorm.tools.cli import cache, measure, optimize, run

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"ortnorm {version('ortnorm')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Faster, more accurate normalization for ONNX Runtime's CPU provider."""


@app.command("run", help=run.SUMMARY, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def _run_program(context: typer.Context) -> None:
    run.run_program(context.args)


app.command("demo")(optimize.run_demo)
app.command("optimize")(optimize.optimize_models)
app.command("explain")(optimize.explain_model)
app.command("verify")(measure.verify_outputs)
app.command("bench")(measure.benchmark_models)
app.command("zoo")(measure.run_zoo)
app.command("cache")(cache.manage_cache)
app.command("library")(optimize.print_library_path)
