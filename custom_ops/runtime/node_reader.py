"""Fills a `Node` through the C API."""

from custom_ops.dsl.memory import (
    FLOAT_BYTES,
    DoublePointer,
    Float16Pointer,
    FloatPointer,
    WordPointer,
    allocate_stack,
    c_string,
    copy_to_stack,
    get_address,
)
from custom_ops.platform.libc import strcmp, strlen
from custom_ops.runtime.context import KernelContext, consume_status, get_input
from custom_ops.runtime.node import Tensor
from custom_ops.runtime.tables import (
    ATTRIBUTES,
    DEFAULT_NODES,
    FLOAT_ATTRIBUTE,
    INPUTS,
    INTEGER_ATTRIBUTE,
    KERNELS,
    Api,
    get_string,
)
from ortnorm.schemas.schema import MAX_RANK, SCHEMA_VERSION_ATTRIBUTE, UNVERSIONED

_MAX_STRING_BYTES = 64


def find_string(strings: int, string: int) -> int:
    """Return the index of a C string in a list from `join_c_strings`, or -1."""
    index = 0
    while strlen(strings):
        if strcmp(strings, string) == 0:
            return index
        strings += strlen(strings) + 1
        index += 1
    return -1


def _has_attribute(context: KernelContext, info: int, name: int) -> bool:
    """The C API gives the same error for a missing attribute and for one of another type, so try every type."""
    api = context.api
    result = copy_to_stack(0)
    return (
        consume_status(context, Api.KernelInfoGetAttribute_float(api, (info, name, result)))
        or consume_status(context, Api.KernelInfoGetAttribute_int64(api, (info, name, result)))
        or consume_status(context, Api.KernelInfoGetAttribute_string(api, (info, name, 0, result)))
        or consume_status(context, Api.KernelInfoGetAttributeArray_float(api, (info, name, 0, result)))
        or consume_status(context, Api.KernelInfoGetAttributeArray_int64(api, (info, name, 0, result)))
    )


def _read_attribute(context: KernelContext, info: int, index: int) -> None:
    attribute = ATTRIBUTES[index]
    name = get_string(attribute.name)
    requirement = get_string(attribute.requirement)
    field = WordPointer(get_address(context.node))[attribute.offset :]
    buffer = allocate_stack(_MAX_STRING_BYTES, 0)
    is_valid = False
    if attribute.kind == FLOAT_ATTRIBUTE:
        if consume_status(context, Api.KernelInfoGetAttribute_float(context.api, (info, name, buffer))):
            DoublePointer(field)[0] = FloatPointer(buffer)[0]
            is_valid = attribute.minimum <= DoublePointer(field)[0] <= attribute.maximum
    elif attribute.kind == INTEGER_ATTRIBUTE:
        if consume_status(context, Api.KernelInfoGetAttribute_int64(context.api, (info, name, field))):
            if not attribute.minimum <= field[0] <= attribute.maximum:
                context.report_error(c_string("attribute %s must be %s, not %lld"), (name, requirement, field[0]))
            return
    else:
        capacity = copy_to_stack(_MAX_STRING_BYTES)
        if consume_status(context, Api.KernelInfoGetAttribute_string(context.api, (info, name, buffer, capacity))):
            field[0] = find_string(get_string(attribute.choices), get_address(buffer))
            is_valid = field[0] >= 0
    if not is_valid and _has_attribute(context, info, name):
        context.report_error(c_string("attribute %s must be %s"), (name, requirement))


def _validate_schema_version(context: KernelContext, info: int) -> None:
    kernel = KERNELS[context.kernel_index]
    name = c_string(SCHEMA_VERSION_ATTRIBUTE)
    version = copy_to_stack(UNVERSIONED)
    consume_status(context, Api.KernelInfoGetAttribute_int64(context.api, (info, name, version)))
    if version[0] < kernel.min_version:
        context.report_error(c_string("attribute %s must be at least %lld"), (name, kernel.min_version))
    if version[0] > kernel.max_version:
        template = c_string("%s is %lld, but this library supports up to %lld; upgrade ortnorm")
        context.report_error(template, (name, version[0], kernel.max_version))


def read_attributes(context: KernelContext, info: int) -> None:
    kernel = KERNELS[context.kernel_index]
    _validate_schema_version(context, info)
    for index in range(DEFAULT_NODES.shape[1]):
        WordPointer(get_address(context.node))[index] = DEFAULT_NODES[kernel.op_index, index]
    for index in range(kernel.first_attribute, kernel.first_attribute + kernel.attribute_count):
        _read_attribute(context, info, index)


def _read_shape(context: KernelContext, tensor: Tensor, value: int) -> None:
    shape = copy_to_stack(0)
    context.record_status(Api.GetTensorTypeAndShape(context.api, (value, shape)))
    if not shape[0]:
        return
    rank = copy_to_stack(0)
    Api.GetDimensionsCount(context.api, (shape[0], rank))
    tensor.rank = min(rank[0], MAX_RANK)
    Api.GetDimensions(context.api, (shape[0], tensor.dims, tensor.rank))
    Api.ReleaseTensorTypeAndShapeInfo(context.api, (shape[0],))
    if rank[0] > MAX_RANK:
        context.report_error(c_string("%s has rank %lld, but the maximum is %lld"), (tensor.name, rank[0], MAX_RANK))
    tensor.size = 1
    for axis in range(tensor.rank):
        tensor.size *= tensor.dims[axis]


def _read_tensor(context: KernelContext, tensor: Tensor, value: int) -> None:
    if not tensor.is_constant:  # A constant's shape was read when the kernel was created.
        _read_shape(context, tensor, value)
    data = copy_to_stack(0)
    context.record_status(Api.GetTensorMutableData(context.api, (value, data)))
    if not tensor.is_converted:
        tensor.data = FloatPointer(data[0])
        return
    tensor.data = FloatPointer(context.allocate_temporary(FLOAT_BYTES * tensor.size))
    if not context.has_failed():
        for index in range(tensor.size):
            tensor.data[index] = Float16Pointer(data[0])[index]


def read_constant_inputs(context: KernelContext, info: int) -> None:
    """An input that is left out counts as an empty constant."""
    kernel = KERNELS[context.kernel_index]
    node_input_count = copy_to_stack(0)
    context.record_status(Api.KernelInfo_GetInputCount(context.api, (info, node_input_count)))
    for index in range(kernel.input_count):
        declaration = INPUTS[kernel.first_input + index]
        tensor = get_input(context, index)
        tensor.name = get_string(declaration.name)
        tensor.dtype = declaration.dtype
        tensor.is_converted = declaration.is_converted

        name_bytes = copy_to_stack(0)
        if index < node_input_count[0]:
            context.record_status(Api.KernelInfo_GetInputName(context.api, (info, index, 0, name_bytes)))
        is_present = name_bytes[0] > 1  # It counts the terminator.
        is_constant = copy_to_stack(0)
        value = copy_to_stack(0)
        if is_present:
            context.record_status(Api.KernelInfoGetConstantInput_tensor(context.api, (info, index, is_constant, value)))
        if is_constant[0]:
            _read_tensor(context, tensor, value[0])
        tensor.is_constant = not is_present or is_constant[0] != 0


def read_inputs(context: KernelContext) -> None:
    for index in range(KERNELS[context.kernel_index].input_count):
        tensor = get_input(context, index)
        value = copy_to_stack(0)
        if tensor.size or not tensor.is_constant:
            context.record_status(Api.KernelContext_GetInput(context.api, (context.ort_context, index, value)))
        if value[0]:
            _read_tensor(context, tensor, value[0])
