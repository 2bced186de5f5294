"""Each custom op accepts every input shape that ONNX Runtime accepts for the nodes that it replaces.

A graph generator takes an RNG and a spatial rank, and returns a graph body in ONNX's text syntax and its constants.
"""

import itertools

import numpy as np
import pytest

import ortnorm
from ortnorm.schemas.registry import OPS
from ortnorm.small_models import create_plain_session
from tests.support.models import count_ops, create_conv_weights, force_conv_fusion, force_linear_fusion, parse_model
from tests.support.native import compute_relative_error
from tests.support.quantized import create_integer_weights, write_integer_conv

CHANNEL_COUNT = 16
MAX_EXTENTS = {1: 12, 2: 5, 3: 3}
"""The largest spatial extent that is tested, by spatial rank."""


def generate_window(rng, rank, max_kernel_size=4):
    """Return a kernel shape, and the text of matching `strides` and `pads` attributes."""
    kernel_shape = rng.integers(1, max_kernel_size + 1, rank)
    pads = rng.integers(0, np.tile(kernel_shape, 2))
    if rng.integers(2) == 0:
        pads[:] = 0
    return kernel_shape, f"strides = {rng.integers(1, 4, rank).tolist()}, pads = {pads.tolist()}"


def generate_pad(rng, rank):
    """Return the `mode` and `pads` of a Pad of the spatial axes."""
    spatial_pads = rng.integers(0, 3, (2, rank))
    return rng.choice(["constant", "reflect", "edge"]), np.pad(spatial_pads, [(0, 0), (2, 0)]).ravel()


def generate_conv(rng, rank):
    kernel_shape, attributes = generate_window(rng, rank)
    op_type = rng.choice(["Conv", "Conv", "ConvTranspose"])
    if op_type == "Conv":
        attributes += f", dilations = {rng.integers(1, 3, rank).tolist()}"
        attributes = rng.choice([attributes, attributes, 'auto_pad = "SAME_UPPER"', 'auto_pad = "VALID"'])
    group_count = rng.choice([1, 1, 2, CHANNEL_COUNT])
    mode, pads = generate_pad(rng, rank)
    prologue = rng.choice(
        [
            "t = Identity (x)",
            "t = InstanceNormalization (x, g, g)",
            f't = Pad <mode = "{mode}"> (x, pads)',
            't = Resize (x, "", double_scales)',
        ]
    )
    constants = {"w": create_conv_weights(CHANNEL_COUNT, CHANNEL_COUNT // group_count, *kernel_shape), "pads": pads}
    return f"{prologue}  y = {op_type} <{attributes}, group = {group_count}> (t, w, g)", constants


def generate_quantized_conv(rng, rank):
    kernel_shape, attributes = generate_window(rng, rank)
    group_count = rng.choice([1, 1, 2, CHANNEL_COUNT])
    attributes = f"<{attributes}, dilations = {rng.integers(1, 3, rank).tolist()}, group = {group_count}>"
    weights = create_integer_weights(CHANNEL_COUNT, CHANNEL_COUNT // group_count, *kernel_shape)
    return write_integer_conv("x", "y", attributes), weights


def surround_with_convs(node, rank, output_channels=CHANNEL_COUNT):
    body = f"c = Conv <pads = {[1] * 2 * rank}> (x, w)  {node}  y = Conv <pads = {[1] * 2 * rank}> (t, w2)"
    return body, {
        "w": create_conv_weights(CHANNEL_COUNT, CHANNEL_COUNT, *[3] * rank),
        "w2": create_conv_weights(8, output_channels, *[3] * rank),
    }


def generate_pool(rng, rank):
    kernel_shape, attributes = generate_window(rng, rank, max_kernel_size=5)
    op_type = rng.choice(["MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1, "])
    return surround_with_convs(f"t = {op_type}kernel_shape = {kernel_shape.tolist()}, {attributes}> (c)", rank)


def generate_resize(rng, rank):
    coordinates = rng.choice(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
    attributes = rng.choice(['mode = "nearest"', f'mode = "linear", coordinate_transformation_mode = "{coordinates}"'])
    return surround_with_convs(f't = Resize <{attributes}> (c, "", double_scales)', rank)


def generate_shuffle(rng, rank):
    op_type, output_channels = [("DepthToSpace", CHANNEL_COUNT // 4), ("SpaceToDepth", CHANNEL_COUNT * 4)][
        rng.integers(2)
    ]
    return surround_with_convs(f"t = {op_type} <blocksize = 2> (c)", rank, output_channels)


def generate_mean(rng, rank):
    return surround_with_convs("m = GlobalAveragePool (c)  t = Sub (c, m)", rank)


def create_padded_norm_generator(norm):
    def generate_padded_norm(rng, rank):
        mode, pads = generate_pad(rng, rank)
        return f'n = {norm}  r = Relu (n)  y = Pad <mode = "{mode}"> (r, pads)', {"pads": pads}

    return generate_padded_norm


def generate_layer_norm(rng, rank):
    return f"y = LayerNormalization <axis = {rng.integers(1, rank + 2)}> (x, one)", {"one": np.float32([1.5])}


def generate_l2_norm(rng, rank):
    return f"y = LpNormalization <axis = {rng.integers(1, rank + 2)}> (x)", {}


def generate_modulated_norm(rng, rank):
    return "n = InstanceNormalization (x, g, g)  s = Tanh (x)  m = Mul (n, s)  y = Add (m, x)", {}


def generate_response_norm(rng, rank):
    body = """norm = ReduceL2 (x, spatial_axes)  mean = ReduceMean (norm, channel_axis)
        divisor = Add (mean, epsilon)  ratio = Div (norm, divisor)  scaled = Mul (x, ratio)  y = Add (scaled, x)"""
    return body, {"spatial_axes": np.arange(2, rank + 2), "channel_axis": np.array([1]), "epsilon": 1e-6}


def generate_block(rng, rank):
    kernel_shape, attributes = generate_window(rng, rank)
    gate = "m = GlobalAveragePool (d)  s = Conv (m, w)  e = Conv (s, w)  f = Sigmoid (e)  t = Mul (d, f)"
    body = f"""a = Conv (x, w, g)  d = Conv <{attributes}, group = {CHANNEL_COUNT}> (a, depthwise, g)
        {rng.choice([gate, "t = Relu (d)"])}  y = Conv (t, w)"""
    return body, {
        "w": create_conv_weights(CHANNEL_COUNT, CHANNEL_COUNT, *[1] * rank),
        "depthwise": create_conv_weights(CHANNEL_COUNT, 1, *kernel_shape),
    }


def generate_softmax(rng, rank):
    return "y = Softmax <axis = 1> (x)", {}


SPLIT_HEADS = "t = Transpose <perm = [0, 2, 1]> (x)  r = Reshape (t, heads)  h = Transpose <perm = [0, 2, 1, 3]> (r)"
HEAD_CONSTANTS = {"heads": np.array([0, 0, 2, CHANNEL_COUNT // 2])}


def generate_linear(rng, rank):
    epilogue = rng.choice(["y = Relu (p)", "s = Add (p, t)  y = LayerNormalization (s, g, g)"])
    body = f"t = Transpose <perm = {[0, *range(2, rank + 2), 1]}> (x)  p = MatMul (t, w)  {epilogue}"
    return body, {"w": create_conv_weights(CHANNEL_COUNT, CHANNEL_COUNT)}


def generate_attention(rng, rank):
    body = "k = Transpose <perm = [0, 1, 3, 2]> (h)  s = MatMul (h, k)  p = Softmax (s)  y = MatMul (p, h)"
    return f"{SPLIT_HEADS}  {body}", HEAD_CONSTANTS


def generate_rotary(rng, rank):
    body = """low, high = Split <axis = -1, num_outputs = 2> (h)  n = Neg (high)  rotated = Concat <axis = -1> (n, low)
        c = Cos (h)  s = Sin (h)  a = Mul (h, c)  b = Mul (rotated, s)  y = Add (a, b)"""
    return f"{SPLIT_HEADS}  {body}", HEAD_CONSTANTS


FIXED_RANKS = {"Shuffle": 2, "FusedAttention": 1, "Rotary": 1}
GRAPH_GENERATORS = {
    "Linear": generate_linear,
    "FusedAttention": generate_attention,
    "Rotary": generate_rotary,
    "InvertedResidual": generate_block,
    "AxisSoftmax": generate_softmax,
    "NormConv": generate_conv,
    "ExtendedConv": generate_conv,
    "QuantizedConv": generate_quantized_conv,
    "Reformat": generate_conv,
    "Pool": generate_pool,
    "Enlarge": generate_resize,
    "Shuffle": generate_shuffle,
    "Moments": generate_mean,
    "InstanceNormAffine": create_padded_norm_generator("InstanceNormalization (x, g, g)"),
    "FusedBatchNorm": create_padded_norm_generator("BatchNormalization (x, g, g, g, g)"),
    "LayerNormAffine": generate_layer_norm,
    "ClampedNorm": generate_l2_norm,
    "ModulatedNorm": generate_modulated_norm,
    "GlobalResponseNorm": generate_response_norm,
}


def compare_at_small_shapes(original, optimized, rank, rng):
    """Assert equal outputs for each small input shape that `original` accepts, and return the count of those."""
    original_session = create_plain_session(original)
    optimized_session = create_plain_session(optimized)
    run_count = 0
    # ONNX Runtime's ConvTranspose crashes on an empty spatial axis.
    min_extent = 1 if "ConvTranspose" in count_ops(original) else 0
    extents = range(min_extent, MAX_EXTENTS[rank] + 1)
    for batch_size, *spatial_shape in itertools.product([0, 2], *[extents] * rank):
        feeds = {"x": rng.standard_normal((batch_size, CHANNEL_COUNT, *spatial_shape), np.float32)}
        try:
            [expected] = original_session.run(None, feeds)
        except Exception:
            continue
        [actual] = optimized_session.run(None, feeds)
        assert compute_relative_error(actual, expected) < 2e-4, feeds["x"].shape
        run_count += 1
    return run_count


@pytest.mark.parametrize("op_name", OPS)
def test_the_op_matches_the_original_at_every_small_shape(op_name):
    run_count = 0
    for seed in range(60 if op_name in ("NormConv", "ExtendedConv", "Pool") else 12):
        rng = np.random.default_rng([seed, *op_name.encode()])
        rank = FIXED_RANKS.get(op_name) or int(rng.choice([1, 1, 2, 2, 3]))
        body, constants = GRAPH_GENERATORS[op_name](rng, rank)
        signature = f"(float[N,{CHANNEL_COUNT},{','.join('DHW'[-rank:])}] x) => (float[] y)"
        constants |= {"g": (CHANNEL_COUNT,), "double_scales": np.float32([1, 1, *[2] * rank])}
        original = parse_model(f"{signature} {{ {body} }}", int(rng.choice([18, 22])), **constants)
        with force_conv_fusion(), force_linear_fusion():
            optimized = ortnorm.optimize(original, check=False).model
        if op_name in count_ops(optimized):
            run_count += compare_at_small_shapes(original, optimized, rank, rng)
    assert run_count > 20
