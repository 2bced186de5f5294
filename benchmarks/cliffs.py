"""Time layers of extreme shapes against ONNX Runtime, with their sizes free, and measure their first run."""

import tempfile
from pathlib import Path

import numpy as np

import ortnorm
from benchmarks import model_peers
from benchmarks.common import format_shape, print_table
from benchmarks.sweep import LayerCase, build_model, measure_case, sample_weights
from ortnorm.tools.measurement.footprint import measure_footprint
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.timing import format_seconds

_THREAD_COUNT = 2
_SECONDS_PER_CASE = 1.0
_SHARING_CONV_COUNT = 60


def _list_cases(rng: np.random.Generator) -> list[LayerCase]:
    def create_case(name: str, body: str, input_shape: list[int], **shapes: tuple[int, ...]) -> LayerCase:
        return LayerCase(name, body, input_shape, {key: sample_weights(rng, *shape) for key, shape in shapes.items()})

    dilated = "y = Conv <dilations = [36, 36], pads = [36, 36, 36, 36]> (x, w)"
    sparse = f"y = Conv <strides = [4, 4, 4], dilations = [16, 16, 16], pads = {[32] * 6}> (x, w)"
    conv = "Conv <pads = [1, 1, 1, 1]>"
    pool = f"a = {conv} (x, u)  b = {{}} <kernel_shape = [31, 31], pads = {[15] * 4}> (a)  y = {conv} (b, v)"
    transposed = "y = ConvTranspose <pads = [2, 2, 2, 2]> (x, w)"
    norm = "y = InstanceNormalization (x, g, g)"
    norm_conv = f"a = {conv} (x, w)  n = InstanceNormalization (a, g, g)  r = Relu (n)  y = {conv} (r, w)"
    response = """n = ReduceL2 <axes = [2, 3]> (x)  m = ReduceMean <axes = [1]> (n)
        e = Constant <value_float = 1e-6> ()  d = Add (m, e)  r = Div (n, d)  s = Mul (x, r)  y = Add (s, x)"""
    chain = "".join(f"x{index + 1} = {conv} (x{index}, w, b{index}) " for index in range(_SHARING_CONV_COUNT))
    sharing = f"x0 = Identity (x)  {chain}  y = Identity (x{_SHARING_CONV_COUNT})"
    biases = {f"b{index}": (256,) for index in range(_SHARING_CONV_COUNT)}
    return [
        create_case("3x3 Conv to 256, dilation 36", dilated, [1, 2048, 40, 40], w=(256, 2048, 3, 3)),
        create_case("5x5x5 Conv to 1, stride 4, dilation 16", sparse, [1, 64, 33, 33, 33], w=(1, 64, 5, 5, 5)),
        create_case(
            "31x31 MaxPool of 1 channel", pool.format("MaxPool"), [1, 16, 224, 224], u=(1, 16, 3, 3), v=(16, 1, 3, 3)
        ),
        create_case(
            "31x31 AveragePool of 3", pool.format("AveragePool"), [1, 16, 224, 224], u=(3, 16, 3, 3), v=(16, 3, 3, 3)
        ),
        create_case("Softmax over the channels", "y = Softmax <axis = 1> (x)", [10_000, 32, 1, 1]),
        create_case("5x5 ConvTranspose to 1", transposed, [1, 64, 128, 128], w=(64, 1, 5, 5)),
        create_case("instance norm", norm, [128, 256, 2, 2], g=(256,)),
        create_case("instance norm between Convs", norm_conv, [50_000, 8, 2, 2], g=(8,), w=(8, 8, 3, 3)),
        create_case("response norm", response, [50_000, 8, 2, 2]),
        create_case(
            f"{_SHARING_CONV_COUNT} Convs of one weight", sharing, [1, 256, 4, 4], w=(256, 256, 3, 3), **biases
        ),
    ]


def _measure_row(case: LayerCase, rng: np.random.Generator, directory: Path) -> list[str]:
    original_path = directory / "original.onnx"
    optimized_path = directory / "optimized.onnx"
    original_path.write_bytes(build_model(case))
    ortnorm.optimize(original_path).save(optimized_path)
    inputs = {"x": rng.standard_normal(case.input_shape, np.float32)}
    footprints = [
        measure_footprint(original_path, inputs, _THREAD_COUNT, model_peers.load_in_onnxruntime),
        measure_footprint(optimized_path, inputs, _THREAD_COUNT, model_peers.load_optimized_file),
    ]
    return [
        case.name,
        format_shape(case.input_shape),
        f"{measure_case(case, rng, _THREAD_COUNT, _SECONDS_PER_CASE).speedup:.2f}x",
        " / ".join(f"{footprint.peak_bytes / 1e6:.0f} MB" for footprint in footprints),
        " / ".join(format_seconds(footprint.first_result_seconds) for footprint in footprints),
    ]


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        rows = [_measure_row(case, rng, Path(directory)) for case in _list_cases(rng)]
    print(f"{describe_machine()}. Threads: {_THREAD_COUNT}.\n")
    print_table(["case", "input", "over ONNX Runtime", "peak memory, theirs / ours", "first result"], rows)


if __name__ == "__main__":
    main()
