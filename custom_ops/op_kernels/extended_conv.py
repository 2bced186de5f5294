"""ExtendedConv. NormConv's op kernel is written for it, and finds the extra fields of a NormConv node to be zero."""

from custom_ops.op_kernels.norm_conv import compute_outputs, prepack_constants

__all__ = ["compute_outputs", "prepack_constants"]
