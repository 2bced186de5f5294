"""Prevents a program's own modules, such as a script named onnx.py, from shadowing ortnorm's dependencies.

ortnorm's imports must not execute the program's modules a second time, and afterwards the program's imports must still
resolve to its own modules.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

_DEPENDENCIES = "blake3 filelock ml_dtypes mpmath onnx onnx_ir platformdirs rich sympy typing_extensions"
_LIBRARY_NAMES = sys.stdlib_module_names | set(_DEPENDENCIES.split())

import_lock = threading.RLock()
"""A fork waits for this lock. Otherwise the child would inherit half-imported modules, with their import locks held."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=import_lock.acquire, after_in_parent=import_lock.release, after_in_child=import_lock.release
    )

_hidden_libraries: dict[str, ModuleType] = {}
"""The loaded libraries that are removed from `sys.modules` while the program's modules have their names."""


def _find_shadowing_names(directory: str) -> set[str]:
    """Return the names of the modules and packages in `directory` that shadow a library."""
    with suppress(OSError):
        file_names = os.listdir(directory or os.curdir)  # noqa: PTH208 - A program's directory may hold many files.
        if any(name.endswith(".dist-info") for name in file_names):  # This directory holds installed packages.
            return set()
        modules = {name.removesuffix(".py") for name in file_names if name.endswith(".py")} & _LIBRARY_NAMES
        packages = _LIBRARY_NAMES.intersection(file_names)
        return modules | {name for name in packages if Path(directory, name, "__init__.py").is_file()}
    return set()


def _pop_modules(names: set[str]) -> dict[str, ModuleType]:
    """Remove the top-level modules `names` and their submodules from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}


def _is_loaded_from(name: str, directory: str) -> bool:
    file_name = getattr(sys.modules.get(name), "__file__", None)
    if not file_name:
        return False
    module_path = Path(directory, f"{name}.py").absolute()
    package_path = Path(directory, name, "__init__.py").absolute()
    return Path(str(file_name)).absolute() in (module_path, package_path)


def _list_program_directories() -> list[str]:
    """Return the entries of `sys.path` that precede the standard library."""
    standard_library = str(Path(os.__file__).parent) if hasattr(os, "__file__") else None
    return sys.path[: sys.path.index(standard_library)] if standard_library in sys.path else []


@contextmanager
def hide_program_modules() -> Iterator[None]:
    """Hide the program's modules that shadow ortnorm's libraries until the block ends. Usually there are none."""
    with import_lock:
        # If the program has already imported a name from elsewhere, that name refers to the library and is left alone.
        directories_by_name = {
            name: directory
            for directory in reversed(_list_program_directories())
            for name in _find_shadowing_names(directory)
            if name not in sys.modules or _is_loaded_from(name, directory)
        }
        if directories_by_name:
            with _swap_modules(set(directories_by_name), set(directories_by_name.values())):
                yield
            return
    yield


@contextmanager
def _swap_modules(names: set[str], directories: set[str]) -> Iterator[None]:
    """Resolve `names` to the libraries inside the block, with `directories` moved to the end of `sys.path`."""
    original_path = list(sys.path)
    sys.path.sort(key=lambda entry: entry in directories)
    program_modules = _pop_modules(names)
    sys.modules.update({name: module for name, module in _hidden_libraries.items() if name.partition(".")[0] in names})
    try:
        yield
    finally:
        _hidden_libraries.update(_pop_modules(names))
        sys.modules.update(program_modules)
        sys.path[:] = original_path
