"""Generates random single nodes of the standard ops, to test the shape rules. Many of the nodes are invalid."""

from typing import NamedTuple

import numpy as np

from ortnorm.optimizer.op_traits import Trait, get_op_types
from tests.support.nodes import choose_random

EXTREME_SLICE_BOUNDS = [2**31 - 1, 2**63 - 1, -(2**31), -(2**63), 10**9]
SINGLE_INPUT_OPS = {*get_op_types(Trait.UNARY), "Softmax", "Shape", "Size", "NonZero", "Dropout"}
BROADCASTING_OPS = {*get_op_types(Trait.BINARY), "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mean"}


class NodeSpec(NamedTuple):
    inputs: list
    """A tuple is the shape of a float graph input, None is an omitted input, and anything else is a constant."""
    attributes: dict


class RandomNodeBuilder:
    def __init__(self, rng):
        self.rng = rng
        self.input_shape = self.draw_shape(rng.integers(1, 5))
        self.rank = len(self.input_shape)

    def choose_one(self, *options):
        return choose_random(self.rng, options)

    def choose_attributes(self, **attributes):
        """Keep each of `attributes` with probability 0.5."""
        return {name: value for name, value in attributes.items() if self.rng.random() < 0.5}

    def draw_dim(self):
        sizes = [1, 1, 2, 3, 4, 6, 7, 10]
        if self.rng.random() < 0.2:
            sizes.append(0)
        return self.choose_one(*sizes)

    def draw_shape(self, rank):
        return tuple(self.draw_dim() for _ in range(rank))

    def draw_broadcastable_shape(self):
        """Return a shape that broadcasts to `input_shape`."""
        shape = tuple(self.choose_one(1, dim) for dim in self.input_shape)
        return shape[self.rng.integers(self.rank) :]

    def draw_integers(self, count, low, high):
        """Return `count` integers from `low` to `high`, inclusive."""
        return self.rng.integers(low, high + 1, count).tolist()

    def draw_axes(self, min_count=0, rank=None):
        """Return distinct axes in random order. Each is written as a negative index with probability 0.5."""
        rank = rank or self.rank
        shuffled_axes = self.rng.permutation(rank)
        axis_count = self.rng.integers(min_count, rank + 1)
        return [int(axis) - self.choose_one(0, rank) for axis in shuffled_axes[:axis_count]]

    def draw_slice_bound(self):
        return self.choose_one(0, *self.draw_integers(6, -12, 12), self.choose_one(*EXTREME_SLICE_BOUNDS))

    def build_window_op(self, op_type):
        spatial_rank = self.choose_one(1, 2, 2, 3)
        input_shape = (self.choose_one(0, 1, 1, 2, 2), 2, *self.draw_integers(spatial_rank, 1, 11))
        kernel_shape = self.draw_integers(spatial_rank, 1, 4)
        auto_pad = self.choose_one("", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        strides = self.draw_integers(spatial_rank, 1, 4)
        dilations = self.draw_integers(spatial_rank, 1, 2)
        attributes = self.choose_attributes(strides=strides, dilations=dilations, auto_pad=auto_pad)
        if attributes.get("auto_pad") in (None, "", "NOTSET"):
            attributes |= self.choose_attributes(pads=[int(self.rng.integers(size)) for size in kernel_shape * 2])
        if "Pool" in op_type:
            attributes |= self.choose_attributes(ceil_mode=1)
            return NodeSpec([input_shape], attributes | {"kernel_shape": kernel_shape})
        if op_type == "ConvTranspose":
            if self.rng.random() < 0.2:
                attributes["output_shape"] = self.draw_integers(spatial_rank, 1, 20)
            attributes |= self.choose_attributes(output_padding=self.draw_integers(spatial_rank, 0, 1))
        if op_type == "ConvInteger":
            return NodeSpec([np.ones(input_shape, np.uint8), np.ones((2, 2, *kernel_shape), np.uint8)], attributes)
        weight = self.rng.standard_normal((2, 2, *kernel_shape), np.float32)
        return NodeSpec([input_shape, weight], attributes)

    def build_resize(self, op_type):
        input_shape = (2, 3, self.choose_one(5, 10, 80, 90), self.choose_one(1, 7, 30))
        spatial_scales = [self.choose_one(0.1, 0.3, 0.5, 0.7, 0.9, 1, 1.1, 1.5, 2, 3) for _ in range(2)]
        scales = np.float32([1, 1, *spatial_scales])
        if op_type == "Upsample":
            return NodeSpec([input_shape, np.maximum(scales, 1)], {})
        sizes = [2, 3, *self.draw_integers(2, 1, 30)]
        attributes = {}
        if self.choose_one(False, True):
            scales = scales[2:]
            sizes = sizes[2:]
            attributes["axes"] = self.choose_one([2, 3], [3, 2], [-2, -1])
        if self.choose_one(False, True):
            return NodeSpec([input_shape, None, scales], attributes)
        policy = self.choose_one("stretch", "not_larger", "not_smaller")
        attributes |= self.choose_attributes(keep_aspect_ratio_policy=policy)
        if policy == "not_smaller" and "axes" not in attributes:
            # The largest ratio then applies to all four axes, and could make an output of gigabytes.
            sizes = np.minimum(sizes, 3 * np.array(input_shape)).tolist()
        return NodeSpec([input_shape, None, None, sizes], attributes)

    def build_slice(self):
        axes = self.draw_axes(min_count=1)
        starts = [self.draw_slice_bound() for _ in axes]
        ends = [self.draw_slice_bound() for _ in axes]
        ends = [self.choose_one(end, end, self.choose_one(*EXTREME_SLICE_BOUNDS)) for end in ends]
        steps = [self.choose_one(1, 1, 2, -1, -1, -3) for _ in axes]
        return NodeSpec([self.input_shape, starts, ends, axes, steps], {})

    def build_concat(self):
        axis = int(self.rng.integers(self.rank))
        matching_shape = (*self.input_shape[:axis], self.choose_one(0, 1, 3), *self.input_shape[axis + 1 :])
        mismatched_empty_shape = (*self.draw_shape(axis), 0, *self.draw_shape(self.rank - axis - 1))
        inputs = [self.choose_one(self.input_shape, mismatched_empty_shape), matching_shape, self.input_shape]
        input_count = self.choose_one(2, 3)
        return NodeSpec(inputs[:input_count], {"axis": axis})

    def build_reshape(self):
        shape = self.input_shape
        target_shape = self.choose_one([0, -1], [-1], [0, 0, -1], [-1, 2], list(shape[::-1]), [0, 1, -1, shape[-1]])
        return NodeSpec([shape, target_shape], self.choose_attributes(allowzero=1))

    def build_broadcasting_op(self, op_type):
        inputs = [self.input_shape, self.draw_broadcastable_shape()]
        if op_type != "PRelu" and self.choose_one(False, True):  # PRelu broadcasts only its second input.
            inputs.reverse()
        return NodeSpec(inputs, {})

    def choose_inputs_with_optional_axes(self, axes):
        return self.choose_one([self.input_shape], [self.input_shape, axes], [self.input_shape, axes])

    def build_node(self, op_type):
        shape = self.input_shape
        axis = int(self.rng.integers(-self.rank, self.rank))
        image_shape = (2, 4, self.choose_one(2, 6), 4)
        per_channel_ones = np.ones(4, np.float32)
        padded_axes = self.draw_axes(min_count=1)
        if op_type in SINGLE_INPUT_OPS:
            return NodeSpec([shape], {})
        if op_type in BROADCASTING_OPS:
            return self.build_broadcasting_op(op_type)
        match op_type:
            case "ArgMax":
                return NodeSpec([shape], self.choose_attributes(axis=axis, keepdims=0))
            case "Concat":
                return self.build_concat()
            case "ConstantOfShape":
                return NodeSpec([list(shape)], {})
            case "Conv" | "ConvInteger" | "ConvTranspose" | "MaxPool" | "AveragePool" | "LpPool":
                return self.build_window_op(op_type)
            case "DepthToSpace" | "SpaceToDepth":
                return NodeSpec([image_shape], {"blocksize": 2})
            case "Einsum":
                equation = self.choose_one("bij,bjk->bik", "bij, bjk -> kb", "bij,bjk", "...ij,...jk->...ik")
                return NodeSpec([(self.choose_one(1, 3), 2, 4), (self.choose_one(1, 3), 4, 5)], {"equation": equation})
            case "Expand":
                return NodeSpec([self.draw_broadcastable_shape(), list(self.draw_broadcastable_shape())], {})
            case "Flatten":
                return NodeSpec([shape], self.choose_attributes(axis=axis))
            case "Gather":
                indices = np.zeros(self.draw_shape(self.choose_one(0, 1, 2)), np.int64)
                return NodeSpec([shape, indices], {"axis": axis})
            case "GatherND":
                indices = np.zeros((3, self.choose_one(1, self.rank)), np.int64)
                return NodeSpec([shape, indices], {})
            case "GlobalAveragePool":
                return NodeSpec([image_shape], {})
            case "GroupNormalization":
                return NodeSpec([image_shape, per_channel_ones, per_channel_ones], {"num_groups": 2})
            case "InstanceNormalization":
                return NodeSpec([image_shape, per_channel_ones, per_channel_ones], {})
            case "MatMul":
                matrix_shape = (*self.draw_broadcastable_shape()[:-2], shape[-1], 5)
                return NodeSpec([shape, self.choose_one(matrix_shape[:1], matrix_shape, matrix_shape)], {})
            case "Pad":
                return NodeSpec([shape, self.draw_integers(2 * len(padded_axes), -1, 3), None, padded_axes], {})
            case "Range":
                limit = self.choose_one(0.3, 0.6, 0.7, 0.9)
                return NodeSpec([np.float32(0), np.float32(limit), np.float32(0.1)], {})
            case "ReduceMean" | "ReduceSum" | "ReduceMax":
                inputs = self.choose_inputs_with_optional_axes(self.draw_axes())
                return NodeSpec(inputs, self.choose_attributes(keepdims=0, noop_with_empty_axes=1))
            case "Reshape":
                return self.build_reshape()
            case "Resize" | "Upsample":
                return self.build_resize(op_type)
            case "Slice":
                return self.build_slice()
            case "Split":
                return NodeSpec([shape], {"axis": axis, "num_outputs": self.choose_one(2, 3)})
            case "Squeeze":
                unit_axes = [candidate for candidate in self.draw_axes() if shape[candidate] == 1]
                return NodeSpec(self.choose_inputs_with_optional_axes(unit_axes), {})
            case "STFT":
                frame_step = self.choose_one(3, 4)
                return NodeSpec([(2, 40, 1), np.int64(frame_step), None, np.int64(8)], {})
            case "Tile":
                return NodeSpec([shape, self.draw_integers(self.rank, 0, 3)], {})
            case "Transpose":
                return NodeSpec([shape], self.choose_attributes(perm=self.rng.permutation(self.rank).tolist()))
            case "Unsqueeze":
                return NodeSpec([shape, self.draw_axes(min_count=1, rank=self.rank + 1)[:2]], {})
            case "Where":
                condition = np.ones(self.draw_broadcastable_shape(), bool)
                return NodeSpec([condition, self.draw_broadcastable_shape(), shape], {})
        raise ValueError(f"op_type is {op_type!r}, for which there is no random node generator")
