"""Registers the `ai.ortnorm` ops with ONNX Runtime."""

import sys
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from weakref import WeakKeyDictionary

from ortnorm.errors import OrtnormError
from ortnorm.preload_protocol import PRELOAD_LIBRARY_NAME

if TYPE_CHECKING:
    import onnxruntime as ort

Backend = Literal["native", "python"]

_backends: WeakKeyDictionary["ort.SessionOptions", Backend] = WeakKeyDictionary()
"""This is no config entry, because a copy of the options would have the entry but not the ops."""

LIBRARY_NAMES = {"linux": "libortnorm.so", "windows": "ortnorm.dll", "macos": "libortnorm.dylib"}
THREADS_ENTRY = "ortnorm.threads"
"""The config entry that tells the library how many threads to plan for."""
RECORDED_THREADS_PREFIX = "ortnorm.noted_threads."
"""Without THREADS_ENTRY, the library uses the last entry whose key is this prefix and an index from 0 on. There are
several, because ONNX Runtime prints a warning when an entry is replaced."""

_LIBRARY = Path(__file__).with_name(LIBRARY_NAMES[{"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")])
PRELOAD_LIBRARY = Path(__file__).with_name(PRELOAD_LIBRARY_NAME)
"""It exists only on Linux."""
_NO_LIBRARY = "ortnorm has no library for this platform"


def get_library_path() -> str:
    """Return the custom-op library, which any ONNX Runtime host can load. It needs no Python."""
    if not _LIBRARY.exists():
        raise OrtnormError(_NO_LIBRARY)
    return str(_LIBRARY)


def _warn_if_library_is_missing() -> bool:
    """Return whether it is missing. The warning has a single source location, so that Python shows it once."""
    if is_missing := not _LIBRARY.exists():
        warnings.warn(f"{_NO_LIBRARY}, so it uses standard ops only", RuntimeWarning, 1)
    return is_missing


def resolve_target(target: str) -> str:
    return "onnx" if target == "ortnorm" and _warn_if_library_is_missing() else target


def get_registered_backend(options: "ort.SessionOptions") -> Backend | None:
    return _backends.get(options)


def register(options: "ort.SessionOptions", backend: Backend = "native") -> None:
    """Let sessions that are created with `options` run optimized models. Registering twice is harmless."""
    if backend not in ("native", "python"):
        raise OrtnormError(f"backend must be 'native' or 'python', not {backend!r}")
    existing_backend = get_registered_backend(options)
    if existing_backend not in (None, backend):
        raise OrtnormError(f"these options already have the {existing_backend} backend")
    if backend == "native" and _warn_if_library_is_missing():
        return
    _record_thread_count(options)
    if not existing_backend:
        options.register_custom_ops_library(get_library_path() if backend == "native" else _get_bridge_library())
        _backends[options] = backend


def _record_thread_count(options: "ort.SessionOptions") -> None:
    recorded_count = "0"
    with suppress(RuntimeError):  # There is no such entry.
        for index in count():
            recorded_count = options.get_session_config_entry(f"{RECORDED_THREADS_PREFIX}{index}")
    if recorded_count != str(options.intra_op_num_threads):
        options.add_session_config_entry(f"{RECORDED_THREADS_PREFIX}{index}", str(options.intra_op_num_threads))


def _get_bridge_library() -> str:
    try:
        from ortnorm import bridge
    except ModuleNotFoundError as error:
        if sys.version_info >= (3, 14):
            cause = "has no build for Python 3.14 or later; use Python 3.13, or the native backend"
        else:
            cause = "is not installed"
        raise OrtnormError(f"the python backend needs onnxruntime-extensions, which {cause}") from error
    return str(bridge.get_library_path())
