"""The `run` command. Its startup time adds to the program's, so it uses argparse: Typer is slow to import."""

import argparse
import os
import shutil
import signal
import sys
import sysconfig
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ortnorm.errors import OrtnormError
from ortnorm.rewrites import (
    MASKED_OUTPUTS,
    MASKED_OUTPUTS_HELP,
    PRECISION_HELP,
    PRECISIONS,
    REWRITES,
    TARGETS,
    validate_choices,
)
from ortnorm.runtime import PRELOAD_LIBRARY
from ortnorm.session.launcher import RunConfig, read_session_reports

SUMMARY = "Run a program with the model of every session optimized. Outside Linux, only Python sessions are covered."
_FORWARDED_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT", "SIGBREAK")
_SIGNALS_IGNORED_BY_PYTHON = ("SIGPIPE", "SIGXFSZ")
_WATCHDOG_SOURCE = "import os, sys; sys.stdin.read() or os.kill(int(sys.argv[1]), 9)"
"""Kills the program if this process is killed, since no handler can forward SIGKILL.

The watchdog's stdin reaches EOF without any data only in that case.
"""


def _create_parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
    parser = argparse.ArgumentParser(prog="ortnorm run", usage=usage, description=SUMMARY, allow_abbrev=False)
    parser.add_argument("--report", action="store_true", help="At exit, list each model and what was fused in it.")
    parser.add_argument("--record", metavar="DIR", type=Path, help="Save models and inputs, for `ortnorm zoo DIR`.")
    parser.add_argument("--target", metavar="|".join(TARGETS), help="By default a session's providers decide.")
    skip_help = f"Leave out: {', '.join(REWRITES)}. Repeatable."
    parser.add_argument("--skip", metavar="KIND", action="append", default=[], help=skip_help)
    parser.add_argument("--masked-outputs", metavar="|".join(MASKED_OUTPUTS), default="keep", help=MASKED_OUTPUTS_HELP)
    parser.add_argument("--precision", metavar="|".join(PRECISIONS), default="float32", help=PRECISION_HELP)
    parser.add_argument("-m", dest="is_module", action="store_true", help="The program is a module, as in python -m.")
    parser.add_argument("program", nargs=argparse.PARSER, help="All later arguments are passed to the program.")
    return parser


def _resolve_command(program: str, is_module: bool) -> list[str]:
    """Return the command line that starts `program`, which is a module, an executable or a Python script."""
    if is_module:
        return [sys.executable, "-m", program]
    # Search this environment's scripts first. They are not on PATH unless the environment has been activated.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    executable = shutil.which(program, path=search_path)
    path = Path(program)
    if executable and path.suffix != ".py":
        return [executable]
    if path.is_file() or (path / "__main__.py").is_file():
        return [sys.executable, program]
    if executable:
        return [executable]
    raise OrtnormError(f"cannot run {program}: there is no such file or command")


def _is_python_program(executable: str) -> bool:
    path = Path(executable)
    return path.name.lower().startswith("python") or path.parent == Path(sysconfig.get_path("scripts"))


def _is_in_foreground() -> bool:
    """Return whether the terminal sends keyboard signals to this process group, which includes the program."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _run_and_wait(command: list[str], environment: dict[str, str]) -> int:
    """Run `command` as a child process, forward signals to it, and return its exit status."""
    import subprocess

    child = subprocess.Popen(command, env=environment, close_fds=False)
    watchdog = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHDOG_SOURCE, str(child.pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # These two options isolate the watchdog from the terminal's signals, on POSIX and on Windows.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    for signal_number in signal.Signals:
        if signal_number.name in _KEYBOARD_SIGNALS and _is_in_foreground():
            signal.signal(signal_number, signal.SIG_IGN)
        elif signal_number.name in (*_FORWARDED_SIGNALS, *_KEYBOARD_SIGNALS):
            signal.signal(signal_number, lambda received, _: child.send_signal(received))
    status = child.wait()
    watchdog.communicate(b"exited")
    return status


def _replace_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    for name in _SIGNALS_IGNORED_BY_PYTHON:  # An ignored signal would stay ignored across exec.
        signal.signal(signal.Signals[name], signal.SIG_DFL)
    os.execve(command[0], command, environment)


def _run_with_report(command: list[str], config: RunConfig) -> int:
    from ortnorm.directories import create_temporary_directory

    with create_temporary_directory() as report_directory:
        status = _run_and_wait(command, config._replace(report_directory=str(report_directory)).create_environment())
        lines = read_session_reports(report_directory) or ["the program made no session"]
        for line, session_count in Counter(lines).items():
            suffix = f" ({session_count} sessions)" if session_count > 1 else ""
            print(f"ortnorm: {line}{suffix}", file=sys.stderr, flush=True)
    return status


def _exit_with_status(status: int) -> NoReturn:
    """Exit as the program did. On POSIX, a negative `status` is the negated number of the signal that ended it."""
    if sys.platform == "win32":
        # Python reads the 32-bit exit status as unsigned, but writes it as signed.
        if status >= 2**31:
            status -= 2**32
    elif status < 0:
        signal_number = -status
        if signal_number != signal.SIGKILL:
            signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
    sys.exit(status)


def run_program(arguments: list[str]) -> None:
    options = _create_parser().parse_args(arguments)
    choices = validate_choices(options.target, options.skip, options.masked_outputs, options.precision)
    program, *program_arguments = options.program[1:] if options.program[0] == "--" else options.program
    command = _resolve_command(program, options.is_module) + program_arguments
    record_directory = str(options.record.absolute()) if options.record else None
    config = RunConfig(choices, record_directory=record_directory)
    if not PRELOAD_LIBRARY.exists() and not _is_python_program(command[0]):
        print("ortnorm: on this platform, only the sessions that Python creates are optimized", file=sys.stderr)
    try:
        if options.record:
            options.record.mkdir(parents=True, exist_ok=True)
        if options.report:
            status = _run_with_report(command, config)
        elif sys.platform != "win32":
            _replace_process(command, config.create_environment())
        else:
            status = _run_and_wait(command, config.create_environment())
    except OSError as error:
        raise OrtnormError(f"cannot run {program}: {error.filename or command[0]}: {error.strerror}") from error
    _exit_with_status(status)
