"""Optimizes the models in a directory, such as a Hugging Face export, and copies the other files."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ortnorm import io, progress
from ortnorm.errors import OrtnormError
from ortnorm.io.error_context import add_error_context
from ortnorm.io.external import DATA_LOCATIONS
from ortnorm.optimizer import Result
from ortnorm.report import Report

_EXCLUDED_NAMES = {".git", ".cache"}


class DirectoryResult(NamedTuple):
    reports: dict[str, Report]
    """The report of each model, by its relative path. A model that gains nothing is copied unchanged."""
    failures: list[str]
    """The error message of each model that could not be optimized. Such a model is copied unchanged."""


def _raise_error(error: OSError) -> None:
    raise error


def _list_files(root: Path) -> list[Path]:
    """Return the sorted paths of the files under `root`, relative to it.

    Symbolic links to directories are followed, as by a program that reads `root`, unless they form a cycle.
    """
    paths = []
    for directory_name, subdirectory_names, file_names in os.walk(root, onerror=_raise_error, followlinks=True):
        directory = Path(directory_name)
        ancestors = {path.resolve() for path in (directory, *directory.parents) if path.is_relative_to(root)}
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if name not in _EXCLUDED_NAMES and (directory / name).resolve() not in ancestors
        ]
        paths += [(directory / name).relative_to(root) for name in file_names if name not in _EXCLUDED_NAMES]
    return sorted(paths)


def _validate_output_directory(source: Path, output: Path) -> None:
    if output.resolve().is_relative_to(source.resolve()):
        raise OrtnormError(f"lies inside the source directory {source}")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise OrtnormError("exists already; name a new or an empty directory")


def _copy_files(source: Path, output: Path, relative_paths: list[Path]) -> None:
    for path in progress.track_items(relative_paths, str):
        with add_error_context(f"cannot copy {source / path} to {output / path}"):
            (output / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / path, output / path)


def optimize_directory(source: Path, output: Path, optimize: Callable[[Path], Result]) -> DirectoryResult:
    """Copy `source` to `output`, applying `optimize` to each .onnx file. `output` may be `source` itself."""
    with add_error_context(f"cannot save {output}"):
        overwrites_source = output.exists() and output.samefile(source)
        if not overwrites_source:
            _validate_output_directory(source, output)
    with add_error_context(str(source)):
        relative_paths = _list_files(source)
    model_paths = [path for path in relative_paths if path.suffix.lower() == ".onnx"]
    if not model_paths:
        raise OrtnormError(f"{source} holds no .onnx file")

    reports: dict[str, Report] = {}
    failures: list[str] = []
    replaced_paths: set[Path] = set()
    copied_data_paths: set[Path] = set()
    for path in progress.track_items(model_paths, str):
        try:
            data_locations = io.load(source / path).meta[DATA_LOCATIONS]
            result = optimize(source / path)
        except OrtnormError as error:
            failures.append(str(error))
            continue
        reports[path.as_posix()] = result.report
        data_paths = {Path(os.path.normpath(path.parent / location)) for location in data_locations}
        if not result.replaces_original:
            copied_data_paths |= data_paths
            continue
        with add_error_context(f"cannot save {output / path}"):
            (output / path).parent.mkdir(parents=True, exist_ok=True)
        result.save(output / path)
        replaced_paths |= {path, *data_paths}

    replaced_paths -= copied_data_paths
    if failures:  # A failed model may share a data file with an optimized one, so all data files are copied.
        replaced_paths.intersection_update(model_paths)
    if not overwrites_source:
        _copy_files(source, output, [path for path in relative_paths if path not in replaced_paths])
    return DirectoryResult(reports, failures)
