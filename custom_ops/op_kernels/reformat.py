"""Reformat."""

from custom_ops.drivers.transpose import TransposeParams, run_transpose
from custom_ops.op_kernels.shapes import allocate_output, create_shape, read_input_shape
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.arithmetic import count_elements
from ortnorm.schemas.reformat import Reformat
from ortnorm.schemas.schema import DataFormat


def compute_outputs(node: Reformat[Tensor], context: KernelContext) -> None:
    to_channels_last = node.to == DataFormat.NHWC
    shape = create_shape(node.x.dims, read_input_shape(node, context).rank, not to_channels_last)
    y = allocate_output(context, 0, shape._replace(channels_last=to_channels_last))
    if not context.has_failed() and node.x.size:
        spatial_size = count_elements(shape.spatial_shape)
        height, width = (shape.channels, spatial_size) if to_channels_last else (spatial_size, shape.channels)
        run_transpose(context, TransposeParams(node.x.data, y, shape.batch_size, height, width))
