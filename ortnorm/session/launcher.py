"""Passes the options of `ortnorm run` to the program's processes, and collects their session reports."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ortnorm.errors import escape_control_characters
from ortnorm.preload_protocol import PRELOAD_LIBRARY_NAME, PYTHON_VARIABLE
from ortnorm.rewrites import Choices, validate_choices
from ortnorm.runtime import PRELOAD_LIBRARY
from ortnorm.session.patching import Patch

if TYPE_CHECKING:
    from ortnorm.probing import RuntimeSession
    from ortnorm.session.model_loader import Outcome

_CONFIG_VARIABLE = "ORTNORM_RUN"


def _join_paths(*paths: str | None) -> str:
    return os.pathsep.join(filter(None, paths))


def _create_preload_variables() -> dict[str, str]:
    """The library goes last in LD_PRELOAD, because a sanitizer's must be first."""
    existing_libraries = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    other_libraries = [path for path in existing_libraries if Path(path).name != PRELOAD_LIBRARY_NAME]
    variables = {PYTHON_VARIABLE: sys.executable}
    library = str(PRELOAD_LIBRARY)
    if " " in library:  # A space separates the entries of LD_PRELOAD, but not those of LD_LIBRARY_PATH.
        library = PRELOAD_LIBRARY_NAME
        variables["LD_LIBRARY_PATH"] = _join_paths(os.environ.get("LD_LIBRARY_PATH"), str(PRELOAD_LIBRARY.parent))
    return variables | {"LD_PRELOAD": _join_paths(*other_libraries, library)}


class RunConfig(NamedTuple):
    choices: Choices
    report_directory: str | None = None
    """The directory in which each process lists its sessions, for `--report`."""
    record_directory: str | None = None
    """The directory in which models and their inputs are saved, for `--record`."""

    def create_environment(self) -> dict[str, str]:
        python_path = _join_paths(str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH"))
        preload_variables = _create_preload_variables() if PRELOAD_LIBRARY.exists() else {}
        return {**os.environ, **preload_variables, _CONFIG_VARIABLE: json.dumps(self), "PYTHONPATH": python_path}

    def report_session(self, source: str | bytes, outcome: "Outcome") -> None:
        if not self.report_directory:
            return
        model_name = source if isinstance(source, str) else f"a model given as {len(source):,} bytes"
        path = Path(self.report_directory, f"{os.getpid()}.txt")
        # The directory no longer exists if this process has outlived the program's main process.
        with suppress(OSError), path.open("a", encoding="utf-8") as file:
            print(escape_control_characters(f"{model_name}: {outcome.format_summary()}"), file=file)


def read_run_config() -> RunConfig | None:
    """Return None unless this process runs under `ortnorm run`."""
    if _CONFIG_VARIABLE not in os.environ:
        return None
    choices, *directories = json.loads(os.environ[_CONFIG_VARIABLE])
    return RunConfig(validate_choices(*choices), *directories)


class _RunPatch(Patch):
    """The patch of `ortnorm run`, which also reports and records sessions."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config.choices)
        self.config = config

    def on_session_created(self, session: "RuntimeSession", outcome: "Outcome") -> None:
        self.config.report_session(session._model_path or session._model_bytes, outcome)
        if self.config.record_directory:
            from ortnorm.session.recording import start_recording

            start_recording(session, Path(self.config.record_directory))


@cache
def install_patch() -> None:
    """Activate the patch, at most once, if this process runs under `ortnorm run`."""
    if config := read_run_config():
        _RunPatch(config)


def read_session_reports(directory: Path) -> list[str]:
    """Return one line for each session that the program's processes have listed in `directory`."""
    paths = sorted(directory.glob("*.txt"))
    return [line for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
