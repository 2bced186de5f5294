"""`ortnorm demo`: optimizes residual blocks of a style-transfer network, in TensorFlow's decomposition."""

import statistics
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort

import ortnorm
from ortnorm.tools.measurement.sessions import PROVIDERS, create_session_options, get_default_thread_count
from ortnorm.tools.measurement.timing import Speedup, format_seconds, time_interleaved

_BLOCK_COUNT = 3
_CHANNEL_COUNT = 64
_IMAGE_SIZE = 96
_TOLERANCE = 1e-4
_TIMING_SECONDS = 1.5

_CONV_AND_NORM = """
    padded{n} = Pad <mode = "reflect"> ({x}, pads)
    conv{n} = Conv (padded{n}, weight{n})
    mean{n} = ReduceMean <axes = [2, 3]> (conv{n})
    centered{n} = Sub (conv{n}, mean{n})
    square{n} = Mul (centered{n}, centered{n})
    variance{n} = ReduceMean <axes = [2, 3]> (square{n})
    variance_plus_epsilon{n} = Add (variance{n}, epsilon)
    std{n} = Sqrt (variance_plus_epsilon{n})
    inverse_std{n} = Reciprocal (std{n})
    scale{n} = Mul (inverse_std{n}, gamma{n})
    scaled{n} = Mul (conv{n}, scale{n})
    scaled_mean{n} = Mul (mean{n}, scale{n})
    shift{n} = Sub (beta{n}, scaled_mean{n})
    norm{n} = Add (scaled{n}, shift{n})
"""


def build_demo_model(
    block_count: int = _BLOCK_COUNT, channel_count: int = _CHANNEL_COUNT
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return the model and inputs for it. The weights and the inputs are random, with a fixed seed."""
    body = ""
    for block in range(block_count):
        first_layer = 2 * block
        second_layer = first_layer + 1
        body += _CONV_AND_NORM.format(n=first_layer, x=f"x{block}")
        body += f"relu{block} = Relu (norm{first_layer})"
        body += _CONV_AND_NORM.format(n=second_layer, x=f"relu{block}")
        body += f"x{block + 1} = Add (x{block}, norm{second_layer})"
    input_shape = [1, channel_count, _IMAGE_SIZE, _IMAGE_SIZE]
    constants = "<float epsilon = {1e-5}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}>"
    graph = f"demo (float{input_shape} x0) => (float{input_shape} x{block_count}) {constants} {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')

    rng = np.random.default_rng(0)
    parameter_shapes = {
        "weight": (channel_count, channel_count, 3, 3),
        "gamma": (channel_count, 1, 1),
        "beta": (channel_count, 1, 1),
    }
    for layer in range(2 * block_count):
        for name, shape in parameter_shapes.items():
            mean = 1 if name == "gamma" else 0
            values = rng.standard_normal(shape, np.float32) / 4 + mean
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"{name}{layer}"))
    return model, {"x0": rng.standard_normal(input_shape, np.float32)}


def run_demo() -> bool:
    """Optimize and time the demo model, and return whether the original and the optimized model agree."""
    model, inputs = build_demo_model()
    print(f"{_BLOCK_COUNT} residual blocks of a style-transfer network, on an input of {list(inputs['x0'].shape)}\n")
    result = ortnorm.optimize(model)
    print(result.report)

    options = create_session_options()
    ortnorm.register(options)
    original_session = ort.InferenceSession(model.SerializeToString(), options, PROVIDERS)
    optimized_session = ort.InferenceSession(result.model.SerializeToString(), options, PROVIDERS)
    run_original = partial(original_session.run, None, inputs)
    run_optimized = partial(optimized_session.run, None, inputs)

    [expected] = run_original()
    [actual] = run_optimized()
    relative_error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"\nLargest difference: {relative_error:.1e} of the largest output")

    times = time_interleaved({"ONNX Runtime": run_original, "ortnorm": run_optimized}, _TIMING_SECONDS)
    print(", ".join(f"{name}: {format_seconds(statistics.median(samples))}" for name, samples in times.items()))
    print(f"Speed-up: {Speedup.from_samples(*times.values())}, threads: {get_default_thread_count()}")
    return bool(relative_error <= _TOLERANCE)
