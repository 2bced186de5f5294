"""Selects a model's inputs: the user's data, the data sets stored beside the model, or generated values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from ortnorm import io
from ortnorm.errors import OrtnormError
from ortnorm.io.datasets import DataSet, list_data_set_directories, read_data_set, read_npz
from ortnorm.io.error_context import add_error_context
from ortnorm.optimizer.analysis.input_shapes import Shapes, get_required_inputs, resolve_input_shapes
from ortnorm.optimizer.analysis.validity import require_well_formed
from ortnorm.tools.measurement.input_generation import generate_inputs
from ortnorm.tools.measurement.sessions import InferenceError

_DEFAULT_ADVICE = "pass --input-shape, or --inputs FILE.npz with an array for each input"


def find_inputs(
    path: Path, source: Path | None = None, shapes: Shapes | None = None, seed: int = 0, advice: str = _DEFAULT_ADVICE
) -> list[DataSet]:
    """Return data sets for the model at `path`.

    `source` is an `.npz` file, a `test_data_set_N` directory or the parent of such directories. Without `source`, the
    data sets beside the model are used. If there are none or `shapes` is set, inputs are generated from `seed`, and
    `advice` is appended to the message of any error in generating them.
    """
    model = io.load(path)
    required_names = list(dict.fromkeys(str(value.name) for value in get_required_inputs(model)))
    if source and shapes:
        raise OrtnormError("--input-shape is for generated inputs, and cannot be combined with --inputs")
    if source and not source.is_dir():
        data_sets = [read_npz(source)]
    else:
        directories = (
            (list_data_set_directories(source) or [source]) if source else list_data_set_directories(path.parent)
        )
        if shapes or not directories:
            return [_generate_data_set(model, path, shapes or {}, seed, advice)]
        output_names = [str(value.name) for value in model.graph.outputs]
        data_sets = [read_data_set(directory, required_names, output_names) for directory in directories]

    for data_set in data_sets:
        if missing_names := set(required_names) - data_set.inputs.keys():
            signature = f"{path} takes {', '.join(required_names)}"
            raise OrtnormError(f"{data_set.origin} lacks the input {min(missing_names)}; {signature}")
        if unknown_names := data_set.inputs.keys() - {value.name for value in model.graph.inputs}:
            raise OrtnormError(f"{data_set.origin} contains {min(unknown_names)}, which is not an input of {path}")
    return data_sets


def _generate_data_set(model: ir.Model, path: Path, shapes: Shapes, seed: int, advice: str) -> DataSet:
    with add_error_context(str(path)):
        require_well_formed(model)
        user_shapes = resolve_input_shapes(model, shapes)
    try:
        return generate_inputs(model, user_shapes, seed)
    except OrtnormError as error:
        raise OrtnormError(f"{error}: {advice}") from error


@contextmanager
def add_generated_input_hint(data_sets: Sequence[DataSet], advice: str = _DEFAULT_ADVICE) -> Iterator[None]:
    """Add the inputs' descriptions and `advice` to an `InferenceError` if `data_sets` are generated.

    Generated inputs are the likely cause of such an error.
    """
    try:
        yield
    except InferenceError as error:
        if not data_sets[0].input_descriptions:
            raise
        descriptions = "; ".join(data_sets[0].input_descriptions)
        raise OrtnormError(f"{error} If the generated inputs ({descriptions}) do not suit it, {advice}") from error
