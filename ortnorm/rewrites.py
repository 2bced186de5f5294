"""The names of the targets and of the kinds of rewrite, which can be validated without importing the optimizer."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from ortnorm.errors import OrtnormError

Target = Literal["ortnorm", "onnx"]
TARGETS = ("ortnorm", "onnx")
MaskedOutputs = Literal["keep", "zero"]
MASKED_OUTPUTS = ("keep", "zero")
MASKED_OUTPUTS_HELP = "Compute a transformer's outputs at padded positions, or skip them and give zeros."
PrecisionName = Literal["float32", "int16"]
PRECISIONS = ("float32", "int16")
PRECISION_HELP = "Multiply matrices in float32, or faster in int16, with about the accuracy of float16."
ZEROED_OUTPUTS_KEY = "ortnorm.zeroed_outputs"
"""The model's metadata that maps each output with such zeros to the inputs that its mask depends on, in JSON."""
REWRITES = (
    "norm",
    "fold",
    "activation",
    "residual",
    "pad",
    "conv",
    "layout",
    "modulation",
    "float16",
    "linear",
    "attention",
    "rows",
)


class Choices(NamedTuple):
    """The validated `target`, `skip`, `masked_outputs` and `precision` arguments."""

    target: str | None
    """If this is None, the session's providers determine the target."""
    skipped: tuple[str, ...]
    """They are sorted, so that equal choices serialize alike."""
    masked_outputs: str
    precision: str


def _validate_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OrtnormError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def validate_choices(
    target: str | None = None, skip: Collection[str] = (), masked_outputs: str = "keep", precision: str = "float32"
) -> Choices:
    """Raise `OrtnormError` for an unknown choice. An entry of `skip` may be a comma-separated list of kinds."""
    skip_entries = [skip] if isinstance(skip, str) else skip
    skipped = frozenset(kind.strip() for entry in skip_entries for kind in entry.split(","))
    if target is not None:
        _validate_choice("target", target, TARGETS)
    if unknown_kinds := sorted(skipped - set(REWRITES)):
        raise OrtnormError(f"cannot skip {unknown_kinds[0]!r}; the kinds of rewrite are {', '.join(REWRITES)}")
    _validate_choice("masked_outputs", masked_outputs, MASKED_OUTPUTS)
    _validate_choice("precision", precision, PRECISIONS)
    return Choices(target, tuple(sorted(skipped)), masked_outputs, precision)
