"""Caches a node's last plan, because planning is slow and most nodes see the same shapes again."""

from collections.abc import Callable
from typing import Any

from numba.core.registry import cpu_target

from custom_ops.dsl.jit import Emitter, intrinsic
from custom_ops.dsl.memory import (
    Pointer,
    PointerType,
    WordPointer,
    atomic_exchange,
    create_pointer,
    emit_pointer_cast,
    get_address,
)

PLAN_CACHE_WORDS = 512
"""The size of a cache, which must be zero-initialized."""
_LOCK, _ENTRY_END, _KEY = range(3)
"""The end address of a valid entry also tells the types of plan apart."""


def _infer_result_pointer(address: Any, function: Any, argument: Any) -> PointerType:
    return PointerType(function.get_call_type(cpu_target.typing_context, [argument], {}).return_type)


@intrinsic(_infer_result_pointer)
def _create_plan_pointer[Key, Plan](
    emitter: Emitter, address: int, create_plan: Callable[[Key], Plan], key: Key
) -> Pointer[Plan]:
    return emit_pointer_cast(emitter, address)


def get_cached_plan[Key, Plan](cache: WordPointer, create_plan: Callable[[Key], Plan], key: Key) -> Plan:
    """Return `create_plan(key)`. Of several concurrent calls, only one uses the cache."""
    cached_key = create_pointer(get_address(cache[_KEY:]), key)
    cached_plan = _create_plan_pointer(get_address(cached_key[1:]), create_plan, key)
    entry_end = get_address(cached_plan[1:])
    is_too_large = entry_end > get_address(cache[PLAN_CACHE_WORDS:])
    if is_too_large or atomic_exchange(cache[_LOCK:], 1):
        return create_plan(key)
    if not (cache[_ENTRY_END] == entry_end and cached_key[0] == key):
        cached_key[0] = key
        cached_plan[0] = create_plan(key)
        cache[_ENTRY_END] = entry_end
    plan = cached_plan[0]
    atomic_exchange(cache[_LOCK:], 0)
    return plan
