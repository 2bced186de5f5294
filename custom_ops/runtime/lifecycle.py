"""The callbacks with which ONNX Runtime creates a kernel for a node, runs it, and destroys it.

A kernel is a `KernelContext` that is followed by its plan cache.
"""

from typing import Annotated

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.jit import create_switch
from custom_ops.dsl.memory import WORD_BYTES, WordPointer, allocate_stack, c_string, copy_to_stack, get_address
from custom_ops.dsl.plan_cache import PLAN_CACHE_WORDS
from custom_ops.dsl.structs import Struct
from custom_ops.platform.cpu import detect_isa_index, has_fast_int16
from custom_ops.platform.libc import calloc, free, getenv
from custom_ops.platform.system import release_file_pages
from custom_ops.platform.targets import get_target
from custom_ops.runtime.c_api import CUSTOM_OP_WORDS
from custom_ops.runtime.context import (
    KERNEL_ENTRY_SYMBOL,
    PREPACKED_SLOT_COUNT,
    PREPACKED_WEIGHTS,
    KernelContext,
    Stage,
    finalize_call,
    get_input,
)
from custom_ops.runtime.node_reader import find_string, read_attributes, read_constant_inputs, read_inputs
from custom_ops.runtime.prepacked_cache import deduplicate_prepacked, release_prepacked
from custom_ops.runtime.scratchpad_pool import free_unused_scratchpads
from custom_ops.runtime.tables import DTYPE_BYTES, KERNELS, Api, Constant, join_c_strings
from custom_ops.runtime.threads import read_thread_count

_CONTEXT_WORDS = KernelContext.WORD_COUNT

_isa_names = [instruction_set.name for instruction_set in get_target().architecture.instruction_sets]
_ISA_NAMES = join_c_strings(_isa_names)
_dispatch_isa = create_switch([declare_external(f"{KERNEL_ENTRY_SYMBOL}_{name}", "void(word)") for name in _isa_names])


class CustomOp(Struct):
    fields: Annotated[WordPointer, CUSTOM_OP_WORDS]
    """Those of OrtCustomOp."""
    kernel_index: int
    thread_count: int
    """The one that the options had when the op was registered, or READ_FROM_KERNEL."""


def _run_stage(context: KernelContext) -> None:
    if not context.has_failed():
        _dispatch_isa(context.isa_index, (context,))


def _prepack_constants(context: KernelContext) -> None:
    """This precedes the first run, so that processes which are forked from a loaded session share the result."""
    context.stage = Stage.prepack_constants
    _run_stage(context)
    for slot in range(PREPACKED_SLOT_COUNT):
        if context.prepacked[slot]:
            context.prepacked[slot] = deduplicate_prepacked(context.prepacked[slot])
    for index in range(KERNELS[context.kernel_index].input_count if context.prepacked[PREPACKED_WEIGHTS] else 0):
        tensor = get_input(context, index)
        release_file_pages(get_address(tensor.data), tensor.size * DTYPE_BYTES[tensor.dtype])


def run_kernel(kernel: WordPointer, ort_context: int) -> int:
    words = allocate_stack(_CONTEXT_WORDS, 0)  # Threads may run the kernel concurrently, so each run has its own copy.
    for index in range(_CONTEXT_WORDS):
        words[index] = kernel[index]
    context = KernelContext(words)
    context.ort_context = ort_context
    read_inputs(context)
    _run_stage(context)
    return finalize_call(context)


def destroy_kernel(context: KernelContext) -> None:
    if get_address(context):
        Api.ReleaseAllocator(context.api, (context.allocator,))
        for slot in range(PREPACKED_SLOT_COUNT):
            if context.prepacked[slot]:
                release_prepacked(context.prepacked[slot])
        free_unused_scratchpads()
        free(get_address(context))


def _select_isa(context: KernelContext) -> None:
    context.isa_index = detect_isa_index()
    requested_name = getenv(c_string("ORTNORM_ISA"))
    if requested_name:
        context.isa_index = min(context.isa_index, find_string(c_string(_ISA_NAMES), requested_name))
    context.has_fast_int16 = has_fast_int16(context.isa_index)
    if context.isa_index < 0:
        context.report_error(c_string("ORTNORM_ISA=%.20s is no instruction set of this library"), (requested_name,))


def create_kernel(custom_op: CustomOp, api: WordPointer, info: int, result: WordPointer) -> int:
    result[0] = 0
    context = KernelContext(calloc(_CONTEXT_WORDS + PLAN_CACHE_WORDS, WORD_BYTES))
    if not get_address(context):
        return Api.CreateStatus(api, (Constant.ORT_INVALID_ARGUMENT, c_string("ortnorm: out of memory")))
    context.api = api
    context.kernel_index = custom_op.kernel_index
    context.plan_cache = WordPointer(get_address(context))[_CONTEXT_WORDS:]
    context.thread_count = 1  # ONNX Runtime provides threads only during a run.
    _select_isa(context)
    allocator = copy_to_stack(0)
    context.record_status(Api.KernelInfoGetAllocator(api, (info, Constant.OrtMemTypeDefault, allocator)))
    context.allocator = allocator[0]
    read_attributes(context, info)
    read_constant_inputs(context, info)

    _prepack_constants(context)
    context.stage = Stage.compute_outputs
    context.thread_count = read_thread_count(context, info, custom_op.thread_count)
    status = finalize_call(context)
    if status:
        destroy_kernel(context)
    else:
        result[0] = get_address(context)
    return status
