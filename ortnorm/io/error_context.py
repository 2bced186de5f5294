"""Converts the errors of loading and saving into one-line `OrtnormError`s."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from onnx_ir.serde import SerdeError

from ortnorm.errors import OrtnormError, escape_control_characters

_MAX_CAUSE_LENGTH = 400


def describe_source(source: object) -> str:
    """Return the name by which error messages refer to the model `source`."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    return "the model's bytes" if isinstance(source, bytes) else "the ModelProto"


def _describe_cause(error: BaseException) -> str:
    while isinstance(error, SerdeError) and error.__cause__:  # The outer errors quote entire nodes.
        error = error.__cause__
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    if len(message) > _MAX_CAUSE_LENGTH:
        half_length = _MAX_CAUSE_LENGTH // 2
        return f"{message[:half_length]} ... {message[-half_length:]}"
    return message or type(error).__name__


@contextmanager
def add_error_context(subject: str) -> Iterator[None]:
    """Re-raise an error of ortnorm, the operating system or onnx_ir as `OrtnormError("subject: cause")`."""
    try:
        yield
    except (OrtnormError, OSError, SerdeError, ValueError) as error:
        raise OrtnormError(escape_control_characters(f"{subject}: {_describe_cause(error)}")) from error
