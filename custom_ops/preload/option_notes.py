"""Records what the host does to session options, which the C API cannot read back. Config entries survive cloning."""

from custom_ops.dsl.memory import WordPointer, c_string
from custom_ops.preload.dynamic_linker import is_any_object_loaded
from custom_ops.runtime.host_queries import add_numbered_entry, has_numbered_entry
from custom_ops.runtime.threads import RECORDED_KEY_FORMAT
from ortnorm.preload_protocol import SessionFlag

_FLAG_KEY_FORMAT = "ortnorm.session_flag.%lld"


def record_thread_count(api: WordPointer, options: int, thread_count: int) -> None:
    index = 0
    while has_numbered_entry(api, options, c_string(RECORDED_KEY_FORMAT), index):
        index += 1
    add_numbered_entry(api, options, c_string(RECORDED_KEY_FORMAT), index, thread_count)


def record_flag(api: WordPointer, options: int, flag: int) -> None:
    if not has_numbered_entry(api, options, c_string(_FLAG_KEY_FORMAT), flag):
        add_numbered_entry(api, options, c_string(_FLAG_KEY_FORMAT), flag, 1)


def read_flags(api: WordPointer, options: int) -> int:
    """Return the `SessionFlag`s.

    Providers such as CUDA can be added by functions outside the API's table, but each then loads its own library.
    """
    flags = 0
    for flag in SessionFlag.OTHER_PROVIDER.value, SessionFlag.SUPPLIES_WEIGHTS.value, SessionFlag.SAVES_MODEL.value:
        if has_numbered_entry(api, options, c_string(_FLAG_KEY_FORMAT), flag):
            flags |= flag
    if is_any_object_loaded(c_string("libonnxruntime_providers_"), c_string("libonnxruntime_providers_shared")):
        flags |= SessionFlag.OTHER_PROVIDER.value
    return flags
