"""Options that several commands share, and the parser of shape options."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer

from ortnorm.errors import OrtnormError
from ortnorm.rewrites import MASKED_OUTPUTS, MASKED_OUTPUTS_HELP, PRECISION_HELP, PRECISIONS, REWRITES, TARGETS

TargetOption = Annotated[
    str, typer.Option(metavar="|".join(TARGETS), help="Custom ops for the CPU, or standard ops only.")
]
SkipOption = Annotated[
    list[str] | None, typer.Option(metavar="KIND", help=f"Leave out: {', '.join(REWRITES)}. Repeatable.")
]
MaskedOutputsOption = Annotated[str, typer.Option(metavar="|".join(MASKED_OUTPUTS), help=MASKED_OUTPUTS_HELP)]
PrecisionOption = Annotated[str, typer.Option(metavar="|".join(PRECISIONS), help=PRECISION_HELP)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SHAPE_METAVAR = "[NAME:]1,3,224,224"

# Each form captures the input name and then the dims. A name may contain colons, as TensorFlow's names do.
_DIMS = r"\s*(\d{1,18}(?:\s*[,x×]\s*\d{1,18})*)\s*,?\s*"
_PLAIN_FORM = rf"(?:(.+)[:=])?{_DIMS}"
_BRACKETED_FORM = rf"(?:(.+?)[:=]?)?\s*[\[(]{_DIMS}[\])]\s*"
_SHAPE_PATTERN = re.compile(f"{_PLAIN_FORM}|{_BRACKETED_FORM}", re.ASCII | re.DOTALL)


def parse_shapes(specs: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    """Return the shapes in `specs` by input name. A shape without a name has the key ""."""
    shapes = {}
    for spec in specs or ():
        match = _SHAPE_PATTERN.fullmatch(spec)
        if not match:
            raise OrtnormError(f"invalid shape {spec}: expected NAME:1,3,224,224, 1x3x224x224 or [1,3,224,224]")
        name = match[1] or match[3] or ""
        dims = match[2] or match[4]
        if name in shapes:
            raise OrtnormError(f"two shapes are specified for {name or 'an input without a name'}")
        shapes[name] = tuple(map(int, re.findall(r"\d+", dims)))
    return shapes
