"""The graph optimizer: analysis, pattern matching, fusion, layout selection and lowering."""

import os
from collections.abc import Collection
from functools import cached_property

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ortnorm import io
from ortnorm.errors import get_first_line
from ortnorm.io.error_context import add_error_context, describe_source
from ortnorm.optimizer.analysis.graph_analysis import SHAPE_HINT
from ortnorm.optimizer.analysis.input_shapes import Shapes, resolve_input_shapes
from ortnorm.optimizer.analysis.nodes import is_custom_op
from ortnorm.optimizer.pipeline import optimize_model
from ortnorm.probing import open_probe
from ortnorm.report import Entry, Report
from ortnorm.rewrites import REWRITES, MaskedOutputs, PrecisionName, Target, validate_choices
from ortnorm.runtime import register

_LOADING_INSTRUCTIONS = (
    "Optimized by ortnorm. If loading fails with 'is not a registered function/op', the session lacks the ai.ortnorm "
    "ops. In Python, open it with ortnorm.InferenceSession, or start the program with `ortnorm run`. "
    "Elsewhere, register the custom-op library that `ortnorm library` names."
)

_FALLBACK_SKIPS = ((), ("conv", "layout"), REWRITES)
"""The additional rewrites that each attempt skips: none, then those that add Transposes, then all of them.

The next attempt runs only if ONNX Runtime loads the original model but not the result of the previous attempt.
"""


class Result:
    """An optimized model and its report."""

    def __init__(self, ir_model: ir.Model, report: Report, has_fixed_shapes: bool) -> None:
        self._ir_model = ir_model
        self.report = report
        self.replaces_original = bool(report.fused) or has_fixed_shapes
        """If this is false, the original model serves as well."""

    @cached_property
    def model(self) -> onnx.ModelProto:
        """A copy of the optimized model, with all weights in memory."""
        return io.to_proto(self._ir_model)

    def save(self, path: str | os.PathLike[str]) -> None:
        io.save(self._ir_model, path)


def _apply_shapes(model: ir.Model, input_shapes: Shapes, shape_hints: Shapes) -> None:
    for value, shape in resolve_input_shapes(model, input_shapes).items():
        value.shape = ir.Shape(shape)
    for value, shape in resolve_input_shapes(model, shape_hints).items():
        value.meta[SHAPE_HINT] = [max(dim, 1) for dim in shape]


def _add_loading_instructions(model: ir.Model) -> None:
    """If `model` has custom ops, explain in its metadata how to load it, for users who lack the custom-op library."""
    if any(map(is_custom_op, model.graph.all_nodes())):
        model.metadata_props["ortnorm"] = _LOADING_INSTRUCTIONS
        if not model.doc_string:
            model.doc_string = _LOADING_INSTRUCTIONS
        elif _LOADING_INSTRUCTIONS not in model.doc_string:
            model.doc_string += f"\n\n{_LOADING_INSTRUCTIONS}"


def _find_load_error(model: ir.Model) -> str | None:
    """Return the error that ONNX Runtime gives when it loads `model` with graph optimizations enabled, if any."""
    options = ort.SessionOptions()
    register(options)
    skeleton = io.serialize_skeleton(model)
    try:
        open_probe(skeleton, options)
    except Exception as error:  # ONNX Runtime's exceptions have no more specific base class.
        return f"ONNX Runtime says: {get_first_line(error)}"
    return None


def optimize(
    source: io.Source,
    target: Target = "ortnorm",
    *,
    check: bool = True,
    skip: Collection[str] = (),
    input_shapes: Shapes | None = None,
    shape_hints: Shapes | None = None,
    masked_outputs: MaskedOutputs = "keep",
    precision: PrecisionName = "float32",
) -> Result:
    """Optimize the model `source`, which is a path, bytes or a ModelProto. `source` is not modified.

    `target="onnx"` emits standard ops only. `check` compares each rewrite numerically with the original. `skip` names
    the kinds of rewrite to disable. `input_shapes` fixes the shapes of inputs, while `shape_hints` gives their typical
    shapes and leaves them dynamic. With `masked_outputs="zero"`, the padded positions of a transformer's outputs are
    skipped, and are zeros. `precision="int16"` trades accuracy, down to about that of float16, for speed.
    Invalid input raises `OrtnormError`.
    """
    choices = validate_choices(target or "", skip, masked_outputs, precision)

    def load_model() -> ir.Model:
        model = io.load(source)
        with add_error_context(describe_source(source)):
            _apply_shapes(model, input_shapes or {}, shape_hints or {})
        return model

    first_load_error = None
    for fallback_skip in _FALLBACK_SKIPS:
        model = load_model()
        with add_error_context(describe_source(source)):
            report = optimize_model(model, choices._replace(skipped=(*choices.skipped, *fallback_skip)), check)
            load_error = _find_load_error(model) if report.fused else None
        if not load_error or _find_load_error(load_model()):
            break
        first_load_error = first_load_error or load_error
    if first_load_error:
        reason = f"some are left out, because with them {first_load_error}"
        report.refused.append(Entry("rewrites", model.graph.name or "", reason))
    _add_loading_instructions(model)
    return Result(model, report, bool(input_shapes))
