"""Optimizes a model for a session after a cache miss."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from ortnorm import io
from ortnorm.io.external import DATA_LOCATIONS
from ortnorm.io.serializing import needs_data_file
from ortnorm.io.traversal import iter_tensor_uses
from ortnorm.optimizer.analysis.nodes import get_op_type
from ortnorm.optimizer.pipeline import optimize_model
from ortnorm.probing import copy_options, open_probe
from ortnorm.session.options import get_data_directory
from ortnorm.session.overrides import SENTINEL_ARRAY, find_overrides
from ortnorm.session.prepared import OverrideProbes, PreparedModel
from ortnorm.session.settings import Settings
from ortnorm.small_models import create_small_model

_MISSING_DATA_NAME = "ortnorm_missing_data"
_MAX_UNCOLLECTED_BYTES = 1 << 22


class OriginalModel(NamedTuple):
    """A loaded model, with the weight overrides of the session options applied.

    They are applied before optimization, because a rewrite may fold a weight and remove its name.
    """

    model: ir.Model
    probes: OverrideProbes
    has_overrides: bool

    @property
    def data_locations(self) -> list[str]:
        return self.model.meta[DATA_LOCATIONS]


def _serialize_probe(constants: list[onnx.TensorProto]) -> bytes:
    """Serialize a model that outputs `constants`, or return empty bytes if there are none."""
    if not constants:
        return b""
    output_names = [constant.name for constant in constants]
    return create_small_model([], [], output_names, constants).SerializeToString()


def _create_missing_tensor() -> onnx.TensorProto:
    """Return an external tensor whose data file does not exist."""
    return onnx.TensorProto(
        name=_MISSING_DATA_NAME,
        data_type=onnx.TensorProto.DOUBLE,
        dims=[64],
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value=_MISSING_DATA_NAME)],
    )


def _override_constant(value: ir.Value, array: np.ndarray) -> None:
    tensor = ir.tensor(array, name=value.name)
    if constant_node := value.producer():
        constant_node.attributes.clear()
        constant_node.attributes.add(ir.AttrTensor("value", tensor))
    else:
        value.const_value = tensor


def load_original_model(
    source: str | bytes, data_directory: Path | None, options: ort.SessionOptions | None
) -> OriginalModel:
    model = io.load(source, data_directory)
    constants = [value for graph in model.graphs() for value in graph.initializers.values()]
    constants += [node.outputs[0] for node in model.graph.all_nodes() if get_op_type(node) == "Constant"]
    unique_names = dict.fromkeys(value.name or "" for value in constants)
    probes = OverrideProbes(
        constants=_serialize_probe([onnx.numpy_helper.from_array(SENTINEL_ARRAY, name) for name in unique_names]),
        external_data=_serialize_probe([_create_missing_tensor()]) if needs_data_file(model) else b"",
    )
    overrides = find_overrides(probes, options) if options else {}
    for value in constants:
        if value.name in overrides:
            _override_constant(value, overrides[value.name])
    return OriginalModel(model, probes, has_overrides=bool(overrides))


def _serialize_skeleton_if_dynamic(model: ir.Model) -> bytes:
    """Return the skeleton of `model`, or empty bytes if all its outputs declare static shapes."""
    has_static_outputs = all(value.shape is not None and value.shape.is_static() for value in model.graph.outputs)
    return b"" if has_static_outputs else io.serialize_skeleton(model)


def _build_output_metadata_model(skeleton: bytes, options: ort.SessionOptions | None) -> bytes:
    """Return `PreparedModel.output_metadata_model`, or empty bytes if `skeleton` is empty or fails to load."""
    if not skeleton or not options:
        return b""
    with suppress(Exception):  # The copied options lack the caller's custom ops, which the skeleton may need.
        inferred_outputs = open_probe(skeleton, copy_options(options)).get_outputs()
        proto = onnx.load_from_string(skeleton)
        for declared, inferred in zip(proto.graph.output, inferred_outputs, strict=True):
            if inferred.shape and declared.type.HasField("tensor_type"):
                element_type = declared.type.tensor_type.elem_type
                declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, inferred.shape))
        # The model needs no nodes, because each output is also an input.
        unique_outputs = {output.name: output for output in proto.graph.output}
        model = create_small_model([], list(unique_outputs.values()), [], ir_version=proto.ir_version)
        model.graph.output.extend(proto.graph.output)
        return model.SerializeToString()
    return b""


def rebuild_output_metadata_model(source: str | bytes, options: ort.SessionOptions) -> bytes:
    """Return `PreparedModel.output_metadata_model` for a session whose fingerprint differs from the cached one."""
    skeleton = _serialize_skeleton_if_dynamic(io.load(source, get_data_directory(options)))
    return _build_output_metadata_model(skeleton, options)


def _release_free_memory() -> None:
    """Collect the optimizer's graphs, and return their memory to the system. glibc would keep it for the process."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _needs_garbage_collection(original: OriginalModel) -> bool:
    """A graph has reference cycles, and would keep its weights and files while ONNX Runtime loads them again.

    A collection scans the whole program's heap, which can take longer than optimizing a small model.
    """
    weight_bytes = sum(use.tensor.nbytes for use in iter_tensor_uses(original.model))
    return weight_bytes > _MAX_UNCOLLECTED_BYTES or bool(original.data_locations)


@contextmanager
def prepare_model(
    original: OriginalModel, options: ort.SessionOptions | None, settings: Settings, model_path: Path | None
) -> Iterator[PreparedModel]:
    """Optimize `original`, and write the result to `model_path` if possible. Temporary files last until the block ends.

    The caller should drop its reference to `original` before entering the block, so that the weights can be freed.
    Without `options`, the result has no output metadata.
    """
    model = original.model
    probes = original.probes
    needs_collection = _needs_garbage_collection(original)
    skeleton = _serialize_skeleton_if_dynamic(model) if options else b""
    report = optimize_model(model, settings.choices, checked=True, keeps_float16_convs=settings.has_float16_convs)
    if not report.fused:
        del model, original
        if needs_collection:
            _release_free_memory()
        yield PreparedModel(report, model=None, data_path=None, probes=probes, output_metadata_model=b"")
        return
    with io.create_session_input(model, model_path, inline=settings.inlines_weights) as source:
        del model, original
        if needs_collection:
            _release_free_memory()
        yield PreparedModel(
            report,
            model=source,
            data_path=source.with_suffix(".data") if isinstance(source, Path) else None,
            probes=probes,
            output_metadata_model=_build_output_metadata_model(skeleton, options),
        )
