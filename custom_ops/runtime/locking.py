"""The one lock of the library's global state.

`fork` copies only the calling thread, so a lock that another thread holds would stay held in the child. The fork
handlers therefore acquire it first.
"""

from custom_ops.dsl.ffi import create_callback
from custom_ops.dsl.memory import WordPointer, atomic_exchange, get_static_storage
from custom_ops.platform.system import LOCK_WORDS, acquire_lock, register_fork_handlers, release_lock


def _get_lock() -> WordPointer:
    return get_static_storage("ortnorm_lock", LOCK_WORDS)


def acquire_global_lock() -> None:
    acquire_lock(_get_lock())


def release_global_lock() -> None:
    release_lock(_get_lock())


def _reset_global_lock() -> None:
    """The child's thread is not the lock's owner, and macOS lets only the owner release it."""
    for index in range(LOCK_WORDS):
        _get_lock()[index] = 0


def install_fork_handlers() -> None:
    """Only the first call has an effect."""
    if not atomic_exchange(get_static_storage("ortnorm_has_fork_handlers", 1), 1):
        prepare = create_callback(acquire_global_lock, ())
        parent = create_callback(release_global_lock, ())
        register_fork_handlers(prepare, parent, create_callback(_reset_global_lock, ()))
