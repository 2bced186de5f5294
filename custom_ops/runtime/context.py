"""One call of an op kernel: its node, outputs, memory, threads and errors."""

from enum import IntEnum
from typing import Annotated

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.memory import (
    CACHE_LINE_BYTES,
    FloatPointer,
    Pointer,
    WordPointer,
    allocate_stack,
    atomic_exchange,
    c_string,
    copy_to_stack,
    get_address,
)
from custom_ops.dsl.structs import Struct
from custom_ops.platform.libc import calloc, memcpy, snprintf
from custom_ops.runtime.node import Node, Tensor
from custom_ops.runtime.tables import DTYPE_BYTES, INPUTS, KERNELS, Api, Constant, get_string
from ortnorm.planning.arithmetic import align_up

KERNEL_ENTRY_SYMBOL = "ortnorm_run_stage"
ACQUIRE_SCRATCHPAD_SYMBOL = "ortnorm_acquire_scratchpad"
RELEASE_SCRATCHPAD_SYMBOL = "ortnorm_release_scratchpad"
_MESSAGE_BYTES = 512

PREPACKED_SLOT_COUNT = 2
PREPACKED_WEIGHTS, PREPACKED_TABLES = range(PREPACKED_SLOT_COUNT)
"""Each slot is deduplicated separately, so that nodes which differ only in their bias share their packed weights."""

# The pool is global state and depends on the operating system, so the host code defines these.
_acquire_scratchpad = declare_external(ACQUIRE_SCRATCHPAD_SYMBOL, "word(word, word)")
_release_scratchpad = declare_external(RELEASE_SCRATCHPAD_SYMBOL, "void(word)")


class Stage(IntEnum):
    """An op kernel has a function for each stage. Only `compute_outputs` is required."""

    prepack_constants = 0
    """When the kernel is created. Only the constant inputs are known, and there is one thread."""
    compute_outputs = 1


class PrepackedHeader(Struct):
    """It is stored one cache line before the prepacked data."""

    next: int
    """The next header in its hash bucket. It is the first field, so that the bucket's head is a header too."""
    allocation: int
    byte_count: int
    reference_count: int


class KernelContext(Struct):
    """It implements the drivers' `Runtime`. The first failure is kept, so an op kernel need not return after each."""

    api: WordPointer
    kernel_index: int
    allocator: int
    isa_index: int
    has_fast_int16: bool
    thread_count: int
    plan_cache: WordPointer
    stage: Stage
    prepacked: Annotated[WordPointer, PREPACKED_SLOT_COUNT]
    """For each slot, the address that `allocate_prepacked` returned, or 0."""
    ort_context: int
    status: int
    out_of_memory: bool
    last_temporary: int
    """The head of a linked list. Each temporary starts with the address of the previous one."""
    staging_buffer: int
    """It replaces an output that shares memory with an input."""
    staged_output: int
    staged_bytes: int
    node: Node

    def has_failed(self) -> bool:
        return self.status != 0 or self.out_of_memory

    def record_status(self, status: int) -> None:
        """Take ownership of the OrtStatus that a C API function returned."""
        if self.status:
            consume_status(self, status)
        else:
            self.status = status

    def report_error(self, template: int, values: tuple[int, ...] = (0,)) -> None:
        """Fail with the op's name, followed by the printf `template`."""
        message = get_address(allocate_stack(_MESSAGE_BYTES, 0))
        length = snprintf(message, _MESSAGE_BYTES, c_string("%s: "), (get_string(KERNELS[self.kernel_index].name),))
        snprintf(message + length, _MESSAGE_BYTES - length, template, values)
        self.record_status(Api.CreateStatus(self.api, (Constant.ORT_INVALID_ARGUMENT, message)))

    def allocate_temporary(self, byte_count: int) -> int:
        """Allocate from the session's arena."""
        block = copy_to_stack(0)
        status = Api.AllocatorAlloc(self.api, (self.allocator, CACHE_LINE_BYTES + byte_count, block))
        if not consume_status(self, status) or not block[0]:
            self.out_of_memory = True
            return 0
        WordPointer(block[0])[0] = atomic_exchange(WordPointer(get_address(self))[_LAST_TEMPORARY:], block[0])
        return block[0] + CACHE_LINE_BYTES

    def free_temporaries(self, marker: int) -> None:
        while self.last_temporary != marker:
            block = self.last_temporary
            self.last_temporary = WordPointer(block)[0]
            consume_status(self, Api.AllocatorFree(self.api, (self.allocator, block)))

    def allocate_prepacked(self, slot: int, byte_count: int) -> int:
        """Set and return `prepacked[slot]`: memory that lasts as long as the kernel, or 0 on failure.

        It is zero-initialized, so that padding compares equal when it is deduplicated.
        """
        if self.has_failed():
            return 0
        allocation = calloc(1, byte_count + 3 * CACHE_LINE_BYTES)
        if allocation:
            header = PrepackedHeader(align_up(allocation, CACHE_LINE_BYTES))
            header.allocation = allocation
            header.byte_count = byte_count
            self.prepacked[slot] = get_address(header) + CACHE_LINE_BYTES
        self.out_of_memory = not allocation
        return self.prepacked[slot]

    def acquire_scratchpad(self, byte_count: int) -> tuple[int, int]:
        handle = copy_to_stack(0)
        address = _acquire_scratchpad(byte_count, handle)
        if not address:
            self.out_of_memory = True
        return handle[0], address

    def release_scratchpad(self, handle: int) -> None:
        _release_scratchpad(handle)

    def parallel_for(self, function: int, task_count: int, data: int) -> None:
        self.record_status(Api.KernelContext_ParallelFor(self.api, (self.ort_context, function, task_count, 0, data)))

    def allocate_output(self, index: int, dims: Pointer[int], rank: int) -> FloatPointer:
        """The result is invalid if the call has failed. Only output 0 may be written before all inputs are read."""
        value = copy_to_stack(0)
        data = copy_to_stack(0)
        if not self.has_failed():
            self.record_status(Api.KernelContext_GetOutput(self.api, (self.ort_context, index, dims, rank, value)))
            if value[0]:
                self.record_status(Api.GetTensorMutableData(self.api, (value[0], data)))
            else:
                self.report_error(c_string("output %lld is missing"), (index,))
        byte_count = DTYPE_BYTES[KERNELS[self.kernel_index].output_dtype]
        for axis in range(rank):
            byte_count *= dims[axis]
        if index or self.has_failed() or not overlaps_input(self, data[0], data[0] + byte_count):
            return FloatPointer(data[0])
        self.staging_buffer = self.allocate_temporary(byte_count)
        self.staged_output = data[0]
        self.staged_bytes = byte_count
        return FloatPointer(self.staging_buffer)


_LAST_TEMPORARY = KernelContext.FIELDS["last_temporary"].offset


def consume_status(context: KernelContext, status: int) -> bool:
    """Release an OrtStatus, and return whether it meant success."""
    if status:
        Api.ReleaseStatus(context.api, (status,))
    return status == 0


def get_input(context: KernelContext, index: int) -> Tensor:
    offset = INPUTS[KERNELS[context.kernel_index].first_input + index].offset
    return Tensor(WordPointer(get_address(context.node))[offset:])


def overlaps_input(context: KernelContext, start: int, end: int) -> bool:
    for index in range(KERNELS[context.kernel_index].input_count):
        tensor = get_input(context, index)
        address = get_address(tensor.data)
        if address < end and start < address + tensor.size * DTYPE_BYTES[tensor.dtype]:
            return True
    return False


def finalize_call(context: KernelContext) -> int:
    """Copy the staging buffer to the output, and free the temporaries. Return an OrtStatus, or 0."""
    if context.out_of_memory:
        context.report_error(c_string("out of memory"))
    if context.staging_buffer and not context.status:
        memcpy(context.staged_output, context.staging_buffer, context.staged_bytes)
    context.free_temporaries(0)
    return context.status
