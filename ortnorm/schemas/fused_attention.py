"""Scaled dot-product attention. `x` holds the queries.

    y = softmax(x @ keyᵀ * score_scale + bias + mask) @ value

All inputs have rank 4. They broadcast as in that formula, with the axes batch, head, position and channel.
"""

import math

import numpy as np

from ortnorm.schemas.common import Precision
from ortnorm.schemas.dtypes import TypeVariable
from ortnorm.schemas.linear import clear_dead_rows
from ortnorm.schemas.schema import (
    Array,
    DataFormat,
    EnumAttribute,
    Op,
    Shape,
    TensorInfo,
    broadcast_dims,
    broadcast_equal_ranks,
    declare_input,
    declare_range,
    declare_schema,
)

RANK = 4
CHANNEL_AXIS = 3
LOWEST = float(np.finfo(np.float32).min)
DEFAULT_MASK_MARGIN = 2.0**120
"""It holds for scores of up to 3e35."""


class HeadLayout(EnumAttribute):
    """The order of the batch, head, sequence and channel axes."""

    BHSD, BSHD, SBHD = range(3)

    @property
    def permutation(self) -> tuple[int, ...]:
        """The `perm` of a Transpose from BHSD to this layout."""
        return tuple(map("BHSD".index, self.name))

    @property
    def axes(self) -> tuple[int, ...]:
        """The index of the batch, head, sequence and channel axes in this layout."""
        return tuple(map(self.name.index, "BHSD"))


class HeadOrder(EnumAttribute):
    """Two heads are repeated as 0, 0, 1, 1 or as 0, 1, 0, 1."""

    interleave, tile = range(2)


class Causality(EnumAttribute):
    """A query sees no later key. The first query is aligned with the first key, or the last with the last."""

    none, first, last = range(3)


class RowGuard(EnumAttribute):
    """Which queries give zeros instead of NaN: those whose scores are all -inf, or all whose weights are NaN."""

    none, masked, nan = range(3)


@declare_schema
class FusedAttention[T](Op[T]):
    INPUTS = ("x", "key", "value", "bias", "mask", "live_rows")
    LAYOUT_SENSITIVE_INPUTS = ()
    FORMATS = (DataFormat.NHWC,)

    data_format: DataFormat = DataFormat.NHWC
    key: T = declare_input(TypeVariable.DATA)
    value: T = declare_input(TypeVariable.DATA)
    query_layout: HeadLayout = HeadLayout.BHSD
    key_layout: HeadLayout = HeadLayout.BHSD
    value_layout: HeadLayout = HeadLayout.BHSD
    output_layout: HeadLayout = HeadLayout.BHSD
    head_repeats: int = declare_range(1, 2**20, default=1)
    """The heads of `key` and `value` are repeated this many times, in `head_order`."""
    head_order: HeadOrder = HeadOrder.interleave

    score_scale: float = declare_range(-math.inf, math.inf, default=1.0)
    bias: T = declare_input(TypeVariable.DATA)
    mask: T = declare_input(TypeVariable.DATA)
    """The axes of both are batch, head, query and key."""
    mask_replaces: bool = False
    """Whether a nonzero `mask` replaces the score, instead of being added to it."""
    mask_margin: float = declare_range(0, math.inf, default=DEFAULT_MASK_MARGIN)
    """A key may be skipped if its `bias + mask` is more than this below the query's largest."""
    causal: Causality = Causality.none
    row_guard: RowGuard = RowGuard.none
    precision: Precision = Precision.float32

    live_rows: T = declare_input(TypeVariable.DATA)
    """If it has one value for each query of each sample, the queries where it is 0 are skipped, and give zeros."""

    def infer_shape(self: "FusedAttention[TensorInfo]") -> Shape:
        layouts = (self.x, self.query_layout), (self.key, self.key_layout), (self.value, self.value_layout)
        query, key, value = ([info.shape[axis] for axis in layout.axes] for info, layout in layouts)
        shapes = [info.shape for info in (self.bias, self.mask) if info.is_present] + [tuple(query)]
        repeated_shapes = [(shape[0], shape[1] * self.head_repeats) for shape in (key, value)]
        batch_size, head_count = broadcast_equal_ranks(shape[:2] for shape in shapes + repeated_shapes)
        dims = batch_size, head_count, broadcast_dims(shape[2] for shape in shapes), value[3]
        return tuple(dims[axis] for axis in self.output_layout.permutation)

    def _repeat_heads(self, heads: Array, layout: HeadLayout) -> Array:
        heads = heads.transpose(layout.axes)
        if self.head_order == HeadOrder.tile:
            return np.tile(heads, (1, self.head_repeats, 1, 1))
        return heads.repeat(self.head_repeats, 1)

    def _compute_scores(self: "FusedAttention[Array]") -> Array:
        query = self.x.transpose(self.query_layout.axes)
        scores = query @ self._repeat_heads(self.key, self.key_layout).mT * self.score_scale
        for addend, replaces in (self.bias, False), (self.mask, self.mask_replaces):
            if addend.ndim == RANK:
                # A large addend absorbs the scores, so the sum is rounded as in the model.
                sums = np.where(addend != 0, addend, scores) if replaces else scores + addend
                scores = sums.astype(np.float32).astype(np.float64)
        query_count, key_count = scores.shape[2:]
        if self.causal:
            diagonal = key_count - query_count if self.causal == Causality.last else 0
            scores = np.where(np.tri(query_count, key_count, diagonal, bool), scores, -np.inf)
        return scores

    def compute_reference(self: "FusedAttention[Array]") -> list[Array]:
        scores = self._compute_scores()
        exponentials = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights = exponentials / exponentials.sum(-1, keepdims=True)
        if self.row_guard == RowGuard.masked:
            weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, weights)
        elif self.row_guard == RowGuard.nan:
            weights = np.where(np.isnan(weights), 0, weights)
        y = (weights @ self._repeat_heads(self.value, self.value_layout)).swapaxes(1, 2)
        rows = clear_dead_rows(y.reshape(*y.shape[:2], math.prod(y.shape[2:])), self.live_rows)
        return [rows.reshape(y.shape).swapaxes(1, 2).transpose(self.output_layout.permutation)]

    def describe_fusions(self: "FusedAttention[TensorInfo]") -> list[str]:
        steps = {
            "grouped heads": self.head_repeats > 1,
            "int16": self.precision,
            "bias": self.bias.is_present,
            "mask": self.mask.is_present,
            "causal": self.causal,
            "NaN guard": self.row_guard == RowGuard.nan,
            "live rows only": self.live_rows.is_present,
        }
        return [name for name, is_fused in steps.items() if is_fused]
