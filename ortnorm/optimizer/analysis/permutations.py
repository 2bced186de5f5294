"""Permutations of axes, and values that are transposes of each other."""

from dataclasses import dataclass

import onnx_ir as ir

from ortnorm.optimizer.analysis.nodes import get_input, get_op_type, get_permutation, get_sole_consumer
from ortnorm.schemas.schema import DataFormat

Permutation = tuple[int, ...]
"""The `perm` of a Transpose: axis `i` of the output is axis `perm[i]` of the input."""


def identity_permutation(rank: int) -> Permutation:
    return tuple(range(rank))


def invert_permutation(permutation: Permutation) -> Permutation:
    return tuple(map(permutation.index, range(len(permutation))))


def compose_permutations(first: Permutation, second: Permutation) -> Permutation:
    """Return the permutation that is equivalent to transposing by `first` and then by `second`."""
    return tuple(first[axis] for axis in second)


def get_format_permutation(source_format: DataFormat, target_format: DataFormat, rank: int) -> Permutation:
    if source_format == target_format:
        return identity_permutation(rank)
    to_channels_last = (0, *range(2, rank), 1)
    return to_channels_last if target_format == DataFormat.NHWC else invert_permutation(to_channels_last)


def get_channel_axis(data_format: DataFormat, rank: int) -> int:
    return 1 if data_format == DataFormat.NCHW else rank - 1


@dataclass(frozen=True)
class PermutedValue:
    """A `value` that equals some reference tensor transposed by `permutation`."""

    value: ir.Value
    permutation: Permutation

    def with_value(self, value: ir.Value) -> "PermutedValue":
        return PermutedValue(value, self.permutation)

    def skip_consumer_transposes(self) -> "PermutedValue":
        """Follow `value` forward for as long as its sole consumer is a Transpose."""
        value = self.value
        permutation = self.permutation
        while (node := get_sole_consumer(value)) and get_op_type(node) == "Transpose":
            value = node.outputs[0]
            permutation = compose_permutations(permutation, get_permutation(node, len(permutation)))
        return PermutedValue(value, permutation)

    def skip_producer_transposes(self, require_sole_consumer: bool = True) -> "PermutedValue":
        """Follow `value` backward through Transposes. By default, stop at a value that has no sole consumer."""
        value = self.value
        permutation = self.permutation
        while (node := value.producer()) and get_op_type(node) == "Transpose":
            if require_sole_consumer and not get_sole_consumer(value):
                break
            value = get_input(node, 0)
            permutation = compose_permutations(permutation, invert_permutation(get_permutation(node, len(permutation))))
        return PermutedValue(value, permutation)


def get_transpose_source(value: ir.Value) -> ir.Value:
    """Return the input of the chain of Transposes that produces `value`, or `value` if there is no such chain."""
    while (node := value.producer()) and get_op_type(node) == "Transpose":
        value = get_input(node, 0)
    return value
