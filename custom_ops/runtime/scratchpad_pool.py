"""The tasks' scratchpads, shared by all sessions.

A thread gets the scratchpad that it used last, which is still in its caches. Memory from the session's arena is just as
likely to be in another core's cache, which costs a model up to a sixth of its speed. The pool has no more slots in use
than there have been concurrent tasks.
"""

from custom_ops.dsl.memory import (
    CACHE_LINE_BYTES,
    WORD_BYTES,
    WordPointer,
    atomic_exchange,
    get_address,
    get_static_storage,
)
from custom_ops.dsl.structs import Struct
from custom_ops.platform.libc import free, malloc
from custom_ops.platform.system import get_thread_id
from ortnorm.planning.arithmetic import align_up

_SLOT_COUNT = 1024
_SLOT_WORDS = CACHE_LINE_BYTES // WORD_BYTES
_POOL_WORDS = (_SLOT_COUNT + 1) * _SLOT_WORDS  # An unused slot ends the searches.
_MAX_RETAINED_BYTES = 1 << 25
_MAX_EXACT_BYTES = 1 << 20
_MIN_LARGE_BYTES = 1 << 24
"""Growing in small steps would leave the earlier allocations resident, but untouched pages cost nothing."""


class _Slot(Struct):
    is_locked: int
    """It is the first field, and guards the others."""
    thread_id: int
    """The thread that used the slot last, or 0."""
    allocation: int
    byte_count: int


def _get_slot(index: int) -> _Slot:
    return _Slot(get_static_storage("ortnorm_scratchpads", _POOL_WORDS)[index * _SLOT_WORDS :])


def _try_lock(slot: _Slot) -> bool:
    return atomic_exchange(WordPointer(get_address(slot)), 1) == 0


def _free_allocation(slot: _Slot) -> None:
    free(slot.allocation)
    slot.allocation = slot.byte_count = 0


def _find_previous_slot(thread_id: int) -> int:
    """Return the index of the slot that this thread used last, or 0."""
    index = 0
    while _get_slot(index).thread_id:
        if _get_slot(index).thread_id == thread_id:
            return index
        index += 1
    return 0


def acquire_scratchpad(byte_count: int, handle: WordPointer) -> int:
    """Return the address, or 0 if there is no memory. In both cases, pass `handle[0]` to `release_scratchpad`."""
    thread_id = get_thread_id()
    index = _find_previous_slot(thread_id)
    while not _try_lock(_get_slot(index)):
        index = (index + 1) % _SLOT_COUNT
    slot = _get_slot(index)
    slot.thread_id = thread_id
    if slot.byte_count < byte_count:
        _free_allocation(slot)
        if byte_count > _MAX_EXACT_BYTES:
            byte_count = max(byte_count, _MIN_LARGE_BYTES)
        slot.allocation = malloc(byte_count + CACHE_LINE_BYTES)
        slot.byte_count = byte_count if slot.allocation else 0
    handle[0] = get_address(slot)
    return align_up(slot.allocation, CACHE_LINE_BYTES)


def release_scratchpad(handle: int) -> None:
    if _Slot(handle).byte_count > _MAX_RETAINED_BYTES:
        _free_allocation(_Slot(handle))
    atomic_exchange(WordPointer(handle), 0)


def free_unused_scratchpads() -> None:
    index = 0
    while _get_slot(index).thread_id:
        slot = _get_slot(index)
        if _try_lock(slot):
            _free_allocation(slot)
            release_scratchpad(get_address(slot))
        index += 1
