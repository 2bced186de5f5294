"""Builds the models with Convs that the tests of several passes share."""

import numpy as np

from tests.support.models import count_ops, create_conv_weights, optimize_and_compare, parse_model

CONV_1D = "Conv <pads = [3, 3]>"
CONV_2D = "Conv <pads = [1, 1, 1, 1]>"


def create_image_model(body, t_channel_count=64, **constants):
    """Return a model in which `body` computes `t`, the input of a Conv, from `c`, the output of another Conv."""
    text = f"(float[N,64,H,W] x) => (float[] y) {{ c = {CONV_2D} (x, w)  {body}  y = {CONV_2D} (t, last) }}"
    first_weight = create_conv_weights(64, 64, 3, 3)
    last_weight = create_conv_weights(48, t_channel_count, 3, 3)
    return parse_model(text, w=first_weight, last=last_weight, **constants)


def optimize_image_model(model, **options):
    """Return the optimized model, after asserting that it computes the same outputs as `model`."""
    return optimize_and_compare(model, tolerance=5e-5, dim_values={"N": 2, "H": 11, "W": 14}, **options).model


def create_audio_model(body, **constants):
    """Return a model with one spatial axis. `body` may use the weights `w` and `w0` to `w2`, and the vector `a`."""
    weight = create_conv_weights(64, 64, 7)
    defaults = {f"w{index}": np.roll(weight, index) for index in range(3)} | {"w": weight, "a": (64, 1)}
    return parse_model(f"(float[N,64,T] x) => (float[] y) {{ {body} }}", **defaults | constants)


def optimize_audio_model(model, **options):
    """Return the optimized model, after asserting that it computes the same outputs as `model`."""
    return optimize_and_compare(model, tolerance=1e-5, dim_values={"N": 2, "T": 150}, **options).model


def count_compute_ops(model):
    """Return the count of each op type except Reformat."""
    return {op_type: count for op_type, count in count_ops(model).items() if op_type != "Reformat"}
