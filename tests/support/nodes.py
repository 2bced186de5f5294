"""Generates random valid nodes of every op. A node is a dict of the op's inputs and attributes, by name.

Changing the order of the random draws changes the node that a seed produces.
"""

from typing import NamedTuple

import numpy as np

from ortnorm.schemas.activations import Activation
from ortnorm.schemas.axis_softmax import AxisSoftmax
from ortnorm.schemas.clamped_norm import ClampedNorm
from ortnorm.schemas.enlarge import Enlarge
from ortnorm.schemas.extended_conv import CONCAT_INPUTS, MAX_PLANAR_CHANNELS, ExtendedConv
from ortnorm.schemas.fused_attention import LOWEST, FusedAttention, HeadLayout
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.global_response_norm import GlobalResponseNorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.inverted_residual import InvertedResidual
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.linear import Linear
from ortnorm.schemas.modulated_norm import ModulatedNorm
from ortnorm.schemas.moments import Moments
from ortnorm.schemas.norm_conv import NormConv
from ortnorm.schemas.packed_weights import WeightFormat, pack_weights
from ortnorm.schemas.pool import Pool
from ortnorm.schemas.quantized_conv import QuantizedConv
from ortnorm.schemas.reformat import Reformat
from ortnorm.schemas.rotary import Rotary
from ortnorm.schemas.schema import TensorInfo
from ortnorm.schemas.shuffle import Shuffle
from tests.support.native import create_op

_CHANNEL_COUNTS = [1, 2, 3, 5, 8, 12, 16, 17, 24, 32, 48, 67, 130, 144]
_MAX_KERNEL_SIZE_BY_RANK = {1: 21, 2: 9, 3: 4}


def choose_random(rng, options):
    return options[rng.integers(len(options))]


def create_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def create_ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def get_attribute_choices(op, name):
    return op.get_attribute_specs()[name].choices


def _draw_spatial_shape(rng, rank, mean_spatial_size):
    mean_dim = max(2, round(mean_spatial_size ** (1 / max(rank, 1))))
    return [int(rng.integers(1, 2 * mean_dim)) for _ in range(rank)]


def _draw_activation(rng, channels, attribute="activation", input_prefix="activation"):
    parameter_size = choose_random(rng, [1, channels])
    a, b = rng.uniform(0.1, 1.5, (2, parameter_size)).astype(np.float32)
    name = choose_random(rng, [activation.serialized_name for activation in Activation])
    return {attribute: name, f"{input_prefix}_a": -a if name == "Clip" else a, f"{input_prefix}_b": b}


def _draw_variance_attributes(rng):
    non_defaults = {"correction": 1, "epsilon_outside": 0.125, "centered": 0}
    return {"epsilon": 2.0**-7} | {name: value for name, value in non_defaults.items() if rng.random() < 0.2}


def _draw_affine_inputs(rng, channels, batch_size=None):
    """Return gamma and beta, either of which may be absent. With a `batch_size`, they may differ between samples."""
    shapes = [(0,), (1,), (channels,), (channels,)]
    if batch_size:
        shapes.append((batch_size, channels))
    return {name: create_normal(rng, *choose_random(rng, shapes)) for name in ("gamma", "beta") if rng.random() < 0.9}


def _draw_group_count(rng, channels):
    divisors = [count for count in range(1, channels + 1) if channels % count == 0]
    return choose_random(rng, [0, *divisors])


def _draw_residual(rng, shape):
    if rng.random() < 0.4:
        return {"residual": create_normal(rng, *shape), "add_residual": choose_random(rng, ["before", "after"])}
    return {}


def _draw_broadcastable_input(rng, shape, channel_axis):
    """Return an array that broadcasts against `shape`, and may be larger along an axis of size 1."""
    per_channel = [dim if axis in (0, channel_axis) else 1 for axis, dim in enumerate(shape)]
    irregular = [3 if dim == 1 and rng.random() < 0.5 else choose_random(rng, [1, dim]) for dim in shape]
    shapes = [shape, shape, per_channel, per_channel, [1, *per_channel[1:]], [1, *shape[1:]], irregular]
    return create_normal(rng, *choose_random(rng, shapes))


def _draw_modulation(rng, shape, channel_axis):
    channels = shape[channel_axis]
    node = {
        "over": choose_random(rng, get_attribute_choices(ModulatedNorm, "over")),
        "scale": _draw_broadcastable_input(rng, shape, channel_axis),
        "scale_offset": choose_random(rng, [0.0, 1.0]),
        "mean": create_normal(rng, channels),
        "variance": create_ones(channels) * 2,
        "groups": _draw_group_count(rng, channels),
    }
    if rng.random() < 0.7:
        node["residual"] = _draw_broadcastable_input(rng, shape, channel_axis)
    return node


def _draw_batch_statistics(rng, channels):
    if rng.random() < 0.5:
        return {"is_training": 1}
    size = choose_random(rng, [1, channels, channels])
    return {"mean": create_normal(rng, size), "variance": rng.uniform(0.5, 2, size).astype(np.float32)}


def _draw_norm_node(rng, op):
    channels = choose_random(rng, _CHANNEL_COUNTS)
    batch_size = choose_random(rng, [1, 1, 2, 3, 9])
    channels_last = rng.random() < 0.5
    rank = rng.integers(4)
    element_count = choose_random(rng, [300, 5000, 150_000])
    spatial_shape = _draw_spatial_shape(rng, rank, element_count / (channels * batch_size))
    shape = (batch_size, *spatial_shape, channels) if channels_last else (batch_size, channels, *spatial_shape)
    x = create_normal(rng, *shape) * 2 + choose_random(rng, [0, 0, 7])
    node = {"x": x, "data_format": "NHWC" if channels_last else "NCHW"}
    variance_attributes = _draw_variance_attributes(rng)
    if op is GlobalResponseNorm:
        node["passed"] = choose_random(rng, [0.0, 1.0])
        return node | _draw_affine_inputs(rng, channels)
    node |= variance_attributes
    if op is Moments:
        return node

    node |= _draw_activation(rng, channels)
    node |= _draw_residual(rng, shape)
    node |= _draw_affine_inputs(rng, channels, batch_size if op is InstanceNormAffine else None)
    if op is LayerNormAffine:
        return node
    if op is ClampedNorm:
        x[..., :1] *= 0
        node["epsilon"] = 0.0
        node["least_deviation"] = choose_random(rng, [0.5, 1.9])
        node["flat_is_zero"] = choose_random(rng, [0, 1])
        return node
    if op is ModulatedNorm:
        return node | _draw_modulation(rng, shape, channel_axis=len(shape) - 1 if channels_last else 1)

    if rng.random() < 0.4:
        node["pad_mode"] = choose_random(rng, get_attribute_choices(op, "pad_mode"))
        node["pads"] = rng.integers(0, 4, 2 * rank)
        node["pad_value"] = 0.5
    if op is InstanceNormAffine:
        node["groups"] = _draw_group_count(rng, channels)
    elif op is FusedBatchNorm:
        node |= _draw_batch_statistics(rng, channels)
    return node


class _ConvGeometry(NamedTuple):
    kernel_shape: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    pads: np.ndarray
    is_transposed: bool

    @property
    def min_input_shape(self):
        """The spatial shape of a small input that still gives a non-empty output."""
        if self.is_transposed:
            return self.kernel_shape + 1
        total_padding = self.pads.reshape(2, -1).sum(axis=0)
        return np.maximum((self.kernel_shape - 1) * self.dilations + 1 - total_padding, 1)


def _draw_conv_geometry(rng, op, rank, is_plain):
    """If `is_plain`, the kernel has size 3, stride 1 and dilation 1 along every axis, and is not transposed."""
    kernel_shape = np.full(rank, 3)
    strides = np.ones(rank, int)
    dilations = np.ones(rank, int)
    is_transposed = False
    if not is_plain:
        choice_count = 6 - rank  # Higher ranks omit the largest values, which would need large inputs.
        strides = rng.choice([1, 1, 2, 3, 5][:choice_count], rank)
        dilations = rng.choice([1, 1, 1, 2, 5][:choice_count], rank)
        kernel_shape = rng.integers(1, _MAX_KERNEL_SIZE_BY_RANK[rank] + 1, rank)
        is_transposed = rng.random() < 0.3
    if op is NormConv:  # It has one stride and one dilation for all axes.
        strides = np.full(rank, strides[0])
        dilations = np.full(rank, dilations[0])
    pads = rng.integers(0, 3, 2 * rank) * choose_random(rng, [0, 1, 1, 2])
    if is_transposed:
        dilations = np.ones(rank, int)
        pads = rng.integers(1 - np.tile(strides, 2), np.tile(kernel_shape, 2) // 2 + 1)
    return _ConvGeometry(kernel_shape, strides, dilations, pads, is_transposed)


def _get_geometry_fields(op, geometry):
    fields = {"pads": geometry.pads, "transposed": int(geometry.is_transposed)}
    axis_prefixes = ["", "height_", "depth_"] if op is ExtendedConv else [""]
    for name, values in ("stride", geometry.strides), ("dilation", geometry.dilations):
        for prefix, value in zip(axis_prefixes, reversed(values.tolist()), strict=False):
            fields[prefix + name] = value
    return fields


def _draw_bare_conv_node(rng, op):
    """Return a node that has no norm, activation or bias, and whose only input tensor is in NHWC."""
    rank = choose_random(rng, [1, 1, 2, 2, 2, 3])
    # These two channel counts are per group.
    input_channels = choose_random(rng, _CHANNEL_COUNTS)
    output_channels = choose_random(rng, _CHANNEL_COUNTS)
    batch_size = choose_random(rng, [1, 1, 2, 3])
    is_plain = rng.random() < 0.35
    group_count = 1
    if op is ExtendedConv and rng.random() < 0.5:
        depthwise = (input_channels, 1, choose_random(rng, [1, 1, 1, 2, 3, 8]))
        grouped = (3, input_channels // 3 + 1, output_channels // 2 + 1)
        group_count, input_channels, output_channels = choose_random(rng, [depthwise, grouped])
    geometry = _draw_conv_geometry(rng, op, rank, is_plain)

    cost_per_pixel = group_count * input_channels * output_channels + 300
    mean_spatial_size = choose_random(rng, [2, 30, 400, 2e6 / cost_per_pixel])
    spatial_shape = _draw_spatial_shape(rng, rank, mean_spatial_size) + geometry.min_input_shape - 1
    x = create_normal(rng, batch_size, *spatial_shape, group_count * input_channels)
    if geometry.is_transposed:
        weight = create_normal(rng, group_count * input_channels, output_channels, *geometry.kernel_shape)
    else:
        weight = create_normal(rng, group_count * output_channels, input_channels, *geometry.kernel_shape)
    weight /= np.float32(np.sqrt(input_channels * geometry.kernel_shape.prod()))

    node = {"x": x, "weight": weight} | _get_geometry_fields(op, geometry)
    if not geometry.is_transposed:
        node["upsample"] = choose_random(rng, [1, 1, 1, 2, 3] if rank < 3 else [1, 1, 1, 2])
        node["pad_mode"] = choose_random(rng, ["constant", *get_attribute_choices(op, "pad_mode")])
    if op is ExtendedConv:
        node["filter_groups"] = group_count
    return node


def _infer_conv_shape(op, node):
    def create_tensor_info(name, array):
        if array is None:
            return TensorInfo((0,), [])
        return TensorInfo(array.shape, array.tolist() if name == "pads" else None)

    return create_op(op, node).map_inputs(create_tensor_info).infer_shape()


def _split_into_concat_inputs(rng, x):
    split_count = rng.integers(1, len(CONCAT_INPUTS) + 1)
    split_indices = np.unique(rng.integers(1, x.shape[-1], split_count))
    parts = map(np.ascontiguousarray, np.split(x, split_indices, axis=-1))
    return dict(zip(("x", *CONCAT_INPUTS), parts, strict=False))


def _draw_conv_extensions(rng, x, output_shape, has_norm):
    """Return the inputs and attributes that only ExtendedConv has. They may include a replacement for `x`."""
    input_channels = x.shape[-1]
    node = {}
    if rng.random() < 0.3:
        node["addend"] = create_normal(rng, *output_shape)
    if not has_norm:
        if input_channels > 1 and rng.random() < 0.5:
            node |= _split_into_concat_inputs(rng, x)
        elif input_channels <= MAX_PLANAR_CHANNELS:
            node |= {"x": np.ascontiguousarray(np.moveaxis(x, -1, 1)), "planar_input": 1}
    if output_shape[-1] <= MAX_PLANAR_CHANNELS and rng.random() < 0.5:
        node["planar_output"] = 1
    return node


def _draw_conv_node(rng, op):
    node = _draw_bare_conv_node(rng, op)
    batch_size, *_, input_channels = node["x"].shape
    output_shape = _infer_conv_shape(op, node)
    output_channels = output_shape[-1]
    node["statistics"] = choose_random(rng, ["none", *get_attribute_choices(op, "statistics")])
    has_norm = node["statistics"] != "none"
    node["groups"] = _draw_group_count(rng, input_channels)
    node["bias"] = create_normal(rng, output_channels)
    node |= _draw_variance_attributes(rng)
    if has_norm or rng.random() < 0.6:
        node |= _draw_affine_inputs(rng, input_channels, None if node["statistics"] == "batch" else batch_size)
        node |= _draw_activation(rng, input_channels)
    if op is ExtendedConv:
        node |= _draw_conv_extensions(rng, node["x"], output_shape, has_norm)
    node |= _draw_residual(rng, output_shape)
    return node | _draw_activation(rng, output_channels, attribute="output_activation", input_prefix="output")


def _draw_quantized_conv_node(rng):
    node = _draw_conv_node(rng, ExtendedConv)
    shape = node["weight"].shape
    parameter_size = choose_random(rng, [1, shape[0]])
    node |= {
        "weight_scale": rng.uniform(0.005, 0.015, parameter_size).astype(np.float32) * np.abs(node["weight"]).mean(),
        "weight": rng.integers(0, 256, shape, np.uint8),
        "weight_zero_point": rng.integers(100, 156, parameter_size).astype(np.float32),
        "precision": choose_random(rng, ["float32", "int16", "int16"]),
    }
    if rng.random() < 0.3:
        return node
    # Only an exact prologue is certain to round to the same integers as the reference.
    node = {name: value for name, value in node.items() if name not in ("gamma", "beta")}
    node |= {"statistics": "none", "activation": choose_random(rng, ["None", "Relu"]), "quantizes_input": 1}
    return node | {"rounds_bias": int(rng.random() < 0.3 and not node["transposed"])}


def _draw_block_layer(rng, prefix, output_channels, input_channels, kernel_shape):
    weight = create_normal(rng, output_channels, input_channels, *kernel_shape)
    return {
        f"{prefix}weight": weight / np.float32(np.sqrt(weight[0].size)),
        f"{prefix}bias": create_normal(rng, choose_random(rng, [0, output_channels, output_channels])),
    }


def _draw_depthwise_layer(rng, channels, rank):
    """Return its fields, and the spatial shape of a small input."""
    geometry = _draw_conv_geometry(rng, ExtendedConv, rank, is_plain=rng.random() < 0.5)
    geometry = geometry._replace(pads=np.abs(geometry.pads), is_transposed=False)
    if rng.random() < 0.3:  # The output has the size of the input.
        kernel_shape = rng.choice([3, 3, 5], rank)
        dilations = rng.choice([1, 2, 3, 4, 12], rank)
        pads = np.tile(kernel_shape // 2 * dilations, 2)
        geometry = _ConvGeometry(kernel_shape, np.ones(rank, int), dilations, pads, is_transposed=False)
    node = _get_geometry_fields(ExtendedConv, geometry)
    del node["transposed"]
    node |= _draw_block_layer(rng, "depthwise_", channels, 1, geometry.kernel_shape)
    return node | _draw_activation(rng, channels, "depthwise_activation", "depthwise"), geometry.min_input_shape


def _draw_gate(rng, channels, rank):
    squeezed_channels = choose_random(rng, _CHANNEL_COUNTS)
    return {
        **_draw_block_layer(rng, "squeeze_", squeezed_channels, channels, [1] * rank),
        **_draw_activation(rng, squeezed_channels, "squeeze_activation", "squeeze"),
        **_draw_block_layer(rng, "excite_", channels, squeezed_channels, [1] * rank),
        "gate": choose_random(rng, get_attribute_choices(InvertedResidual, "gate")),
        "gate_alpha": 0.25,
        "gate_offset": choose_random(rng, [0.0, 1.0]),
    }


def _draw_block_node(rng):
    rank = choose_random(rng, [1, 2, 2, 2])
    input_channels = channels = choose_random(rng, [*_CHANNEL_COUNTS, 256, 512])
    node = {}
    min_shape = np.ones(rank, int)
    if rng.random() < 0.7:
        channels = choose_random(rng, [*_CHANNEL_COUNTS, 200, 530])
        node |= _draw_block_layer(rng, "expand_", channels, input_channels, [1] * rank)
        node |= _draw_activation(rng, channels, "expand_activation", "expand")
    if rng.random() < 0.8:
        layer, min_shape = _draw_depthwise_layer(rng, channels, rank)
        node |= layer
    if rng.random() < 0.35:
        node |= _draw_gate(rng, channels, rank)
    mean_spatial_size = choose_random(rng, [2, 30, 400, 1e5 / max(channels, input_channels)])
    spatial_shape = _draw_spatial_shape(rng, rank, mean_spatial_size) + min_shape - 1
    if rank == 2 and rng.random() < 0.3:  # A few long rows, or a narrow column.
        spatial_shape = rng.permutation([rng.integers(1, 4), rng.integers(1, 400)]) + min_shape - 1
    node["x"] = create_normal(rng, choose_random(rng, [1, 1, 2, 5]), *spatial_shape, input_channels)
    if len(node) == 1 or rng.random() < 0.75:
        output_channels = choose_random(rng, _CHANNEL_COUNTS)
        node |= _draw_block_layer(rng, "", output_channels, channels, [1] * rank)
        node |= _draw_activation(rng, output_channels, "output_activation", "output")
        node |= _draw_residual(rng, _infer_conv_shape(InvertedResidual, node))
    return node


def _draw_mean_spatial_size(rng, channels):
    return choose_random(rng, [100, 5000, 40_000]) / channels


def _draw_resampling_node(rng, op):
    rank = rng.integers(1, 4)
    channels = choose_random(rng, _CHANNEL_COUNTS)
    axis_sizes = rng.integers(1, 4, rank)  # The window of a Pool, or the factors of an Enlarge.
    if op is Pool and rng.random() < 0.5:
        axis_sizes *= rng.integers(1, 6 - rank, rank)
    spatial_shape = _draw_spatial_shape(rng, rank, _draw_mean_spatial_size(rng, channels))
    if op is Pool:
        spatial_shape = np.add(spatial_shape, axis_sizes - 1)
    batch_size = choose_random(rng, [1, 1, 3])
    x = create_normal(rng, batch_size, *spatial_shape, channels)
    if op is Enlarge:
        return {"x": x, "factors": axis_sizes, "sampling": choose_random(rng, get_attribute_choices(op, "sampling"))}
    return {
        "x": x,
        "window": axis_sizes,
        "strides": rng.integers(1, 4, rank),
        "pads": rng.integers(0, np.tile(axis_sizes, 2)),
        "reduction": choose_random(rng, get_attribute_choices(op, "reduction")),
    }


def _draw_data_movement_node(rng, op):
    batch_size = choose_random(rng, [1, 1, 3])
    channels = choose_random(rng, _CHANNEL_COUNTS)
    rank = rng.integers(1, 4) if op is Reformat else 2
    spatial_shape = _draw_spatial_shape(rng, rank, _draw_mean_spatial_size(rng, channels))
    if op is Reformat:
        output_format = choose_random(rng, ["NCHW", "NHWC"])
        sample_shape = [*spatial_shape, channels] if output_format == "NCHW" else [channels, *spatial_shape]
        return {"x": create_normal(rng, batch_size, *sample_shape), "to": output_format}
    block = choose_random(rng, [1, 2, 2, 3])
    to_depth = choose_random(rng, [0, 1])
    sample_shape = [*np.multiply(spatial_shape, block), channels] if to_depth else [*spatial_shape, channels * block**2]
    x = create_normal(rng, batch_size, *sample_shape)
    return {"x": x, "block": block, "packing": choose_random(rng, ["DCR", "CRD"]), "to_depth": to_depth}


def _draw_softmax_node(rng):
    shape = rng.permutation([choose_random(rng, _CHANNEL_COUNTS), *_draw_spatial_shape(rng, rng.integers(1, 5), 200)])
    return {"x": create_normal(rng, *shape) * choose_random(rng, [1, 30]), "axis": int(rng.integers(len(shape)))}


def _draw_live_rows(rng, row_count):
    """Return no input, or one that has runs of live rows, scattered ones, none, or the wrong size."""
    patterns = [
        np.arange(row_count) % 23 < rng.integers(1, 23),
        rng.random(row_count) < choose_random(rng, [0, 0.03, 0.5]),
        np.zeros(row_count + 1),
    ]
    return {"live_rows": choose_random(rng, patterns).astype(np.float32)} if rng.random() < 0.5 else {}


def _draw_row_norm(rng, channels, attribute, prefix):
    """A norm of very few values is ill-conditioned."""
    if channels < 5 or rng.random() < 0.6:
        return {}
    parameters = {f"{prefix}{name}": values for name, values in _draw_affine_inputs(rng, channels).items()}
    return parameters | {attribute: choose_random(rng, ["layer", "rms"]), f"{prefix}epsilon": 2.0**-3}


def _draw_linear_node(rng):
    input_channels = choose_random(rng, [*_CHANNEL_COUNTS, 600])
    row_shape = _draw_spatial_shape(rng, rng.integers(1, 5), choose_random(rng, [1, 1, 10, 200]))
    row_shape = choose_random(rng, [row_shape, row_shape, row_shape, [1], [2], []])
    weight_format = choose_random(rng, list(WeightFormat))
    node = {"x": create_normal(rng, *row_shape, input_channels), "weight_format": weight_format.name}
    suffixes = choose_random(rng, [[""], [""], [""], ["", "2"], ["", "3"], ["", "2", "3"]])
    columns = 0
    for suffix in suffixes:
        node[f"columns{suffix}"] = choose_random(rng, [*_CHANNEL_COUNTS, 64, 450])
        weights = create_normal(rng, input_channels, node[f"columns{suffix}"]) / input_channels**0.5
        node[f"weight{suffix}"] = pack_weights(weights, weight_format)
        columns += node[f"columns{suffix}"]
    parameters = _draw_affine_inputs(rng, columns)
    node |= {
        name: parameters[source] for name, source in [("scale", "gamma"), ("bias", "beta")] if source in parameters
    }
    node |= _draw_activation(rng, columns) | _draw_row_norm(rng, input_channels, "input_norm", "")
    if len(suffixes) == 1:
        shape = [*row_shape, columns]
        for name in "multiplier", "residual":
            if rng.random() < 0.4:
                sizes = [choose_random(rng, [dim, dim, dim, 1] if dim > 1 else [1, 1, 3]) for dim in shape[:-1]]
                node[name] = create_normal(rng, *sizes, choose_random(rng, [columns, columns, 1]))
                shape = np.broadcast_shapes(shape, node[name].shape)
        row_shape = shape[:-1]
        node |= _draw_row_norm(rng, columns, "output_norm", "output_")
        node["add_residual"] = choose_random(rng, ["after", "before"])
    return node | _draw_live_rows(rng, int(np.prod(row_shape)))


def _draw_attention_mask(rng, shape):
    """Return padding on either side, a causal mask or scattered values. Some rows may be masked completely."""
    shape = [choose_random(rng, [dim, 1]) for dim in shape[:3]] + [choose_random(rng, [shape[3]] * 7 + [1])]
    keys = np.arange(shape[3])
    lengths = rng.integers(0, shape[3] + 1, (*shape[:3], 1))
    patterns = [keys < lengths, keys >= lengths, keys <= np.arange(shape[2])[:, None], rng.random(shape) < 0.5]
    fill_value = choose_random(rng, [LOWEST, LOWEST, -np.inf, -5])
    return np.where(np.broadcast_to(choose_random(rng, patterns), shape), 0, fill_value).astype(np.float32)


def _draw_attention_node(rng):
    batch_size = choose_random(rng, [1, 1, 3])
    key_heads = choose_random(rng, [1, 2, 3])
    repeats = choose_random(rng, [1, 1, 2])
    query_count, key_count = (int(rng.integers(1, choose_random(rng, [4, 40, 150, 600]))) for _ in range(2))
    key_channels, value_channels = (choose_random(rng, [1, 5, 8, 12, 32, 64, 80, 130]) for _ in range(2))
    node = {
        "head_repeats": repeats,
        "score_scale": float(np.float32(key_channels**-0.5)),
        "mask_replaces": choose_random(rng, [0, 0, 1]),
        "causal": choose_random(rng, ["none", "none", "first", "last"]),
    }
    for name in "head_order", "output_layout", "row_guard":
        node[name] = choose_random(rng, get_attribute_choices(FusedAttention, name))
    for name, attribute, shape in [
        ("x", "query_layout", (batch_size, key_heads * repeats, query_count, key_channels)),
        ("key", "key_layout", (choose_random(rng, [batch_size, batch_size, 1]), key_heads, key_count, key_channels)),
        ("value", "value_layout", (batch_size, key_heads, key_count, value_channels)),
    ]:
        layout = choose_random(rng, list(HeadLayout))
        node |= {name: create_normal(rng, *shape).transpose(layout.permutation).copy(), attribute: layout.name}
    score_shape = batch_size, key_heads * repeats, query_count, key_count
    if rng.random() < 0.3:
        node["bias"] = create_normal(rng, *(choose_random(rng, [dim, dim, 1]) for dim in score_shape))
    if rng.random() < 0.7:
        node["mask"] = _draw_attention_mask(rng, score_shape)
    return node | _draw_live_rows(rng, batch_size * query_count)


def _draw_rotary_node(rng):
    row_shape = _draw_spatial_shape(rng, 3, choose_random(rng, [4, 500]))
    channels = 2 * choose_random(rng, _CHANNEL_COUNTS)
    x, cosine, sine = (
        create_normal(rng, *(choose_random(rng, [dim, dim, 1]) for dim in row_shape), channels) for _ in range(3)
    )
    layout = choose_random(rng, list(HeadLayout))
    return {"x": x.transpose(layout.permutation).copy(), "cosine": cosine, "sine": sine, "input_layout": layout.name}


def create_random_node(op, seed):
    rng = np.random.default_rng(seed)
    if op is QuantizedConv:
        return _draw_quantized_conv_node(rng)
    if issubclass(op, NormConv):
        return _draw_conv_node(rng, op)
    if op is Rotary:
        return _draw_rotary_node(rng)
    if op is Linear:
        return _draw_linear_node(rng)
    if op is FusedAttention:
        return _draw_attention_node(rng)
    if op is AxisSoftmax:
        return _draw_softmax_node(rng)
    if op is InvertedResidual:
        return _draw_block_node(rng)
    if op in (Reformat, Shuffle):
        return _draw_data_movement_node(rng, op)
    if op in (Pool, Enlarge):
        return _draw_resampling_node(rng, op)
    return _draw_norm_node(rng, op)
