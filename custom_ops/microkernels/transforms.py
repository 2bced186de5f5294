"""The input, weight and output transform of each convolution algorithm, generated from its definition.

An algorithm *evaluates* a sequence at its points. The output transform is the transpose of that evaluation.
"""

import math
from enum import IntEnum
from functools import partial

from numpy.polynomial.polynomial import polyfromroots, polyval

from custom_ops.dsl.linear_program import Program, Term, apply_transpose, compile_programs, trace_program
from custom_ops.dsl.memory import View4D
from ortnorm.planning.algorithms import ALGORITHMS, AlgorithmFamily, ConvAlgorithm, count_tile_outputs
from ortnorm.planning.arithmetic import Triple


class TransformKind(IntEnum):
    INPUT, WEIGHT, OUTPUT = range(3)


_FINITE_POINTS = {
    # By the tile's input count. Infinity is one more point. The powers of each are exact in float32.
    4: (0, 1, -1),
    5: (0.5, -0.5, 1.1875, -1.1875),
    6: (0, 0.6875, -0.6875, 1.4375, -1.4375),  # The worst error is a seventh of that with the textbook's 1 and 2.
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
_UPSAMPLED_POINTS = (0, 1, -1, 0.5, -0.5)
_UPSAMPLED_ZERO_POINT = -1


def _compute_dot_product(factors: list[float], terms: list[Term]) -> Term:
    """Even and odd indices are summed separately, so that the points p and -p share both sums."""
    products = [term * factor for factor, term in zip(factors, terms, strict=False)]
    return sum(reversed(products[::2]), Term()) + sum(reversed(products[1::2]), Term())


def _generate_toom_cook(algorithm: ConvAlgorithm) -> list[Program]:
    """The input transform is the transpose of Lagrange interpolation, whose divisors move to the weight transform."""
    is_upsampled = algorithm.family == AlgorithmFamily.UPSAMPLED_TOOM_COOK
    roots = _UPSAMPLED_POINTS if is_upsampled else _FINITE_POINTS[algorithm.input_count]
    points = [point for point in roots if not (is_upsampled and point == _UPSAMPLED_ZERO_POINT)]
    bases = [polyfromroots([root for root in roots if root != point]) for point in points]

    def evaluate_polynomial(terms: list[Term]) -> list[Term]:
        values = [_compute_dot_product([point**power for power in range(len(terms))], terms) for point in points]
        return [*values, terms[-1]]

    def transform_inputs(inputs: list[Term]) -> list[Term]:
        return [_compute_dot_product(list(basis), inputs) for basis in (*bases, polyfromroots(roots))]

    def transform_weights(taps: list[Term]) -> list[Term]:
        *finite_values, value_at_infinity = evaluate_polynomial(taps)
        divisors = [float(polyval(point, basis)) for point, basis in zip(points, bases, strict=True)]
        return [
            *(value * (1 / divisor) for value, divisor in zip(finite_values, divisors, strict=True)),
            value_at_infinity,
        ]

    output_evaluation = trace_program(evaluate_polynomial, count_tile_outputs(algorithm))
    return [
        trace_program(transform_inputs, algorithm.input_count),
        trace_program(transform_weights, algorithm.tap_count),
        trace_program(partial(apply_transpose, output_evaluation), algorithm.point_count),
    ]


def _compute_real_fft(x: list[Term]) -> list[tuple[Term, Term]]:
    """Return the real and imaginary parts of the frequencies from 0 to half the length, by the radix-2 recursion."""
    if len(x) == 1:
        return [(x[0], Term())]
    spectrum = {}
    halves = zip(_compute_real_fft(x[::2]), _compute_real_fft(x[1::2]), strict=True)
    for frequency, ((even_real, even_imaginary), (odd_real, odd_imaginary)) in enumerate(halves):
        angle = 2 * math.pi * frequency / len(x)
        real = odd_real * math.cos(angle) + odd_imaginary * math.sin(angle)
        imaginary = odd_imaginary * math.cos(angle) - odd_real * math.sin(angle)
        spectrum[len(x) // 2 - frequency] = even_real - real, imaginary - even_imaginary
        spectrum[frequency] = even_real + real, even_imaginary + imaginary
    return [spectrum[frequency] for frequency in sorted(spectrum)]


def _generate_fft(algorithm: ConvAlgorithm) -> list[Program]:
    """For an input frequency a + bi and a weight frequency c + di, the reversed outputs have (ac + bd) + (ad - bc)i.

    That is a(c - d) + (a + b)d, and -b(c + d) + (a + b)d, which needs three products.
    """

    def transform_inputs(inputs: list[Term]) -> list[Term]:
        (dc, _), *frequencies, (nyquist, _) = _compute_real_fft(inputs)
        return [dc, nyquist, *(term for a, b in frequencies for term in (a, b, a + b))]

    def transform_weights(taps: list[Term]) -> list[Term]:
        padding = [Term()] * (algorithm.input_count - algorithm.tap_count)
        (dc, _), *frequencies, (nyquist, _) = _compute_real_fft(taps + padding)
        terms = [dc * 0.5, nyquist * 0.5, *(term for c, d in frequencies for term in (c - d, -(c + d), d))]
        return [term * (2 / algorithm.input_count) for term in terms]

    def transform_outputs(products: list[Term]) -> list[Term]:
        reversed_outputs = apply_transpose(input_program, products)
        return [reversed_outputs[-index] for index in range(count_tile_outputs(algorithm))]

    input_program = trace_program(transform_inputs, algorithm.input_count)
    return [
        input_program,
        trace_program(transform_weights, algorithm.tap_count),
        trace_program(transform_outputs, algorithm.point_count),
    ]


def generate_programs(algorithm: ConvAlgorithm) -> list[Program]:
    """Return one program for each `TransformKind`."""
    if algorithm.family == AlgorithmFamily.DIRECT:
        return [trace_program(list, 1)] * len(TransformKind)
    return _generate_fft(algorithm) if algorithm.family == AlgorithmFamily.FOURIER else _generate_toom_cook(algorithm)


_KIND_COUNT = len(TransformKind)
_run_program = compile_programs([program for algorithm in ALGORITHMS for program in generate_programs(algorithm)])


def run_transform(algorithm: int, kind: TransformKind, source: View4D, target: View4D, counts: Triple) -> None:
    """Transform `source[row][column]` to `target[row][column]`. `counts` has the rows, columns and element length."""
    _run_program(algorithm * _KIND_COUNT + kind.value, source, target, counts)
