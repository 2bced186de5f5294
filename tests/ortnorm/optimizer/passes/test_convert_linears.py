"""Outside a transformer, only a product that is large enough to pay becomes a Linear."""

import pytest

from tests.support.models import count_ops, create_conv_weights, optimize_and_compare, parse_model


@pytest.mark.parametrize(
    ("row_shape", "channels", "is_converted"),
    [("N", 64, False), ("N", 512, True), ("N,S", 64, True), ("N,S", 8, False)],
)
def test_the_size_of_a_product_decides(row_shape, channels, is_converted):
    text = f"(float[{row_shape},{channels}] x) => (float[] y) {{ p = MatMul (x, w)  y = Add (p, b) }}"
    result = optimize_and_compare(parse_model(text, w=create_conv_weights(channels, channels), b=(channels,)))
    assert ("Linear" in count_ops(result.model)) == is_converted
