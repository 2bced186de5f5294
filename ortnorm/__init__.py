"""Faster, more accurate normalization for ONNX Runtime's CPU provider."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortnorm.errors import OrtnormError

if TYPE_CHECKING:
    from ortnorm.optimizer import Result, optimize
    from ortnorm.runtime import get_library_path, register
    from ortnorm.session.inference_session import InferenceSession
    from ortnorm.session.patching import patch

__all__ = ["InferenceSession", "OrtnormError", "Result", "get_library_path", "optimize", "patch", "register"]

# These are imported lazily, so that `ortnorm --help` and the package build load neither onnx nor onnxruntime.
_DEFINING_MODULES = {
    "InferenceSession": "session.inference_session",
    "Result": "optimizer",
    "get_library_path": "runtime",
    "optimize": "optimizer",
    "patch": "session.patching",
    "register": "runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'ortnorm' has no attribute {name!r}")
    return getattr(import_module(f"ortnorm.{_DEFINING_MODULES[name]}"), name)
