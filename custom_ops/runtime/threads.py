"""The thread count to plan for. The C API does not expose a session's, so a config entry carries it."""

from collections.abc import Callable

from custom_ops.dsl.memory import WordPointer, allocate_stack, c_string, copy_to_stack, get_address
from custom_ops.platform.libc import atoll, snprintf
from custom_ops.platform.system import count_available_cores
from custom_ops.runtime.context import KernelContext, consume_status
from custom_ops.runtime.host_queries import KEY_BYTES, read_config_entry
from custom_ops.runtime.tables import Api
from ortnorm.runtime import RECORDED_THREADS_PREFIX, THREADS_ENTRY

RECORDED_KEY_FORMAT = f"{RECORDED_THREADS_PREFIX}%lld"
READ_FROM_KERNEL = -1
"""The registered thread count in a host whose kernels can read the config entries themselves."""
_MISSING = -1
_MAX_THREADS = 1024


def _read_kernel_entry(api: WordPointer, entries: int, key: int) -> int:
    value = Api.GetKeyValue(api, (entries, key))
    return max(atoll(value), 0) if value else _MISSING


def _read_options_entry(api: WordPointer, options: int, key: int) -> int:
    value = allocate_stack(KEY_BYTES, 0)
    read_config_entry(api, options, key, value, KEY_BYTES)
    return max(atoll(get_address(value)), 0) if value[0] else _MISSING


def _find_thread_count(read_entry: Callable[[WordPointer, int, int], int], api: WordPointer, source: int) -> int:
    """Return 0 if no entry sets it."""
    thread_count = read_entry(api, source, c_string(THREADS_ENTRY))
    if thread_count != _MISSING:
        return thread_count
    key = get_address(allocate_stack(KEY_BYTES, 0))
    index = 0
    last_count = 0
    while True:
        snprintf(key, KEY_BYTES, c_string(RECORDED_KEY_FORMAT), (index,))
        thread_count = read_entry(api, source, key)
        if thread_count == _MISSING:
            return last_count
        last_count = thread_count
        index += 1


def read_registered_thread_count(api: WordPointer, options: int) -> int:
    return _find_thread_count(_read_options_entry, api, options)


def read_thread_count(context: KernelContext, info: int, registered_count: int) -> int:
    thread_count = registered_count
    entries = copy_to_stack(0)
    api = context.api
    if thread_count == READ_FROM_KERNEL and consume_status(
        context, Api.KernelInfo_GetConfigEntries(api, (info, entries))
    ):
        thread_count = _find_thread_count(_read_kernel_entry, api, entries[0])
        Api.ReleaseKeyValuePairs(api, (entries[0],))
    return min(thread_count if thread_count > 0 else count_available_cores(), _MAX_THREADS)
