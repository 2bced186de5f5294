"""Time random convolutions in ONNX Runtime and as custom ops, fit the cost model to them, and report its error.

Layout conversions are excluded from the times. A fixed convolution runs between them as the unit of time, so that a
change in the machine's speed cancels.
"""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime as ort
import typer
from scipy.optimize import nnls

import ortnorm
from benchmarks.common import format_shape, print_table
from ortnorm.optimizer.passes import optimize_transposes
from ortnorm.optimizer.transforms import conv_selection
from ortnorm.planning import cost
from ortnorm.planning.geometry import compute_output_size
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.sessions import create_session_options

_THREAD_COUNT = 2
_ROUND_COUNT = 5
_RUNS_PER_ROUND = 3
_CHANNEL_COUNTS = (1, 3, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
_SIZES_BY_RANK = {1: (16, 50, 256, 2000, 20_000), 2: (4, 7, 14, 28, 56, 112, 224), 3: (4, 8, 16, 32, 64)}
_KERNEL_SIZES_BY_RANK = {1: (1, 3, 5, 7, 11, 31), 2: (1, 1, 2, 3, 3, 3, 4, 5, 7), 3: (1, 3, 3, 5)}
_PRODUCT_RANGE = (5e5, 2e9)
_MAX_ELEMENT_COUNT = 6e6
_UNIT_EFFICIENCY = 0.9
"""The fraction of the processor's peak at which ONNX Runtime runs `_UNIT_CASE`."""
_REWEIGHTING_STEPS = 20
_LISTED_CASE_COUNT = 8


class ConvCase(NamedTuple):
    input_shape: tuple[int, ...]
    output_channels: int
    kernel_size: int
    stride: int = 1
    dilation: int = 1
    group_count: int = 1
    is_transposed: bool = False

    @property
    def op_type(self) -> str:
        return "ConvTranspose" if self.is_transposed else "Conv"

    @property
    def pad(self) -> int:
        return (self.kernel_size - 1) // 2 * self.dilation

    @property
    def weight_shape(self) -> tuple[int, ...]:
        _, channels, *spatial_shape = self.input_shape
        outer, inner = (channels, self.output_channels) if self.is_transposed else (self.output_channels, channels)
        return outer, inner // self.group_count, *[self.kernel_size] * len(spatial_shape)

    @property
    def name(self) -> str:
        return (
            f"{self.op_type} {format_shape(self.weight_shape)}, stride {self.stride}, dilation {self.dilation}, "
            f"on {format_shape(self.input_shape)}"
        )


class Measurement(NamedTuple):
    """The times are in the cost model's unit."""

    case: ConvCase
    layer: cost.ConvLayer
    builtin_time: float
    custom_time: float


_UNIT_CASE = ConvCase((1, 256, 28, 28), 256, 1)
_EMPTY_CASE = ConvCase((1, 16, 1, 1), 16, 1)


def _sample_case(rng: np.random.Generator) -> ConvCase:
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    channels, output_channels = rng.choice(_CHANNEL_COUNTS, 2).tolist()
    kernel_size = int(rng.choice(_KERNEL_SIZES_BY_RANK[rank]))
    kind = rng.choice(["dense", "depthwise", "grouped", "transposed"], p=[0.5, 0.22, 0.13, 0.15])
    group_count = 1
    if kind == "depthwise":
        group_count, output_channels = channels, channels * int(rng.choice([1, 1, 1, 1, 2, 4]))
        kernel_size = max(kernel_size, 3)
    elif kind == "grouped":
        group_count, output_channels = math.gcd(channels, max(channels // rng.choice([4, 8, 16, 32]), 1)), channels
    stride = int(rng.choice([1, 2, 2, 4] if kind == "transposed" else [1, 1, 1, 2]))
    dilation = int(rng.choice([1, 1, 1, 1, 1, 2, 4, 12])) if kind != "transposed" and kernel_size % 2 else 1
    shape = int(rng.choice([1, 1, 1, 8])), channels, *[int(rng.choice(_SIZES_BY_RANK[rank]))] * rank
    return ConvCase(shape, output_channels, kernel_size, stride, dilation, int(group_count), kind == "transposed")


def _is_in_range(case: ConvCase) -> bool:
    batch_size, _, *spatial_shape = case.input_shape
    window = case.kernel_size, case.stride, case.dilation, 2 * case.pad, case.is_transposed
    pixel_count = batch_size * math.prod(compute_output_size(size, *window) for size in spatial_shape)
    weight_count = math.prod(case.weight_shape)
    product_count = weight_count * (batch_size * math.prod(spatial_shape) if case.is_transposed else pixel_count)
    element_count = max(math.prod(case.input_shape), pixel_count * case.output_channels, weight_count)
    return _PRODUCT_RANGE[0] <= product_count <= _PRODUCT_RANGE[1] and element_count <= _MAX_ELEMENT_COUNT


def _build_model(case: ConvCase, rng: np.random.Generator) -> onnx.ModelProto:
    rank = len(case.input_shape) - 2
    attributes = (
        f"strides = {[case.stride] * rank}, dilations = {[case.dilation] * rank}, "
        f"pads = {[case.pad] * 2 * rank}, group = {case.group_count}"
    )
    graph = f"conv (float{list(case.input_shape)} x) => (float[] y) {{ y = {case.op_type} <{attributes}> (x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(rng.standard_normal(case.weight_shape, np.float32), "w")
    )
    return model


def _create_profiled_session(model: onnx.ModelProto, prefix: Path) -> ort.InferenceSession:
    options = create_session_options(_THREAD_COUNT)
    options.enable_profiling = True
    options.profile_file_prefix = str(prefix)
    ortnorm.register(options)
    return ort.InferenceSession(model.SerializeToString(), options)


def _read_conv_time(session: ort.InferenceSession) -> float:
    """Return the median, over the rounds, of the shortest run."""
    trace_path = Path(session.end_profiling())
    events = json.loads(trace_path.read_text())
    trace_path.unlink()
    durations = [event["dur"] for event in events if "Conv" in event.get("args", {}).get("op_name", "")]
    return float(np.median(np.reshape(durations, (_ROUND_COUNT, -1)).min(1)))


def _measure_case(case: ConvCase, rng: np.random.Generator, directory: Path) -> Measurement | None:
    """Return None if the optimizer must keep the convolution."""
    model = _build_model(case, rng)
    # The mock selects the custom op whatever the estimate is, and records the layer that the cost model would see.
    with (
        patch.object(conv_selection, "select_convs", side_effect=lambda convs, regions: set(convs)) as select_convs,
        patch.object(optimize_transposes, "MAX_PLANAR_CHANNELS", 0),
    ):
        optimized = ortnorm.optimize(model, check=False).model
    layers = list(select_convs.call_args_list[0].args[0].values())
    if not layers:
        return None
    models = [model, optimized, _build_model(_UNIT_CASE, rng)]
    sessions = [_create_profiled_session(item, directory / str(index)) for index, item in enumerate(models)]
    x, unit_x = (rng.standard_normal(item.input_shape, np.float32) for item in (case, _UNIT_CASE))
    for _ in range(_ROUND_COUNT):
        for session, session_input in zip(sessions, [x, x, unit_x], strict=True):
            for _ in range(_RUNS_PER_ROUND):
                session.run(None, {"x": session_input})
    builtin_time, custom_time, unit_time = map(_read_conv_time, sessions)
    scale = unit_x.size * _UNIT_CASE.output_channels / _UNIT_EFFICIENCY / unit_time
    return Measurement(case, layers[0], builtin_time * scale, custom_time * scale)


def _fit_weights(terms: Sequence[Sequence[float]], times: Sequence[float]) -> list[float]:
    """Minimize the absolute relative errors with non-negative weights, by reweighted least squares."""
    matrix = np.array(terms) / np.array(times)[:, None]
    column_scales = np.maximum(matrix.max(0), np.finfo(float).tiny)
    matrix /= column_scales
    row_scales = np.ones(len(times))
    for _ in range(_REWEIGHTING_STEPS):
        weights, _ = nnls(matrix * row_scales[:, None], row_scales)
        row_scales = np.maximum(np.abs(matrix @ weights - 1), 0.05) ** -0.5
    return [float(f"{weight:.3g}") for weight in weights / column_scales]


def _estimate_speedup(layer: cost.ConvLayer) -> float:
    return cost.estimate_builtin_cost(layer) / cost.estimate_custom_cost(layer)


def _print_errors(measurements: list[Measurement]) -> None:
    measured = np.array([item.builtin_time / item.custom_time for item in measurements])
    estimated = np.array([_estimate_speedup(item.layer) for item in measurements])
    median_error, large_error = np.exp(np.quantile(np.abs(np.log(estimated / measured)), [0.5, 0.9])) - 1
    selected = np.flatnonzero(estimated >= [cost.get_min_speedup(item.layer) for item in measurements])
    rows = [
        [measurements[index].case.name, f"{measured[index]:.2f}x", f"{estimated[index]:.2f}x"]
        for index in sorted(selected, key=measured.__getitem__)[:_LISTED_CASE_COUNT]
    ]
    print_table(["the worst layers that the model selects", "measured", "estimated"], rows)
    print(
        f"Over {len(measurements)} layers, the error of the estimated speedup has a median of {median_error:.0%} and a "
        f"90th percentile of {large_error:.0%}. The model selects {len(selected)}, "
        f"of which {np.count_nonzero(measured[selected] < 0.9)} run under 0.9x.\n"
    )


def _print_fitted_weights(measurements: list[Measurement]) -> None:
    builtin_terms = [cost.count_builtin_terms(item.layer) for item in measurements]
    custom_terms = [cost.count_custom_terms(item.layer) for item in measurements]
    print("The weights that fit this machine best:\n")
    print(cost.BuiltinTerms(*_fit_weights(builtin_terms, [item.builtin_time for item in measurements])))
    print(cost.CustomTerms(*_fit_weights(custom_terms, [item.custom_time for item in measurements])))


def measure_random_layers(layer_count: int, seed: int) -> list[Measurement]:
    rng = np.random.default_rng(seed)
    measurements: list[Measurement] = []
    with tempfile.TemporaryDirectory() as directory:
        while len(measurements) < layer_count:
            case = _sample_case(rng)
            if _is_in_range(case) and (measurement := _measure_case(case, rng, Path(directory))):
                measurements.append(measurement)
        empty_runs = [_measure_case(_EMPTY_CASE, rng, Path(directory)) for _ in range(9)]
    # The profiler adds a fixed time to each node. Without it, an empty node of either kind takes NODE_OVERHEAD.
    builtin_offset, custom_offset = np.median([(run.builtin_time, run.custom_time) for run in empty_runs if run], 0)
    return [
        item._replace(
            builtin_time=max(item.builtin_time - builtin_offset, 0) + cost.NODE_OVERHEAD,
            custom_time=max(item.custom_time - custom_offset, 0) + cost.NODE_OVERHEAD,
        )
        for item in measurements
    ]


def main(layers: int = 600, seed: int = 0) -> None:
    measurements = measure_random_layers(layers, seed)
    print(f"{describe_machine()}. Threads: {_THREAD_COUNT}.\n")
    _print_errors(measurements)
    _print_fitted_weights(measurements)


if __name__ == "__main__":
    typer.run(main)
