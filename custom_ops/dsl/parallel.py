"""Runs tasks on the host's thread pool, each with a scratchpad of its own."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from custom_ops.dsl.ffi import create_callback, declare_table_entry
from custom_ops.dsl.memory import WORD_BYTES, Pointer, WordPointer, allocate_stack, copy_to_stack, get_address
from custom_ops.dsl.scratchpad import Allocator, bind_scratchpad, get_scratchpad_size

_STACK_SCRATCHPAD_WORDS = 2048
_call_first_entry = declare_table_entry(0, "void(word, word, word)")


class Runtime(Protocol):
    """All that a driver knows of its host. A failure is recorded, and the host reports it when the op returns."""

    thread_count: int
    plan_cache: WordPointer
    """The node's storage for `get_cached_plan`."""
    last_temporary: int
    """A marker for `free_temporaries`."""

    def free_temporaries(self, marker: int) -> None:
        """Free what was allocated since `last_temporary` had the value `marker`. No task may be running."""

    def allocate_temporary(self, byte_count: int) -> int:
        """Return the address of memory that lasts until the op returns, or 0. It is thread-safe."""

    def acquire_scratchpad(self, byte_count: int) -> tuple[int, int]:
        """Return a handle for `release_scratchpad`, and the address of memory for one task or 0."""

    def release_scratchpad(self, handle: int) -> None: ...

    def parallel_for(self, function: int, task_count: int, data: int) -> None:
        """Call the C function `function(data, task)` for each task, and wait for all of them."""

    def has_failed(self) -> bool: ...


def bind_temporary[Params, Buffers](
    runtime: Runtime, binder: Callable[[Params, Allocator], Buffers], params: Params
) -> Buffers:
    """Allocate buffers that last until the op returns. They must not be accessed if the runtime has failed."""
    return bind_scratchpad(binder, params, runtime.allocate_temporary(get_scratchpad_size(binder, params)))


class _ParallelRegion(NamedTuple):
    runtime: Runtime
    task_function: int
    params_address: int
    scratchpad_bytes: int


def _run_task(region: Pointer[_ParallelRegion], task: int) -> None:
    runtime, task_function, params_address, scratchpad_bytes = region[0]
    function_table = copy_to_stack(task_function)
    if scratchpad_bytes <= WORD_BYTES * _STACK_SCRATCHPAD_WORDS:
        _call_first_entry(function_table, (params_address, task, allocate_stack(_STACK_SCRATCHPAD_WORDS, 0)))
        return
    handle, address = runtime.acquire_scratchpad(scratchpad_bytes)
    if address:
        _call_first_entry(function_table, (params_address, task, address))
    runtime.release_scratchpad(handle)


def _run_region(region: _ParallelRegion, task_count: int) -> None:
    if region.runtime.has_failed():
        return
    pointer = copy_to_stack(region)
    if task_count == 1:
        _run_task(pointer, 0)
    elif task_count > 1:
        region.runtime.parallel_for(create_callback(_run_task, (pointer, 0)), task_count, get_address(pointer))


def parallel_kernel[Params, Buffers](
    binder: Callable[[Params, Allocator], Buffers],
) -> Callable[[Callable[[Params, int, Buffers], None]], Callable[[Runtime, Params, int], None]]:
    """Turn `function(params, task, scratchpad)` into `function(runtime, params, task_count)`, which runs all tasks."""

    def decorate_function(function: Callable[[Params, int, Buffers], None]) -> Callable[[Runtime, Params, int], None]:
        # Both call `binder` directly, because a call through `bind_scratchpad` would be compiled once more.
        def enter_task(params: Pointer[Params], task: int, address: int) -> None:
            function(params[0], task, binder(params[0], Allocator(copy_to_stack(address))))

        def run_tasks(runtime: Runtime, params: Params, task_count: int) -> None:
            pointer = copy_to_stack(params)
            allocator = Allocator(copy_to_stack(0))
            binder(params, allocator)
            task_function = create_callback(enter_task, (pointer, 0, 0))
            _run_region(
                _ParallelRegion(runtime, task_function, get_address(pointer), allocator.next_address), task_count
            )

        return run_tasks

    return decorate_function
