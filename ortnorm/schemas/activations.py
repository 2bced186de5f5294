"""The activations of prologues and epilogues. `a` and `b` are their per-channel parameters."""

import math
from collections.abc import Callable

import numpy as np

from ortnorm.schemas.schema import Array, EnumAttribute


class Activation(EnumAttribute):
    None_, Relu, Clip, PRelu, Swish, HardSwish, Gelu, GeluTanh, Mish, Snake, Elu = range(11)

    @property
    def report_names(self) -> list[str]:
        return [self.name] if self else []


_erfc = np.vectorize(math.erfc, otypes=[np.float64])

FORMULAS: dict[Activation, Callable[[Array, Array, Array], Array]] = {
    Activation.None_: lambda x, a, b: x,
    Activation.Relu: lambda x, a, b: np.maximum(x, 0),
    Activation.Clip: lambda x, a, b: np.minimum(np.maximum(x, a), b),
    Activation.PRelu: lambda x, a, b: np.where(x < 0, a * x, x),
    Activation.Swish: lambda x, a, b: x / (1 + np.exp(-a * x)),
    Activation.HardSwish: lambda x, a, b: x * np.clip(x + 3, 0, 6) / 6,
    Activation.Gelu: lambda x, a, b: x * _erfc(-x / math.sqrt(2)) / 2,
    Activation.GeluTanh: lambda x, a, b: x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    Activation.Mish: lambda x, a, b: x * np.tanh(np.logaddexp(0, x)),
    Activation.Snake: lambda x, a, b: x + b * np.sin(a * x) ** 2,
    Activation.Elu: lambda x, a, b: np.where(x < 0, a * np.expm1(x), x),
}
