"""`ortnorm run` puts this directory on PYTHONPATH, so each Python process of the program runs this module at startup.

It defers the patch until the program imports onnxruntime, because programs first set environment variables that NumPy
and onnxruntime read on import. It uses only the standard library, because a child process may run in another
environment or on an older Python.
"""

from __future__ import annotations

import sys
from importlib import _bootstrap, import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False  # Importing typing or importlib.abc would slow every start.
if TYPE_CHECKING:
    from importlib.abc import Loader

_SESSION_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"
"""onnxruntime loads this module through a regular import, however the program loads onnxruntime itself."""

sys.path[:] = [entry for entry in sys.path if entry != __file__[: -len("/sitecustomize.py")]]
_startup_path = list(sys.path)
_original_find_spec = _bootstrap._find_spec  # type: ignore[attr-defined]


def _install_patch() -> None:
    program_path = list(sys.path)
    sys.path[:0] = _startup_path  # It lacks the directory of the script, which may be named ortnorm.py.
    try:
        import_module("ortnorm.session.launcher").install_patch()
    except ImportError as error:
        print(f"ortnorm: {sys.executable} cannot load ortnorm, so its models run unoptimized: {error}", file=sys.stderr)
    finally:
        sys.path[:] = program_path


class _PatchingLoader:
    """Installs the patch after one module has executed. It wraps the loader, since other modules may share that."""

    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _install_patch()


def _find_spec_and_wrap(name: str, *args: object, **kwargs: object) -> ModuleSpec | None:
    spec: ModuleSpec | None = _original_find_spec(name, *args, **kwargs)
    if name == _SESSION_MODULE and spec and spec.loader:
        spec.loader = _PatchingLoader(spec, spec.loader)  # type: ignore[assignment]
    return spec


# `_find_spec` queries every finder. A finder added to sys.meta_path would be bypassed by those that precede it.
_bootstrap._find_spec = _find_spec_and_wrap  # type: ignore[attr-defined]

# Also run the environment's own sitecustomize module, which this one shadows.
_this_module = sys.modules.pop(__name__)
try:
    import_module(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this_module)
