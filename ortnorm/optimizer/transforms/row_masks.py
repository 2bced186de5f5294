"""Emits standard nodes that decide, at run time, which rows are live."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim
from ortnorm.optimizer.analysis.live_rows import AtPosition, Condition, NonzeroFactor, VisibleKey
from ortnorm.optimizer.replacement import ReplacementSubgraph, ValueCache
from ortnorm.optimizer.transforms.dim_values import DimEmitter
from ortnorm.schemas.fused_attention import LOWEST

_FLOAT = ir.DataType.FLOAT
_HEAD_AND_QUERY_AXES = 1, 2


def _add_negation(replacement: ReplacementSubgraph, condition: ir.Value) -> ir.Value:
    """Return 0 where `condition` is true, and 1 elsewhere."""
    return replacement.add_op("Cast", replacement.add_op("Not", condition), to=_FLOAT)


def add_mask_sums(replacement: ReplacementSubgraph, key: VisibleKey) -> ir.Value:
    """Return what the attention makes of scores that are all 0."""
    if key.bias is None:
        return key.mask
    sums = replacement.add_op("Add", key.bias, key.mask)
    if not key.mask_replaces:
        return sums
    return replacement.add_op("Where", replacement.add_op("Equal", key.mask, np.float32(0)), sums, key.mask)


def add_keys_above(replacement: ReplacementSubgraph, sums: ir.Value, threshold: ir.Value | np.float32) -> ir.Value:
    """Return [batch, key], which is 0 where `sums` are below `threshold` for all heads and queries, and else 1."""
    is_above = _add_negation(replacement, replacement.add_op("Less", sums, threshold))
    return replacement.add_axes_op("ReduceMax", is_above, _HEAD_AND_QUERY_AXES, keepdims=0)


class RowMaskEmitter:
    """A *row mask* has one float for each token of each sample, which is 0 if that row is dead."""

    def __init__(self, dims: DimEmitter) -> None:
        self._dims = dims
        self._cache = ValueCache()

    def _add_condition(self, replacement: ReplacementSubgraph, condition: Condition, shape: Sequence[Dim]) -> ir.Value:
        """Return a mask that has `shape` if the dims which the analysis relies on are equal."""
        match condition:
            case AtPosition(index):
                length = replacement.add_op(
                    "Reshape", self._dims.emit_dims(replacement, shape[1:]), np.zeros(0, np.int64)
                )
                positions = replacement.add_op("Range", np.int64(0), length, np.int64(1))
                position = replacement.add_op("Add", length, np.int64(index)) if index < 0 else np.int64(index)
                mask = replacement.add_op("Cast", replacement.add_op("Equal", positions, position), to=_FLOAT)
            case NonzeroFactor(factor, is_inverted):
                is_live = replacement.add_op("Cast", factor, to=ir.DataType.BOOL)
                mask = (
                    _add_negation(replacement, is_live)
                    if is_inverted
                    else replacement.add_op("Cast", is_live, to=_FLOAT)
                )
                return mask
            case VisibleKey():
                sums = add_mask_sums(replacement, condition)
                maxima = replacement.add_axes_op("ReduceMax", sums, [3])
                threshold = replacement.add_op("Sub", maxima, np.float32(condition.mask_margin))
                mask = add_keys_above(replacement, sums, replacement.add_op("Max", threshold, np.float32(LOWEST)))
                if replacement.analysis.get_shape(sums)[0] != 1:
                    return mask
        return replacement.add_op("Expand", mask, self._dims.emit_dims(replacement, [shape[0], 1]))

    def _add_guard(self, replacement: ReplacementSubgraph, dim_sets: Sequence[Sequence[Dim]]) -> ir.Value:
        """Return 0 if the dims within each of `dim_sets` are equal, and else 1."""
        actual = self._dims.emit_dims(replacement, [dim for dims in dim_sets for dim in dims[1:]])
        expected = self._dims.emit_dims(replacement, [dims[0] for dims in dim_sets for _ in dims[1:]])
        is_unequal = _add_negation(replacement, replacement.add_op("Equal", actual, expected))
        return replacement.add_axes_op("ReduceMax", is_unequal, [0])

    def _add_flat_condition(
        self, replacement: ReplacementSubgraph, condition: Condition, shape: Sequence[Dim]
    ) -> ir.Value:
        """Pad or cut the mask to the size of `shape`, so that no node fails if the dims turn out to be unequal."""
        size = self._dims.emit_dims(replacement, [shape[0] * shape[1]])
        flat = replacement.add_op("Reshape", self._add_condition(replacement, condition, shape), np.array([-1]))
        padded = replacement.add_op("Concat", flat, replacement.add_op("ConstantOfShape", size), axis=0)
        return replacement.add_op("Slice", padded, np.array([0]), size)

    def add_row_mask(
        self, replacement: ReplacementSubgraph, conditions: Sequence[Condition], dim_sets: tuple[tuple[Dim, ...], ...]
    ) -> ir.Value:
        """`dim_sets` stand for the batch size and for the length. If the dims of one differ, all rows are live."""
        shape = tuple(dims[0] for dims in dim_sets)
        get_value = partial(self._cache.get_value, replacement)

        def create_mask() -> ir.Value:
            masks = [
                get_value((condition, shape), partial(self._add_flat_condition, replacement, condition, shape))
                for condition in conditions
            ]
            if any(len(dims) > 1 for dims in dim_sets):
                masks.append(get_value(dim_sets, partial(self._add_guard, replacement, dim_sets)))
            return replacement.add_op("Max", *masks) if len(masks) > 1 else masks[0]

        return get_value((tuple(conditions), dim_sets), create_mask)
