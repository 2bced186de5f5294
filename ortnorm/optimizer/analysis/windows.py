"""Decodes the attributes of the sliding-window ops: Conv, ConvTranspose and the pools."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Shape, is_static
from ortnorm.optimizer.analysis.nodes import get_attribute, get_op_type


@dataclass(frozen=True)
class Window:
    """Each list has one value for each spatial axis, unless the node is malformed."""

    kernel_shape: list[int]
    strides: list[int]
    dilations: list[int]
    explicit_pads: list[int]
    """The begin pads, then the end pads minus `output_padding`. `pads` is ignored unless `auto_pad` is NOTSET."""
    auto_pad: str
    is_transposed: bool

    @property
    def is_same_padded(self) -> bool:
        return "SAME" in self.auto_pad

    def resolve_pads(self, spatial_shape: Shape) -> list[int] | None:
        """Return the effective pads, or None if they depend on a symbolic dim or on the version of ONNX Runtime."""
        if not self.is_same_padded:
            return self.explicit_pads
        if self.is_transposed or max(self.dilations) > 1:
            return None
        pad_sums = []
        for dim, kernel_size, stride in zip(spatial_shape, self.kernel_shape, self.strides, strict=True):
            if stride > 1 and not is_static(dim):
                return None
            stride_remainder = (dim - 1) % stride if stride > 1 else 0
            pad_sums.append(kernel_size - 1 - stride_remainder)
        if min(pad_sums) < -1:  # Some versions of ONNX Runtime then crop the input, and others do not.
            return None
        smaller_halves = [max(0, pad_sum) // 2 for pad_sum in pad_sums]
        larger_halves = [max(0, pad_sum) - half for pad_sum, half in zip(pad_sums, smaller_halves, strict=True)]
        return smaller_halves + larger_halves if self.auto_pad == "SAME_UPPER" else larger_halves + smaller_halves


def read_window(node: ir.Node, kernel_shape: Sequence[int]) -> Window:
    rank = len(kernel_shape)
    auto_pad = str(get_attribute(node, "auto_pad") or "NOTSET")  # ONNX Runtime treats "" as NOTSET.
    pads_attribute = get_attribute(node, "pads") if auto_pad == "NOTSET" else None
    pads = list(pads_attribute or [0] * (2 * rank))
    for axis, output_padding in enumerate(get_attribute(node, "output_padding", ())):
        pads[rank + axis] -= output_padding
    return Window(
        kernel_shape=list(kernel_shape),
        strides=list(get_attribute(node, "strides", [1] * rank)),
        dilations=list(get_attribute(node, "dilations", [1] * rank)),
        explicit_pads=pads,
        auto_pad=auto_pad,
        is_transposed=get_op_type(node) == "ConvTranspose",
    )
