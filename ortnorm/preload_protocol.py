"""What the preload library and its helper process agree on.

For each session of a host other than Python, the library starts `python -P -m HELPER_MODULE` with four arguments: the
host's version of ONNX Runtime, the `SessionFlag`s, the model's path or "", and the directory for external data or "".
The helper's stdin is a socket to the library. Each message on it is a 64-bit kind, a 64-bit length and that many bytes.

1. The library sends the model if it was given as bytes, and otherwise an empty message.
2. The helper sends a `Candidate`. The library creates the session from it, and replies with the error message, which is
   empty on success. This repeats until a candidate loads or the original has failed.
"""

from enum import IntEnum

PRELOAD_LIBRARY_NAME = "libortnorm_preload.so"
PYTHON_VARIABLE = "ORTNORM_PYTHON"
"""The interpreter that runs the helper. If it is unset, the library only registers the ops."""
HELPER_MODULE = "ortnorm.session.helper"
DATA_DIRECTORY_ENTRY = "session.model_external_initializers_file_folder_path"
"""ONNX Runtime's config entry that sets the directory for all external data."""


class SessionFlag(IntEnum):
    """The bits of what the host has done to the session's options."""

    OTHER_PROVIDER = 1
    SUPPLIES_WEIGHTS = 2
    SAVES_MODEL = 4


class Candidate(IntEnum):
    ORIGINAL = 0
    PATH = 1
    BYTES = 2
