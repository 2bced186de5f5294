"""Time random layers against ONNX Runtime. Each is optimized with symbolic dims, and then run at a random size."""

import math
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import typer

import ortnorm
from benchmarks.common import ORT, ORTNORM, format_shape, print_table
from ortnorm.io.datasets import Tensors
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.sessions import PROVIDERS, create_session_options
from ortnorm.tools.measurement.timing import Speedup, format_seconds, time_interleaved

_CHANNEL_COUNTS = (3, 8, 16, 24, 32, 64, 96, 128, 256, 512)
_DIMS_BY_SPATIAL_RANK = {
    1: (1, 2, 5, 16, 50, 300, 2000, 20_000),
    2: (1, 2, 3, 4, 7, 14, 33, 64, 150, 300),
    3: (1, 2, 4, 9, 20, 40),
}
_KERNEL_SIZES_BY_SPATIAL_RANK = {1: (1, 3, 5, 7, 11), 2: (1, 3, 3, 5), 3: (1, 3)}
_DILATIONS = (1, 1, 1, 1, 2, 4, 12, 36)
_BLOCK_COUNT = 3
_POOL_OUTER_CHANNELS = 16
_MAX_MULTIPLY_ADD_COUNT = 2e9
_MAX_ELEMENT_COUNT = 8e6
_SHORT_RUN_SECONDS = 1e-4
"""Cases that take at most this long are reported separately, and excluded from the geometric mean."""
_LISTED_CASE_COUNT = 8
_MIN_ROUND_COUNT = 5


class LayerCase(NamedTuple):
    name: str
    body: str
    """The nodes that compute `y` from `x`, in ONNX's text syntax."""
    input_shape: list[int]
    constants: Tensors
    multiply_add_count: float = 0


class CaseResult(NamedTuple):
    name: str
    input_shape: list[int]
    speedup: float
    max_seconds: float
    """The median time of the slower runtime."""


def _sample_input_shape(rng: np.random.Generator, spatial_rank: int, channel_count: int) -> list[int]:
    distinct_dim_count = spatial_rank if rng.random() < 0.4 else 1
    dims = rng.choice(_DIMS_BY_SPATIAL_RANK[spatial_rank], distinct_dim_count)
    batch_size = int(rng.choice([1, 1, 1, 4, 32, 32, 2000]))
    return [batch_size, channel_count, *np.resize(dims, spatial_rank).tolist()]


def sample_weights(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))


def _sample_conv_case(rng: np.random.Generator) -> LayerCase:
    """Return three convolutions. The second may be grouped or dilated, and the third strided or transposed."""
    spatial_rank = int(rng.choice([1, 2, 2, 2, 3]))
    channels = int(rng.choice(_CHANNEL_COUNTS))
    kernel_size = int(rng.choice(_KERNEL_SIZES_BY_SPATIAL_RANK[spatial_rank]))
    stride = int(rng.choice([1, 1, 2]))
    group_count = int(rng.choice([1, 1, channels, math.gcd(channels, 4), max(channels // 8, 1)]))
    last_op_type = rng.choice(["Conv", "Conv", "ConvTranspose"])
    activation = rng.choice(["Relu", "HardSwish", "Elu"])
    input_shape = _sample_input_shape(rng, spatial_rank, channels)
    pads = [kernel_size // 2] * 2 * spatial_rank
    dilation = int(rng.choice(_DILATIONS))
    body = f"""
        a = Conv <pads = {pads}> (x, u)
        b = {activation} (a)
        c = Conv <pads = {[pad * dilation for pad in pads]}, dilations = {[dilation] * spatial_rank},
                  group = {group_count}> (b, v)
        d = Add (c, x)
        e = {activation} (d)
        y = {last_op_type} <pads = {pads}, strides = {[stride] * spatial_rank}> (e, w)
    """
    kernel_shape = [kernel_size] * spatial_rank
    constants = {
        "u": sample_weights(rng, channels, channels, *kernel_shape),
        "v": sample_weights(rng, channels, channels // group_count, *kernel_shape),
        "w": sample_weights(rng, channels, channels, *kernel_shape),
    }
    name = f"{kernel_size} taps, {activation}, {group_count} groups at dilation {dilation}"
    name += f", {last_op_type} at stride {stride}"
    multiply_add_count = 3 * math.prod(input_shape) * channels * math.prod(kernel_shape)
    return LayerCase(name, body, input_shape, constants, multiply_add_count)


def _sample_separable_case(rng: np.random.Generator) -> LayerCase:
    """Return a stack of inverted residual blocks, which may have squeeze-and-excite."""
    spatial_rank = int(rng.choice([1, 2, 2, 2]))
    channels = int(rng.choice(_CHANNEL_COUNTS[1:]))
    hidden_channels = channels * int(rng.choice([1, 2, 4, 6]))
    kernel_size = int(rng.choice([3, 3, 5, 7]))
    dilation = int(rng.choice(_DILATIONS))
    activation = rng.choice(["Relu", "HardSwish"])
    has_gate = rng.random() < 0.4
    window = f"pads = {[kernel_size // 2 * dilation] * 2 * spatial_rank}, dilations = {[dilation] * spatial_rank}"
    gate = """m{0} = GlobalAveragePool (d{0})  s{0} = Conv (m{0}, squeeze)  t{0} = Relu (s{0})
              e{0} = Conv (t{0}, excite)  f{0} = HardSigmoid (e{0})  g{0} = Mul (d{0}, f{0})"""
    body = "x0 = Identity (x)"
    for index in range(_BLOCK_COUNT):
        body += f"""
            a{index} = Conv (x{index}, expand)  b{index} = {activation} (a{index})
            c{index} = Conv <{window}, group = {hidden_channels}> (b{index}, depthwise)
            d{index} = {activation} (c{index})
            {gate.format(index) if has_gate else ""}
            p{index} = Conv ({"g" if has_gate else "d"}{index}, project)  x{index + 1} = Add (p{index}, x{index})
        """
    body += f"y = Identity (x{_BLOCK_COUNT})"
    ones = [1] * spatial_rank
    constants = {
        "expand": sample_weights(rng, hidden_channels, channels, *ones),
        "depthwise": sample_weights(rng, hidden_channels, 1, *[kernel_size] * spatial_rank),
        "squeeze": sample_weights(rng, channels // 4, hidden_channels, *ones),
        "excite": sample_weights(rng, hidden_channels, channels // 4, *ones),
        "project": sample_weights(rng, channels, hidden_channels, *ones),
    }
    input_shape = _sample_input_shape(rng, spatial_rank, channels)
    name = f"blocks of {hidden_channels}, {kernel_size} taps at dilation {dilation}, {activation}{', gate' * has_gate}"
    multiply_add_count = _BLOCK_COUNT * 2 * math.prod(input_shape) * hidden_channels
    return LayerCase(name, body, input_shape, constants, multiply_add_count)


def _sample_pool_case(rng: np.random.Generator) -> LayerCase:
    """Return a pool between two convolutions, which decide its layout."""
    spatial_rank = int(rng.choice([1, 2, 2, 2, 3]))
    channels = int(rng.choice([1, 2, *_CHANNEL_COUNTS[:6]]))
    window_size = int(rng.choice([3, 5] if spatial_rank == 3 else [3, 5, 13, 31]))
    stride = int(rng.choice([1, 1, 2, 4]))
    op_type = rng.choice(["MaxPool", "AveragePool"])
    body = f"""
        a = Conv <pads = {[1] * 2 * spatial_rank}> (x, u)
        b = {op_type} <kernel_shape = {[window_size] * spatial_rank}, strides = {[stride] * spatial_rank},
                       pads = {[window_size // 2] * 2 * spatial_rank}> (a)
        y = Conv <pads = {[1] * 2 * spatial_rank}> (b, v)
    """
    constants = {
        "u": sample_weights(rng, channels, _POOL_OUTER_CHANNELS, *[3] * spatial_rank),
        "v": sample_weights(rng, _POOL_OUTER_CHANNELS, channels, *[3] * spatial_rank),
    }
    input_shape = _sample_input_shape(rng, spatial_rank, _POOL_OUTER_CHANNELS)
    name = f"{op_type} of {window_size} at stride {stride}, on {channels} channels"
    return LayerCase(name, body, input_shape, constants, 2 * math.prod(input_shape) * channels * 3**spatial_rank)


def _sample_softmax_case(rng: np.random.Generator) -> LayerCase:
    input_shape = _sample_input_shape(rng, int(rng.integers(1, 4)), int(rng.choice([2, 4, 21, 32])))
    return LayerCase("Softmax over the channels", "y = Softmax <axis = 1> (x)", input_shape, {})


def _sample_instance_norm_case(rng: np.random.Generator) -> LayerCase:
    spatial_rank = int(rng.integers(1, 4))
    channels = int(rng.choice(_CHANNEL_COUNTS))
    input_shape = _sample_input_shape(rng, spatial_rank, channels)
    body = "n = InstanceNormalization (x, g, g)  y = Relu (n)"
    return LayerCase("instance norm", body, input_shape, {"g": sample_weights(rng, channels)})


def _sample_scalar_arithmetic_case(rng: np.random.Generator) -> LayerCase:
    input_shape = [int(rng.choice([1, 8])), int(rng.choice([100, 16_000, 320_000]))]
    constants: Tensors = {"a": np.full(1, 0.3, np.float32), "b": np.full(1, 1.7, np.float32)}
    return LayerCase("(x - a) / b", "s = Sub (x, a)  y = Div (s, b)", input_shape, constants)


def _sample_quantized_case(rng: np.random.Generator) -> LayerCase:
    channels = int(rng.choice(_CHANNEL_COUNTS))
    input_shape = _sample_input_shape(rng, 2, channels)
    body = """
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        q = QuantizeLinear (a, s, z)
        d = DequantizeLinear (q, s, z)
        y = Conv <pads = [1, 1, 1, 1]> (d, w)
    """
    constants: Tensors = {
        "s": rng.uniform(0.02, 0.04, channels).astype(np.float32),
        "z": np.zeros(channels, np.int8),
        "w": sample_weights(rng, channels, channels, 3, 3),
    }
    multiply_add_count = 2 * math.prod(input_shape) * channels * 3 * 3
    return LayerCase("per-channel QDQ between Convs", body, input_shape, constants, multiply_add_count)


_CASE_SAMPLERS: list[Callable[[np.random.Generator], LayerCase]] = [
    *[_sample_conv_case] * 7,
    *[_sample_separable_case] * 3,
    *[_sample_pool_case] * 2,
    _sample_softmax_case,
    _sample_instance_norm_case,
    _sample_scalar_arithmetic_case,
    _sample_quantized_case,
]


def _is_too_large(case: LayerCase) -> bool:
    element_count = max(math.prod(case.input_shape), *(constant.size for constant in case.constants.values()), 0)
    return case.multiply_add_count > _MAX_MULTIPLY_ADD_COUNT or element_count > _MAX_ELEMENT_COUNT


def build_model(case: LayerCase) -> bytes:
    """Return the serialized model of `case`. All input dims except the channel count are symbolic."""
    spatial_rank = len(case.input_shape) - 2
    dims = ["N", str(case.input_shape[1]), *"DHW"[-spatial_rank:]] if spatial_rank else ["N", "T"]
    header = f'<ir_version: 8, opset_import: ["": 17]> layer (float[{",".join(dims)}] x) => (float[] y)'
    model = onnx.parser.parse_model(f"{header} {{ {case.body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in case.constants.items())
    return model.SerializeToString()


def measure_case(case: LayerCase, rng: np.random.Generator, thread_count: int, seconds: float) -> CaseResult:
    model = build_model(case)
    inputs = {"x": rng.standard_normal(case.input_shape, np.float32)}
    sessions = {
        ORT: ort.InferenceSession(model, create_session_options(thread_count), PROVIDERS),
        ORTNORM: ortnorm.InferenceSession(model, create_session_options(thread_count), PROVIDERS),
    }
    runners = {name: partial(session.run, None, inputs) for name, session in sessions.items()}
    times = time_interleaved(runners, seconds, _MIN_ROUND_COUNT)
    speedup = Speedup.from_samples(times[ORT], times[ORTNORM]).median
    return CaseResult(case.name, case.input_shape, speedup, max(map(median, times.values())))


def _print_results(results: list[CaseResult]) -> None:
    long_results = [result for result in results if result.max_seconds > _SHORT_RUN_SECONDS]
    long_results.sort(key=lambda result: result.speedup)
    rows = [
        [result.name, format_shape(result.input_shape), format_seconds(result.max_seconds), f"{result.speedup:.2f}x"]
        for result in long_results[:_LISTED_CASE_COUNT]
    ]
    print_table(["the slowest cases", "input", "the longer time", "over ONNX Runtime"], rows)
    long_speedups = [result.speedup for result in long_results]
    short_speedups = [result.speedup for result in results if result.max_seconds <= _SHORT_RUN_SECONDS]
    slowdown_count = sum(1 for speedup in long_speedups if speedup < 0.9)
    print(
        f"Of {len(results)} cases, {len(long_results)} take over 0.1 ms: "
        f"geometric mean {geometric_mean(long_speedups):.2f}x, {slowdown_count} under 0.9x. "
        f"The least of the others is {min(short_speedups, default=1):.2f}x."
    )


def main(cases: int = 480, seed: int = 0, threads: int = 2, seconds: float = 0.12) -> None:
    rng = np.random.default_rng(seed)
    results: list[CaseResult] = []
    while len(results) < cases:
        sample_case = _CASE_SAMPLERS[len(results) % len(_CASE_SAMPLERS)]
        case = sample_case(rng)
        if not _is_too_large(case):
            results.append(measure_case(case, rng, threads, seconds))
    print(f"{describe_machine()}. Threads: {threads}.\n")
    _print_results(results)


if __name__ == "__main__":
    typer.run(main)
