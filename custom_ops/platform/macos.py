"""The macOS implementation of `system.py`."""

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.memory import WordPointer, allocate_stack

get_thread_id = declare_external("pthread_self", "word()")
# A zero-initialized pthread mutex is not valid here.
acquire_lock = declare_external("os_unfair_lock_lock", "void(word)")
release_lock = declare_external("os_unfair_lock_unlock", "void(word)")
register_fork_handlers = declare_external("pthread_atfork", "int(word, word, word)")

_sysconf = declare_external("sysconf", "word(int)")
_dladdr = declare_external("dladdr", "int(word, word)")
_dlopen = declare_external("dlopen", "word(word, int)")

_SC_NPROCESSORS_ONLN = 58
_DL_INFO_WORDS = 4
"""The size of a Dl_info, whose first field is the library's path."""
_RTLD_LAZY = 0x1
_RTLD_LOCAL = 0x4
_RTLD_NODELETE = 0x80


def count_available_cores() -> int:
    return max(1, _sysconf(_SC_NPROCESSORS_ONLN))


def pin_library(address: WordPointer) -> None:
    info = allocate_stack(_DL_INFO_WORDS, 0)
    if _dladdr(address, info):
        _dlopen(info[0], _RTLD_LAZY | _RTLD_LOCAL | _RTLD_NODELETE)


def release_file_pages(address: int, byte_count: int) -> None:
    """This is left to the system."""
