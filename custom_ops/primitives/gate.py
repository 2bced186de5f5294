"""The tile functions of squeeze-and-excite: a mean over each sample's pixels, and a factor for each of its channels."""

from typing import NamedTuple

from custom_ops.dsl.memory import FloatPointer, Matrix
from custom_ops.dsl.vector import extend_to_float64, load, round_to_float32, splat, store
from custom_ops.microkernels.activations import clip_vector, compute_sigmoid
from custom_ops.microkernels.copy import store_partial_vector
from ortnorm.planning.arithmetic import LANES, align_down
from ortnorm.schemas.inverted_residual import GateFunction


class Gate(NamedTuple):
    factors: Matrix
    """They are indexed by sample and channel, and padded to whole vectors. Null if there is no gate."""
    pixels_per_sample: int


class GateParams(NamedTuple):
    """factor = function(logit) + offset"""

    function: GateFunction
    alpha: float
    beta: float
    """With `alpha`, the parameters of HardSigmoid."""
    offset: float


def sum_pixels(pixels: Matrix, pixel_count: int, channel_count: int, sums: FloatPointer) -> None:
    """`sums` must be padded to whole vectors."""
    tail_start = align_down(channel_count, LANES)
    for channel in range(0, tail_start, LANES):
        even_sum = splat(0)
        odd_sum = load(pixels[pixel_count - 1], channel) if pixel_count % 2 else splat(0)
        for pixel in range(0, pixel_count - 1, 2):
            even_sum += load(pixels[pixel], channel)
            odd_sum += load(pixels[pixel + 1], channel)
        store(sums, channel, even_sum + odd_sum)
    if tail_start < channel_count:
        total = splat(0)
        for pixel in range(pixel_count):
            total += load(pixels[pixel], tail_start, channel_count - tail_start)
        store(sums, tail_start, total)


def compute_means(sums: Matrix, sum_count: int, pixel_count: int, channels: int, means: FloatPointer) -> None:
    """Merge the results of `sum_pixels` for one sample, in float64."""
    for channel in range(0, channels, LANES):
        total = extend_to_float64(splat(0))
        for index in range(sum_count):
            total += extend_to_float64(load(sums[index], channel))
        store(means, channel, round_to_float32(total * (1 / pixel_count)))


def convert_logits(params: GateParams, logits: FloatPointer, channels: int) -> None:
    """Replace the logits, which must be padded to whole vectors, with the factors."""
    for channel in range(0, channels, LANES):
        x = load(logits, channel, channels - channel)
        if params.function == GateFunction.Sigmoid:
            store(logits, channel, compute_sigmoid(x) + params.offset)
        else:
            store(logits, channel, clip_vector(x * params.alpha + params.beta, 0, 1) + params.offset)


def apply_gate(gate: Gate, source: Matrix, pixel_range: tuple[int, int], channel_count: int, target: Matrix) -> None:
    """`source` and `target`, which may be the same, start at the first pixel of `pixel_range`."""
    first_pixel, end_pixel = pixel_range
    sample, sample_pixel = divmod(first_pixel, gate.pixels_per_sample)
    tail_start = align_down(channel_count, LANES)
    for row in range(end_pixel - first_pixel):
        factors = gate.factors[sample]
        for channel in range(0, tail_start, LANES):
            store(target[row], channel, load(source[row], channel) * load(factors, channel))
        if tail_start < channel_count:
            tail = load(source[row], tail_start, channel_count - tail_start) * load(factors, tail_start)
            store_partial_vector(target[row][tail_start:], tail, channel_count - tail_start)
        sample_pixel += 1
        if sample_pixel == gate.pixels_per_sample:
            sample += 1
            sample_pixel = 0
