"""The repository root, the capabilities of the operating system, and the skip marks that depend on them."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HAS_SOURCE = (ROOT / "custom_ops").is_dir()
"""False if the tests have been copied out of the repository to test an installed wheel."""


def _can_create_symlink():
    with tempfile.TemporaryDirectory() as directory:
        link = Path(directory, "link")
        try:
            link.symlink_to("target")
        except OSError:
            return False
        return link.is_symlink()


CAN_SYMLINK = _can_create_symlink()
START_METHODS = ["spawn", "fork"] if sys.platform == "linux" else ["spawn"]

needs_symlinks = pytest.mark.skipif(not CAN_SYMLINK, reason="needs symbolic links")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def remove_wine_warning(stderr):
    """Return `stderr` without the warning that ONNX Runtime prints at startup under Wine."""
    return stderr.replace("Failed to create DXGI factory.\n", "")
