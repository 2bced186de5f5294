"""The entry point of the preload library: an `OrtGetApiBase` whose API table has some functions replaced by hooks.

A process may hold several runtimes. A C function has no closure, so each of them gets hooks of its own.
"""

from typing import Annotated

import numpy as np

from custom_ops.dsl.ffi import create_indexed_callback, declare_table_entry, export_function, get_return_address
from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import (
    WORD_BYTES,
    WordPointer,
    atomic_exchange,
    c_string,
    copy_to_stack,
    get_address,
    get_static_storage,
)
from custom_ops.dsl.structs import Struct
from custom_ops.platform.libc import memcpy
from custom_ops.platform.system import LOCK_WORDS, acquire_lock, release_lock
from custom_ops.preload.dynamic_linker import find_interposed_function, find_segment, pin_object
from custom_ops.preload.option_notes import record_flag, record_thread_count
from custom_ops.preload.sessions import ModelSource, SessionRequest, create_session, warn_unoptimized
from custom_ops.runtime.c_api import API_VERSION, BASE_FUNCTIONS, FUNCTIONS
from custom_ops.runtime.host_queries import VERSION_ERROR, read_api_version
from custom_ops.runtime.tables import Api
from ortnorm.preload_protocol import SessionFlag

API_BASE_SYMBOL = "OrtGetApiBase"
_MAX_RUNTIMES = 4
_MAX_TABLE_WORDS = 2048
_INT_MASK = 0xFFFFFFFF

_SESSION_FUNCTIONS = (
    "CreateSession",
    "CreateSessionWithPrepackedWeightsContainer",
    "CreateSessionFromArray",
    "CreateSessionFromArrayWithPrepackedWeightsContainer",
)
_OPTION_FUNCTIONS = {
    "SetIntraOpNumThreads": 0,
    "SetOptimizedModelFilePath": SessionFlag.SAVES_MODEL,
    "AddInitializer": SessionFlag.SUPPLIES_WEIGHTS,
    "AddExternalInitializers": SessionFlag.SUPPLIES_WEIGHTS,
    "AddExternalInitializersFromFilesInMemory": SessionFlag.SUPPLIES_WEIGHTS,
    "SessionOptionsAppendExecutionProvider": SessionFlag.OTHER_PROVIDER,
    "SessionOptionsAppendExecutionProvider_V2": SessionFlag.OTHER_PROVIDER,
    "SessionOptionsSetEpSelectionPolicy": SessionFlag.OTHER_PROVIDER,
    "SessionOptionsSetEpSelectionPolicyDelegate": SessionFlag.OTHER_PROVIDER,
}
"""The flag that each sets. Their first argument is the options."""

_FROM_PATH, _FROM_PATH_WITH_CONTAINER, _FROM_BYTES, _FROM_BYTES_WITH_CONTAINER = range(len(_SESSION_FUNCTIONS))
_FIRST_OPTION_HOOK = len(_SESSION_FUNCTIONS)
_HOOK_INDICES = np.array([FUNCTIONS[name][0] for name in (*_SESSION_FUNCTIONS, *_OPTION_FUNCTIONS)])
_OPTION_FLAGS = np.array(list(_OPTION_FUNCTIONS.values()))
_HOOK_COUNT = len(_HOOK_INDICES)
_CALLBACK_COUNT = _MAX_RUNTIMES * _HOOK_COUNT
_GET_API = BASE_FUNCTIONS["GetApi"][0]
_GET_VERSION_STRING = BASE_FUNCTIONS["GetVersionString"][0]

_call_without_arguments = declare_table_entry(0, "word()")
_call_with_all_arguments = declare_table_entry(0, "word(word, word, word, word, word, word, word)")


class _Runtime(Struct):
    original_base: int
    """Its OrtApiBase, or 0 while the slot is unused. It is the first field, and is written last."""
    original_api: WordPointer
    base: Annotated[WordPointer, len(BASE_FUNCTIONS)]
    api: Annotated[WordPointer, _MAX_TABLE_WORDS]


_RUNTIME_WORDS = _Runtime.WORD_COUNT
_ALL_RUNTIME_WORDS = _MAX_RUNTIMES * _RUNTIME_WORDS


def _get_runtime(slot: int) -> _Runtime:
    return _Runtime(get_static_storage("ortnorm_runtimes", _ALL_RUNTIME_WORDS)[slot * _RUNTIME_WORDS :])


def _run_session_hook(runtime: _Runtime, hook: int, environment: int, arguments: tuple[int, ...]) -> int:
    if hook in (_FROM_PATH, _FROM_PATH_WITH_CONTAINER):
        source = ModelSource(arguments[0], 0, 0)
        options, container, result = arguments[1:4]
    else:
        source = ModelSource(0, arguments[0], arguments[1])
        options, container, result = arguments[2:5]
    if hook in (_FROM_PATH, _FROM_BYTES):  # These have no container, so `result` is one argument earlier.
        container, result = 0, container
    version = Api.GetVersionString(WordPointer(runtime.original_base), ())
    request = SessionRequest(runtime.original_api, version, environment, options, container, result)
    return create_session(request, source)


def _run_hook(index: int, first: int, a: int, b: int, c: int, d: int, e: int, f: int) -> int:
    """All hooks have the longest signature. The calling conventions let them read arguments that were not passed."""
    arguments = a, b, c, d, e, f
    slot, hook = divmod(index, _HOOK_COUNT)
    runtime = _get_runtime(slot)
    if hook < _FIRST_OPTION_HOOK:
        return _run_session_hook(runtime, hook, first, arguments)
    status = _call_with_all_arguments(runtime.original_api[_HOOK_INDICES[hook] :], (first, *arguments))
    flag = _OPTION_FLAGS[hook - _FIRST_OPTION_HOOK]
    if not status and flag:
        record_flag(runtime.original_api, first, flag)
    elif not status:
        record_thread_count(runtime.original_api, first, arguments[0] & _INT_MASK)
    return status


def _get_api(slot: int, version: int) -> int:
    runtime = _get_runtime(slot)
    api = Api.GetApi(WordPointer(runtime.original_base), (version,))
    return get_address(runtime.api) if api == get_address(runtime.original_api) else api


def _install_hooks(slot: int, original_base: WordPointer) -> None:
    """The table's length depends on the runtime's version, so the copy extends to the end of the table's segment."""
    runtime = _get_runtime(slot)
    api = Api.GetApi(original_base, (API_VERSION,))
    pin_object(api)
    memcpy(get_address(runtime.api), api, min(find_segment(api).end - api, _MAX_TABLE_WORDS * WORD_BYTES))
    for hook in range(_HOOK_COUNT):
        index = slot * _HOOK_COUNT + hook
        callback = create_indexed_callback(_run_hook, (0, 0, 0, 0, 0, 0, 0), _CALLBACK_COUNT, index)
        runtime.api[_HOOK_INDICES[hook]] = callback
    runtime.original_api = WordPointer(api)
    runtime.base[_GET_API] = create_indexed_callback(_get_api, (0,), _MAX_RUNTIMES, slot)
    runtime.base[_GET_VERSION_STRING] = original_base[_GET_VERSION_STRING]
    atomic_exchange(WordPointer(get_address(runtime)), get_address(original_base))


def _interpose_runtime(original_base: int) -> int:
    """Return the OrtApiBase for the host to use."""
    lock = get_static_storage("ortnorm_runtimes_lock", LOCK_WORDS)
    for slot in range(_MAX_RUNTIMES):
        runtime = _get_runtime(slot)
        if not runtime.original_base:
            acquire_lock(lock)
            if not runtime.original_base:
                _install_hooks(slot, WordPointer(original_base))
            release_lock(lock)
        if runtime.original_base == original_base:
            return get_address(runtime.base)
    return original_base


@always_inline
def _get_api_base() -> int:
    caller = get_return_address()
    function = find_interposed_function(caller, c_string(API_BASE_SYMBOL))
    if not function:
        return 0
    base = _call_without_arguments(copy_to_stack(function), ())
    if find_segment(caller).object_path == find_segment(function).object_path:
        return base  # The runtime itself is calling.
    if read_api_version(WordPointer(base)) >= API_VERSION:
        return _interpose_runtime(base)
    if not atomic_exchange(get_static_storage("ortnorm_has_warned", 1), 1):
        warn_unoptimized(c_string(VERSION_ERROR))
    return base


def export_preload_functions(address: int) -> None:
    export_function(_get_api_base, (), API_BASE_SYMBOL)
