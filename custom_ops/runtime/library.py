"""The entry point of the host code, which registers the ops. It is compiled once for each platform."""

from typing import Annotated

from custom_ops.dsl.ffi import create_callback, export_function, to_c_int
from custom_ops.dsl.memory import WORD_BYTES, WordPointer, c_string, copy_to_stack, get_address, get_static_storage
from custom_ops.dsl.structs import Struct
from custom_ops.platform.libc import calloc
from custom_ops.platform.system import pin_library
from custom_ops.runtime.c_api import API_VERSION, KERNEL_CONFIG_VERSION
from custom_ops.runtime.context import ACQUIRE_SCRATCHPAD_SYMBOL, RELEASE_SCRATCHPAD_SYMBOL, KernelContext
from custom_ops.runtime.host_queries import VERSION_ERROR, read_api_version
from custom_ops.runtime.lifecycle import CustomOp, create_kernel, destroy_kernel, run_kernel
from custom_ops.runtime.locking import acquire_global_lock, install_fork_handlers, release_global_lock
from custom_ops.runtime.registration import add_domain_once
from custom_ops.runtime.scratchpad_pool import acquire_scratchpad, release_scratchpad
from custom_ops.runtime.tables import INPUTS, KERNEL_COUNT, KERNELS, Api, Constant, CustomOpField, get_string
from custom_ops.runtime.threads import READ_FROM_KERNEL, read_registered_thread_count
from ortnorm.schemas.schema import DOMAIN, OPSET_VERSION

REGISTER_SYMBOL = "RegisterCustomOps"
_OP_WORDS = CustomOp.WORD_COUNT


class _Domain(Struct):
    """An OrtCustomOpDomain with its ops. It is never freed, and serves all sessions that have the same key."""

    next: int
    """It is the first field, so that the list's head is a domain too."""
    api: WordPointer
    """A process may hold several runtimes."""
    thread_count: int
    handle: int
    ops: Annotated[WordPointer, KERNEL_COUNT * _OP_WORDS]


_DOMAIN_WORDS = _Domain.WORD_COUNT

# ruff: disable[E731]
_get_name = lambda op: get_string(KERNELS[CustomOp(op).kernel_index].name)
_get_provider = lambda op: c_string("CPUExecutionProvider")
_get_input_count = lambda op: KERNELS[CustomOp(op).kernel_index].input_count
_get_output_count = lambda op: KERNELS[CustomOp(op).kernel_index].output_count
_get_input_type = lambda op, index: to_c_int(INPUTS[KERNELS[CustomOp(op).kernel_index].first_input + index].dtype)
_get_output_type = lambda op, index: to_c_int(KERNELS[CustomOp(op).kernel_index].output_dtype)
_get_output_characteristic = lambda op, index: to_c_int(Constant.INPUT_OUTPUT_REQUIRED)
_get_memory_type = lambda op, index: to_c_int(Constant.OrtMemTypeDefault)
_get_version = lambda op: to_c_int(OPSET_VERSION)
# ruff: enable[E731]


def _get_input_characteristic(op: WordPointer, index: int) -> int:
    return to_c_int(Constant.INPUT_OUTPUT_OPTIONAL if index else Constant.INPUT_OUTPUT_REQUIRED)


def _create_handle(api: WordPointer, ops: WordPointer, thread_count: int) -> int:
    """Return an OrtCustomOpDomain, or 0."""
    domain = copy_to_stack(0)
    status = Api.CreateCustomOpDomain(api, (c_string(DOMAIN), domain))
    for kernel_index in range(KERNEL_COUNT):
        op = ops[kernel_index * _OP_WORDS :]
        CustomOp(op).kernel_index = kernel_index
        CustomOp(op).thread_count = thread_count
        op[CustomOpField.version] = API_VERSION
        op[CustomOpField.GetName] = create_callback(_get_name, (op,))
        op[CustomOpField.GetExecutionProviderType] = create_callback(_get_provider, (op,))
        op[CustomOpField.GetInputType] = create_callback(_get_input_type, (op, 0))
        op[CustomOpField.GetInputTypeCount] = create_callback(_get_input_count, (op,))
        op[CustomOpField.GetOutputType] = create_callback(_get_output_type, (op, 0))
        op[CustomOpField.GetOutputTypeCount] = create_callback(_get_output_count, (op,))
        op[CustomOpField.GetInputCharacteristic] = create_callback(_get_input_characteristic, (op, 0))
        op[CustomOpField.GetOutputCharacteristic] = create_callback(_get_output_characteristic, (op, 0))
        op[CustomOpField.GetInputMemoryType] = create_callback(_get_memory_type, (op, 0))
        op[CustomOpField.GetStartVersion] = op[CustomOpField.GetEndVersion] = create_callback(_get_version, (op,))
        op[CustomOpField.CreateKernelV2] = create_callback(create_kernel, (CustomOp(op), api, 0, op))
        op[CustomOpField.KernelComputeV2] = create_callback(run_kernel, (op, 0))
        op[CustomOpField.KernelDestroy] = create_callback(destroy_kernel, (KernelContext(0),))
        status = status or Api.CustomOpDomain_Add(api, (domain[0], op))
    return 0 if status else domain[0]


def _find_or_create_domain(api: WordPointer, thread_count: int) -> int:
    """Return an OrtCustomOpDomain, or 0. The caller holds the global lock."""
    head = _Domain(get_static_storage("ortnorm_domains", 1))
    domain = _Domain(head.next)
    while get_address(domain):
        if get_address(domain.api) == get_address(api) and domain.thread_count == thread_count:
            return domain.handle
        domain = _Domain(domain.next)
    domain = _Domain(calloc(_DOMAIN_WORDS, WORD_BYTES))
    if not get_address(domain):
        return 0
    pin_library(WordPointer(get_address(head)))
    domain.api = api
    domain.thread_count = thread_count
    domain.handle = _create_handle(api, domain.ops, thread_count)
    domain.next = head.next
    head.next = get_address(domain)
    return domain.handle


def _register_custom_ops(options: int, api_base: WordPointer) -> int:
    version = read_api_version(api_base)
    api = WordPointer(Api.GetApi(api_base, (min(version, API_VERSION),)))
    if version < API_VERSION:
        return Api.CreateStatus(api, (Constant.ORT_INVALID_ARGUMENT, c_string(VERSION_ERROR)))
    thread_count = READ_FROM_KERNEL if version >= KERNEL_CONFIG_VERSION else read_registered_thread_count(api, options)
    install_fork_handlers()
    acquire_global_lock()
    domain = _find_or_create_domain(api, thread_count)
    release_global_lock()
    if not domain:
        message = c_string("ortnorm: could not create the op domain")
        return Api.CreateStatus(api, (Constant.ORT_INVALID_ARGUMENT, message))
    return add_domain_once(api, version, options, domain)


def export_host_functions(address: int) -> None:
    export_function(_register_custom_ops, (0, WordPointer(address)), REGISTER_SYMBOL)
    export_function(acquire_scratchpad, (0, WordPointer(address)), ACQUIRE_SCRATCHPAD_SYMBOL)
    export_function(release_scratchpad, (0,), RELEASE_SCRATCHPAD_SYMBOL)
