"""The Transposes between NCHW and NHWC are absorbed by Convs, replaced with Reformat, or left to ONNX Runtime."""

import numpy as np
import pytest

from tests.ortnorm.optimizer.passes.conv_models import CONV_2D, optimize_image_model
from tests.support.models import count_ops, create_conv_weights, parse_model


def test_convs_absorb_the_transposes_of_tensors_with_few_channels():
    body = f"c = {CONV_2D} (x, first)  d = {CONV_2D} (c, w)  y = {CONV_2D} (d, last)"
    constants = {
        "first": create_conv_weights(64, 3, 3, 3),
        "w": create_conv_weights(64, 64, 3, 3),
        "last": create_conv_weights(3, 64, 3, 3),
    }
    model = parse_model(f"(float[N,3,H,W] x) => (float[] y) {{ {body} }}", **constants)
    assert count_ops(optimize_image_model(model)) == {"NormConv": 1, "ExtendedConv": 2}


@pytest.mark.parametrize(
    ("group_count", "expected_copies"), [(1, {"Transpose": 1, "Reformat": 1}), (16, {"Reformat": 2})]
)
def test_a_transpose_is_kept_if_the_runtime_fuses_it_into_its_own_conv(group_count, expected_copies):
    body = f"c = Conv <group = {group_count}> (x, box)  d = {CONV_2D} (c, w)  y = {CONV_2D} (d, w)"
    box_filter = np.full((64, 64 // group_count, 3, 3), 1 / 32, np.float32)
    text = f"(float[N,64,H,W] x) => (float[] y) {{ {body} }}"
    model = parse_model(text, box=box_filter, w=create_conv_weights(64, 64, 3, 3))
    assert count_ops(optimize_image_model(model)) == {"Conv": 1, "NormConv": 2} | expected_copies
