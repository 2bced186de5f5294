"""The command-line interface. Commands import their dependencies lazily, which keeps `--help` fast."""

import io
import sys
import warnings

from ortnorm.errors import OrtnormError, escape_control_characters


def _print_warning(message: Warning | str, *_: object) -> None:
    print(f"ortnorm: {escape_control_characters(message)}", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The encoding of stdout may not cover the characters of a file or tensor name, which is common on Windows.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = _print_warning  # type: ignore[assignment]
    try:
        if sys.argv[1:2] == ["run"]:
            from ortnorm.tools.cli.run import run_program

            run_program(sys.argv[2:])
        else:
            from ortnorm.tools.cli.app import app

            app()
    except OrtnormError as error:
        print(f"ortnorm: {escape_control_characters(error)}", file=sys.stderr)
        sys.exit(2)
