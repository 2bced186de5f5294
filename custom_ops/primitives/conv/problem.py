"""A convolution to compute, with its prologue and its epilogue resolved to coefficient tables. Channels come last."""

from typing import NamedTuple

from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View3D, View4D, get_address
from custom_ops.microkernels.epilogue import PostOps
from custom_ops.primitives.padding import Padding
from ortnorm.planning.arithmetic import Triple
from ortnorm.planning.geometry import ConvDescriptor
from ortnorm.schemas.activations import Activation


class InputTensor(NamedTuple):
    """One of the tensors whose concatenation along the channels is the input."""

    data: FloatPointer
    first_channel: int
    channels: int


class ConvInput(NamedTuple):
    tensors: Pointer[InputTensor]
    channels: int
    plane_stride: int
    """The stride of the channels if the input is planar, and otherwise 0."""
    tables: View3D
    """A coefficient table for each sample."""
    period: int
    activation: Activation
    is_identity: bool
    """Whether `tables` and `activation` change nothing."""
    padding: Padding


class ConvOutput(NamedTuple):
    data: FloatPointer
    residual: FloatPointer
    addend: FloatPointer
    """Null if there is none."""
    shape: Triple
    channels: int
    plane_stride: int
    table: Matrix
    """The coefficient table of the epilogue. Its shift is the bias."""
    period: int
    post_ops: PostOps


class ConvProblem(NamedTuple):
    batch_size: int
    input: ConvInput
    descriptor: ConvDescriptor
    packed_weights: View4D
    """Indexed by panel, tap and input channel."""
    tap_strides: tuple[int, int]
    """The strides of the kernel's depth and height along the tap axis of `packed_weights`."""
    output: ConvOutput


def is_plain_input(conv_input: ConvInput) -> bool:
    """Return whether the input is one channels-last tensor, whose values the prologue does not change."""
    is_one_tensor = conv_input.tensors[0].channels == conv_input.channels and not conv_input.plane_stride
    return conv_input.is_identity and is_one_tensor


def is_plain_output(output: ConvOutput) -> bool:
    """Return whether a microkernel can write the output itself."""
    return not output.plane_stride and not get_address(output.addend)


def merge_groups(problem: ConvProblem) -> ConvProblem:
    """Return a problem for reading or storing the channels of all groups together."""
    return problem._replace(descriptor=problem.descriptor._replace(group_count=1))
