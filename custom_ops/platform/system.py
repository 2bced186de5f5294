"""The operating system interface. The module for the target system implements these names."""

from collections.abc import Callable
from importlib import import_module

from custom_ops.dsl.memory import WordPointer
from custom_ops.platform.targets import get_target

_implementation = import_module(f"custom_ops.platform.{get_target().system}")

get_thread_id: Callable[[], int] = _implementation.get_thread_id
"""The result is never 0."""

LOCK_WORDS = 8
"""The size of a lock, which must be zero-initialized."""
acquire_lock: Callable[[WordPointer], object] = _implementation.acquire_lock
release_lock: Callable[[WordPointer], object] = _implementation.release_lock

count_available_cores: Callable[[], int] = _implementation.count_available_cores
"""Count the processors that this process may use, within its affinity and its quota."""

pin_library: Callable[[WordPointer], None] = _implementation.pin_library
"""Keep the library that contains the address loaded until the process ends."""

register_fork_handlers: Callable[[int, int, int], object] = _implementation.register_fork_handlers
"""Takes pointers to C functions to call before a fork, after it in the parent, and after it in the child."""

release_file_pages: Callable[[int, int], None] = _implementation.release_file_pages
"""Take those of the bytes that are mapped from a file out of the resident set. They stay readable, and unchanged."""
