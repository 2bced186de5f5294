"""The Windows implementation of `system.py`."""

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.memory import WordPointer, copy_to_stack
from ortnorm.planning.arithmetic import has_bit

get_thread_id = declare_external("GetCurrentThreadId", "int()")
acquire_lock = declare_external("AcquireSRWLockExclusive", "void(word)")
release_lock = declare_external("ReleaseSRWLockExclusive", "void(word)")

_get_current_process = declare_external("GetCurrentProcess", "word()")
_get_process_affinity_mask = declare_external("GetProcessAffinityMask", "int(word, word, word)")
_get_module_handle = declare_external("GetModuleHandleExW", "int(int, word, word)")

_PROCESSOR_GROUP_SIZE = 64
_FLAG_PIN = 1
_FLAG_FROM_ADDRESS = 4


def count_available_cores() -> int:
    mask = copy_to_stack(0)
    _get_process_affinity_mask(_get_current_process(), mask, copy_to_stack(0))
    core_count = 0
    for processor in range(_PROCESSOR_GROUP_SIZE):
        if has_bit(mask[0], processor):
            core_count += 1
    return core_count or _PROCESSOR_GROUP_SIZE  # A process that spans several processor groups has no mask.


def pin_library(address: WordPointer) -> None:
    _get_module_handle(_FLAG_PIN | _FLAG_FROM_ADDRESS, address, copy_to_stack(0))


def register_fork_handlers(prepare: int, parent: int, child: int) -> None:
    """Windows has no fork."""


def release_file_pages(address: int, byte_count: int) -> None:
    """This is left to the system."""
