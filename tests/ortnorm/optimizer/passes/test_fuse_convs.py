"""Which Convs become NormConv, and which adjacent ops they absorb."""

import numpy as np
import pytest

import ortnorm
from tests.ortnorm.optimizer.passes.conv_models import (
    CONV_1D,
    CONV_2D,
    count_compute_ops,
    create_audio_model,
    create_image_model,
    optimize_audio_model,
    optimize_image_model,
)
from tests.support.models import (
    count_custom_convs,
    count_ops,
    create_conv_weights,
    create_seeded_inputs,
    force_conv_fusion,
    get_attributes,
    optimize_and_compare,
    parse_model,
    run_model,
)

NORM_RELU = "n = InstanceNormalization (x, g, b)  r = Relu (n)"
NORM_RELU_CONV = f"{NORM_RELU}  y = {CONV_2D} (r, w)"
BATCH_NORM_CONV = f"n = BatchNormalization (x, g, b, b, g)  y = {CONV_2D} (n, w)"


def create_block(body, shape="N,64,H,W", **constants):
    defaults = {"g": (64,), "b": (64,), "w": create_conv_weights(64, 64, 3, 3), "pads": np.array([0, 0, 1, 1] * 2)}
    return parse_model(f"(float[{shape}] x) => (float[] y) {{ {body} }}", **defaults | constants)


def optimize_block(model, **options):
    return optimize_and_compare(model, tolerance=5e-5, dim_values={"N": 2, "H": 9, "W": 14}, **options)


# Prologues and epilogues


def test_a_residual_block_has_no_internal_copies():
    body = f"""{NORM_RELU}  p = Pad <mode = "reflect"> (r, pads)  c = Conv (p, w, b)
        m = InstanceNormalization (c, g, b)  s = Relu (m)  d = {CONV_2D} (s, w)  a = Add (d, x)  y = Relu (a)"""
    result = optimize_block(create_block(body))
    assert count_ops(result.model) == {"NormConv": 2, "Reformat": 2}
    assert result.report.counts() == {"instance norm": 2, "convolution": 2}
    assert "NormConv (Relu, reflect Pad, 3x3 Conv)" in result.report.explain()


def test_the_weight_initializer_is_unchanged():
    model = create_block(NORM_RELU_CONV)
    [expected] = (tensor for tensor in model.graph.initializer if tensor.name == "w")
    [actual] = (tensor for tensor in optimize_block(model).model.graph.initializer if tensor.name == "w")
    assert actual == expected


@pytest.mark.parametrize(
    ("attributes", "is_absorbed"),
    [
        ('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"', True),
        ('mode = "nearest"', True),
        ('coordinate_transformation_mode = "asymmetric", nearest_mode = "ceil"', False),
        ('coordinate_transformation_mode = "align_corners"', False),
        ('mode = "linear"', False),
    ],
)
def test_only_a_resize_that_repeats_pixels_is_absorbed(attributes, is_absorbed):
    body = f'{NORM_RELU}  u = Resize <{attributes}> (r, "", scales)  y = {CONV_2D} (u, w)'
    model = create_block(body, scales=np.float32([1, 1, 3, 3]))
    assert {"Resize", "Enlarge"}.isdisjoint(count_ops(optimize_block(model).model)) == is_absorbed


def test_an_inference_batch_norm_is_applied_before_the_zero_padding():
    assert count_ops(optimize_block(create_block(BATCH_NORM_CONV)).model) == {"NormConv": 1, "Reformat": 2}


def test_a_training_batch_norm_is_absorbed():
    body = f"n, m, v = BatchNormalization <training_mode = 1> (x, g, b, b2, g2)  y = {CONV_2D} (n, w)"
    optimized = optimize_block(create_block(body, b2=(64,), g2=(64,))).model
    assert get_attributes(optimized, "NormConv")["statistics"] == "batch"


def test_a_batch_norm_may_have_unnamed_optional_outputs():
    model = create_block(BATCH_NORM_CONV)
    model.graph.node[0].output.extend(["", ""])
    assert ortnorm.optimize(model).model.graph.output == model.graph.output


@pytest.mark.parametrize("pad", ['Pad <mode = "edge"> (r, pads)', "Pad (r, pads, one)", "Pad (r, pads)"])
def test_a_padded_conv_after_a_pad_is_fused(pad):
    model = create_block(f"{NORM_RELU}  p = {pad}  y = {CONV_2D} (p, w)", one=1.0)
    assert "NormConv" in count_ops(optimize_block(model).model)


@pytest.mark.parametrize("mean", ["GlobalAveragePool (c)", "ReduceMean (c, spatial_axes)"])
@pytest.mark.parametrize("product", ["Mul (c, g)", "Mul (g, c)"])
def test_a_squeeze_and_excite_gate_is_absorbed(mean, product):
    body = f"m = {mean}  e = Conv (m, pointwise)  g = Sigmoid (e)  t = {product}"
    model = create_image_model(body, pointwise=create_conv_weights(64, 64, 1, 1), spatial_axes=np.array([-1, 2]))
    op_counts = count_ops(optimize_image_model(model))
    assert op_counts["Moments"] == 1
    assert "Mul" not in op_counts
    assert op_counts["Reformat"] == 2


@pytest.mark.parametrize(("input_count", "is_absorbed"), [(2, True), (5, True), (6, False)])
def test_a_concat_of_at_most_five_inputs_is_absorbed(input_count, is_absorbed):
    extra_input_count = input_count - 1
    body = f"d = {CONV_2D} (c, w2)  j = Concat <axis = 1> (c{', d' * extra_input_count})  t = Relu (j)"
    model = create_image_model(body, 64 + 24 * extra_input_count, w2=create_conv_weights(24, 64, 3, 3))
    assert ("Concat" not in count_ops(optimize_image_model(model))) == is_absorbed


def test_a_concat_before_an_instance_norm_is_kept():
    model = create_image_model("j = Concat <axis = 1> (c, x)  t = InstanceNormalization (j, g, g)", 128, g=(128,))
    assert "Concat" in count_ops(optimize_image_model(model))


def test_a_concat_along_a_spatial_axis_is_kept():
    assert "Concat" in count_ops(optimize_image_model(create_image_model("t = Concat <axis = 2> (c, x)")))


@pytest.mark.parametrize(
    ("activation", "decomposition"),
    [
        ("PRelu", "t = LeakyRelu <alpha = 0.1> (x)"),
        ("Elu", "t = Elu <alpha = 0.7> (x)"),
        ("Swish", "s = Sigmoid (x)  t = Mul (x, s)"),
        ("Snake", "m = Mul (a, x)  s = Sin (m)  p = Mul (s, s)  d = Div (p, a)  t = Add (x, d)"),
    ],
)
def test_an_activation_whose_input_is_also_the_residual_is_absorbed(activation, decomposition):
    model = create_audio_model(f"{decomposition}  c = {CONV_1D} (t, w)  y = Add (c, x)")
    optimized = optimize_audio_model(model)
    assert count_compute_ops(optimized) == {"NormConv": 1}
    assert get_attributes(optimized, "NormConv")["activation"] == activation
    assert get_attributes(optimize_audio_model(model, skip=["activation"]), "NormConv")["activation"] == "None"


def test_an_activation_that_several_convs_consume_is_absorbed():
    model = create_audio_model(f"t = Elu (x)  c = {CONV_1D} (t, w)  d = {CONV_1D} (t, w1)  y = Add (c, d)")
    assert count_compute_ops(optimize_audio_model(model)) == {"NormConv": 2}


def test_an_activation_with_a_non_conv_consumer_is_kept():
    model = create_audio_model(f"t = Elu (x)  c = {CONV_1D} (t, w)  y = Add (c, t)")
    assert get_attributes(optimize_audio_model(model), "NormConv")["activation"] == "None"


# Geometry


@pytest.mark.parametrize(
    ("conv", "kernel_shape"),
    [
        ('Conv <auto_pad = "SAME_UPPER">', (3, 3)),
        ('Conv <auto_pad = "SAME_UPPER", strides = [2, 2]>', (3, 3)),
        ('Conv <auto_pad = "SAME_LOWER", strides = [2, 2]>', (4, 5)),
        ('Conv <auto_pad = "VALID", strides = [3, 3]>', (2, 7)),
        ("Conv <pads = [0, 1, 2, 3]>", (3, 3)),
        ("Conv <pads = [2, 2, 2, 2], dilations = [2, 2]>", (3, 3)),
        ("ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]>", (3, 3)),
        ("ConvTranspose <strides = [2, 2], output_padding = [0, 1]>", (2, 4)),
    ],
)
def test_pads_strides_and_dilations_are_supported(conv, kernel_shape):
    weight = create_conv_weights(64, 64, *kernel_shape)
    model = create_block(f"{NORM_RELU}  y = {conv} (r, w, b)", "2,64,9,14", w=weight)
    with force_conv_fusion():
        assert "NormConv" in count_ops(optimize_block(model).model)


@pytest.mark.parametrize(
    ("conv", "weight_shape"),
    [
        ("Conv <group = 64, pads = [2, 2, 2, 2]>", (64, 1, 5, 5)),
        ("Conv <group = 64, strides = [2, 1]>", (64, 1, 3, 3)),
        ("Conv <group = 2>", (64, 32, 3, 3)),
        ("Conv <dilations = [1, 2]>", (64, 64, 3, 3)),
        ("Conv <strides = [1, 2]>", (64, 64, 3, 3)),
        ("ConvTranspose <strides = [2, 1], output_padding = [1, 0]>", (64, 64, 3, 3)),
        ("ConvTranspose <group = 2, strides = [2, 2]>", (64, 32, 4, 4)),
    ],
)
def test_groups_and_per_axis_strides_and_dilations_use_extended_conv(conv, weight_shape):
    model = create_image_model(f"t = {conv} (c, w2)", w2=create_conv_weights(*weight_shape))
    assert count_ops(optimize_image_model(model)) == {"NormConv": 2, "ExtendedConv": 1, "Reformat": 2}


def test_a_3d_conv_is_fused():
    body = f"{NORM_RELU}  y = Conv <pads = [1, 1, 1, 1, 1, 1]> (r, w)"
    model = create_block(body, "N,64,D,H,W", w=create_conv_weights(32, 64, 3, 3, 3))
    assert count_ops(optimize_block(model).model) == {"NormConv": 1, "Reformat": 2}


# Selection


def test_a_3d_conv_with_a_kernel_depth_of_1_is_selected_without_a_norm():
    body = "y = Conv <pads = [0, 1, 1, 0, 1, 1]> (x, w)"
    model = create_block(body, "1,64,4,32,32", w=create_conv_weights(64, 64, 1, 3, 3))
    assert "NormConv" in count_ops(optimize_block(model).model)


def test_a_small_conv_is_kept_and_the_report_gives_the_reason():
    result = optimize_block(create_block(NORM_RELU_CONV, "1,64,2,2"))
    assert "NormConv" not in count_ops(result.model)
    assert "NormConv would not pay" in result.report.explain()


@pytest.mark.parametrize("options", [{"skip": ["conv"]}, {"target": "onnx"}])
def test_conv_fusion_can_be_disabled(options):
    assert count_ops(optimize_block(create_block(NORM_RELU_CONV), **options).model)["Conv"] == 1


def test_a_fixed_input_shape_changes_the_selection():
    result = ortnorm.optimize(create_block(NORM_RELU_CONV), input_shapes={"x": (1, 64, 2, 2)})
    assert "NormConv" not in count_ops(result.model)


# Layouts around fused Convs


def test_a_channels_last_model_needs_no_transposes():
    body = f"""t = Transpose <perm = [0, 3, 1, 2]> (x)  c = {CONV_2D} (t, w)  u = Transpose <perm = [0, 2, 3, 1]> (c)
        j = Concat <axis = -1> (u, x)  e = Elu (j)  v = Transpose <perm = [0, 3, 1, 2]> (e)  d = {CONV_2D} (v, w2)
        y = Transpose <perm = [0, 2, 3, 1]> (d)"""
    model = create_block(body, "N,H,W,64", w2=create_conv_weights(64, 128, 3, 3))
    assert {"Transpose", "Reformat"}.isdisjoint(count_ops(optimize_block(model).model))


def test_the_layout_propagates_through_elementwise_ops_and_their_constants():
    body = f"""c = {CONV_2D} (x, w)  t = Tanh (c)  m = Mul (t, s)  j = Concat <axis = 1> (m, t)
        p = Pad <mode = "edge"> (j, pads)  e = Elu (p)  y = Conv (e, w2)"""
    model = create_block(body, s=(64, 1, 1), w2=create_conv_weights(64, 128, 3, 3))
    assert count_ops(optimize_block(model).model)["Reformat"] == 2


def test_flattening_pixels_to_tokens_needs_no_transpose():
    body = f"c = {CONV_2D} (x, w)  f = Reshape (c, token_shape)  y = Transpose <perm = [0, 2, 1]> (f)"
    model = create_block(body, token_shape=np.array([0, 0, -1]))
    assert count_ops(optimize_block(model).model)["Reformat"] == 1


# Rounding sensitivity

# `create_conv_norm_stack` fills in `index`.
ROW_NORM = "n{index} = LayerNormalization (t{index}, one)"
TRANSPOSED_NORM = """u{{index}} = Transpose <perm = {perm}> (t{{index}})
    m{{index}} = LayerNormalization (u{{index}}, one)  n{{index}} = Transpose <perm = {inverse}> (m{{index}})"""
COLUMN_NORM = TRANSPOSED_NORM.format(perm=[0, 1, 3, 2], inverse=[0, 1, 3, 2])
CHANNEL_NORM = TRANSPOSED_NORM.format(perm=[0, 2, 3, 1], inverse=[0, 3, 1, 2])


def create_conv_norm_stack(norm, padding):
    layers = [
        f"""c{index} = Conv <pads = {[padding] * 4}> (x{index}, w)  t{index} = Tanh (c{index})
        {norm.format(index=index)}  x{index + 1} = Exp (n{index})"""
        for index in range(3)
    ]
    text = f"(float[1,64,H,W] x0) => (float[] x3) {{ {' '.join(layers)} }}"
    return parse_model(text, w=create_conv_weights(64, 64, 3, 3), one=np.float32([1]))


@pytest.mark.parametrize("norm", [ROW_NORM, COLUMN_NORM], ids=["rows", "columns"])
def test_constant_rows_stay_constant_through_norms_over_single_rows(norm):
    model = create_conv_norm_stack(norm, padding=0)
    x = create_seeded_inputs(model, H=40, W=40)["x0"]
    x[:, :, :20] = 0.7
    x[..., :20] = 0.7
    result = ortnorm.optimize(model)
    y = run_model(result.model, {"x0": x})["x3"]
    np.testing.assert_array_equal(y[:, :, :10] if norm == ROW_NORM else y[..., :10], 1)
    assert "would amplify its rounding" in result.report.explain()


@pytest.mark.parametrize(("norm", "padding"), [(ROW_NORM, 1), (CHANNEL_NORM, 0)], ids=["zero padding", "channels"])
def test_a_conv_is_fused_if_no_norm_can_receive_a_constant_row(norm, padding):
    assert count_custom_convs(ortnorm.optimize(create_conv_norm_stack(norm, padding)).model) == 3


def test_a_division_that_must_be_exact_is_not_absorbed():
    body = "d = Div (x, divisor)  t = Relu (d)  c = Conv (t, halves)  m = Add (c, x)  y = Floor (m)"
    model = create_audio_model(body, divisor=255.0, halves=np.full((64, 64, 1), 0.5, np.float32))
    assert "Div" in count_ops(ortnorm.optimize(model, check=False).model)
