"""Loads and saves models as files, bytes and ModelProtos."""

from ortnorm.io.loading import Source, load
from ortnorm.io.saving import save
from ortnorm.io.serializing import to_proto
from ortnorm.io.session_input import create_session_input, serialize_skeleton

__all__ = ["Source", "create_session_input", "load", "save", "serialize_skeleton", "to_proto"]
