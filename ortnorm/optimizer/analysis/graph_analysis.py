"""Stores the type, shape and contents of every value, as far as the declarations of the inputs determine them."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape, create_symbolic_dim, is_static
from ortnorm.optimizer.analysis.nodes import (
    FusedNode,
    Operand,
    get_attribute,
    get_input,
    get_op_type,
    get_standard_opset,
    is_custom_op,
)
from ortnorm.optimizer.analysis.polynomial import Expression
from ortnorm.schemas.registry import OPS
from ortnorm.schemas.schema import Op, TensorInfo

MAX_CONSTANT_ELEMENT_COUNT = 2**24
"""The size limit for a constant that is read or computed. It does not apply to weights."""
_INITIAL_CONSTANT_BUDGET = 2**26

FROM_HALF = "ortnorm.from_half"
"""The `meta` key that marks a constant that is float16 in the original model."""
SHAPE_HINT = "ortnorm.shape_hint"
"""The `meta` key of the expected run-time shape of a graph input."""

SEQUENCE_LENGTH_HINT = 256
_WAVEFORM_LENGTH_HINT = 2**15
_SPATIAL_SIZE_HINT_BY_RANK = {4: 224, 5: 64}


@dataclass
class ValueInfo:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    tensor: ir.TensorProtocol | None = None
    """The constant that the model stores, whose data may not be loaded yet."""
    computed_contents: np.ndarray | None = None
    """A numeric array, or an object array of expressions in dims, with None for each unknown element."""
    fill_value: Expression | None = None
    """The value of every element, for a tensor whose shape is not static."""
    is_constant: bool = False
    is_shape_derived: bool = False
    """Whether the value depends only on constants and on the shapes of tensors."""
    is_rounded: bool = False
    """Whether the expressions in `computed_contents` omit a rounding that the graph performs."""
    element_info: "ValueInfo | None" = None
    """Describes the elements, if the value is a sequence or an optional."""


class RuntimeOutputType(NamedTuple):
    """The type of an output, as an ONNX Runtime session reports it."""

    type_name: str
    dims: list[int | str | None]


def read_weight(tensor: ir.TensorProtocol) -> np.ndarray:
    """Return the data of `tensor`. External data is copied and unmapped, so that weights do not stay resident."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    array = tensor.numpy().copy()
    tensor.release()
    return array


def _guess_shape_hint(declared_shape: ir.Shape, dtype: ir.DataType) -> list[int]:
    """Return a shape hint for an input that has none: a batch of one image, volume, waveform or sequence."""
    rank = len(declared_shape)
    non_unit_dims = [dim for dim in declared_shape[1:] if dim != 1]
    is_waveform = dtype.is_floating_point() and len(non_unit_dims) == 1
    size_hint = _SPATIAL_SIZE_HINT_BY_RANK.get(rank, _WAVEFORM_LENGTH_HINT if is_waveform else SEQUENCE_LENGTH_HINT)
    return [1 if axis == 0 else size_hint for axis in range(rank)]


class GraphAnalysis:
    """Maps each value of a model to its ValueInfo. The `inference` module populates it."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = get_standard_opset(model)
        self.constant_budget = _INITIAL_CONSTANT_BUDGET
        """The number of elements that constant propagation may still compute."""
        self.allows_custom_resampling = False
        """Whether pools and Resizes may be replaced with custom ops, in order to run channels-last."""
        self.node_order: dict[ir.Node, tuple[float, ...]] = {}
        """A sort key for each node, which gives a topological order."""
        self.nonzero_dims: set[Dim] = set()
        """The dims that cannot be 0 at run time."""
        self.subgraph_owners: dict[object, ir.Node] = {}
        """Maps each subgraph to the node that has it as an attribute."""
        self.inference_cache: dict[bytes, dict[str, RuntimeOutputType]] = {}
        """Maps a serialized single-node model to the output types that ONNX Runtime inferred for it."""
        self.weight_class_cache: dict[tuple[ir.Value, bool], str] = {}
        """The results of `classify_weights`, by weight and by whether it is transposed."""
        self.attention_masks: set[ir.Value] = set()
        """The rewrites that read these hold for any of their values."""
        self.checked_rewrites: set[Hashable] = set()
        """The signatures of the rewrites that have passed the differential check."""
        self._value_infos: dict[ir.Value, ValueInfo] = {}

    def __getitem__(self, value: ir.Value) -> ValueInfo:
        return self._value_infos.get(value) or ValueInfo()

    def __setitem__(self, value: ir.Value, info: ValueInfo) -> None:
        self._value_infos[value] = info

    def get_shape(self, value: ir.Value) -> Any:
        """Return the Shape of `value`, or None if its rank is unknown."""
        return self[value].shape

    def get_source_dtype(self, value: ir.Value) -> ir.DataType | None:
        """Return the dtype that `value` was originally rounded to, before floating-point Casts or promotion."""
        while (node := value.producer()) and get_op_type(node) == "Cast" and self[value].dtype != ir.DataType.FLOAT16:
            cast_input = get_input(node, 0)
            input_dtype = self[cast_input].dtype
            if input_dtype is None or not input_dtype.is_floating_point():
                break
            value = cast_input
        return ir.DataType.FLOAT16 if value.meta.get(FROM_HALF) else self[value].dtype

    def may_be_empty(self, dim: Dim) -> bool:
        return dim == 0 if is_static(dim) else dim not in self.nonzero_dims

    def get_contents(self, value: ir.Value | None) -> np.ndarray | None:
        """Return the elements of `value`, which may be expressions in dims, or None if they are unknown."""
        if value is None:
            return None
        info = self[value]
        if info.tensor is not None and info.tensor.size <= MAX_CONSTANT_ELEMENT_COUNT:
            return read_weight(info.tensor)
        return info.computed_contents

    def get_array(self, value: ir.Value | None) -> np.ndarray | None:
        """Return the contents of `value` if they are numeric or boolean, and otherwise None."""
        contents = self.get_contents(value)
        return contents if contents is not None and contents.dtype.kind in "fiub" else None

    def get_scalar(self, value: ir.Value | None) -> Expression:
        """Return the expression that every element of `value` equals, or None if none is known."""
        contents = self.get_contents(value)
        if contents is None or contents.dtype.kind not in "fiubO":
            return None if value is None else self[value].fill_value
        return contents.item(0) if contents.size and (contents == contents.flat[0]).all() else None

    def get_argument(self, node: ir.Node, name: str, index: int, default: Any = None) -> Any:
        """Return, as a list, an argument that is the attribute `name` in older opsets and input `index` in newer ones.

        Return `default` if `node` omits the argument, and None if its contents are unknown.
        """
        if name in node.attributes:
            return np.ravel(get_attribute(node, name)).tolist()
        value = get_input(node, index)
        if value is None:
            return default
        contents = self.get_contents(value)
        return None if contents is None else contents.ravel().tolist()

    def get_custom_op(self, node: ir.Node | None) -> Op[Operand] | None:
        """Return the Op of `node`, or None unless it is a custom node that conforms to its schema."""
        if type(node) is FusedNode:
            return node.op
        if node is not None and is_custom_op(node):  # The node was already in the input model.
            inputs = [None if value is None or self.get_shape(value) == (0,) else value for value in node.inputs]
            with suppress(ValueError):
                attributes = {name: attribute.value for name, attribute in node.attributes.items()}
                return OPS[node.op_type].from_node(inputs, attributes)
        return None

    def get_op_info(self, op: Op[Operand]) -> Any:
        """Return a copy of `op` with a TensorInfo for each input."""

        def get_tensor_info(name: str, operand: Operand) -> TensorInfo:
            if operand is None:
                return TensorInfo((0,), [])
            shape = operand.shape if isinstance(operand, np.ndarray) else self.get_shape(operand)
            if not op.is_integer_input(name):
                return TensorInfo(shape, None)
            array = operand if isinstance(operand, np.ndarray) else self.get_array(operand)
            return TensorInfo(shape, None if array is None else array.ravel().tolist())

        return op.map_inputs(get_tensor_info)

    def get_declared_info(self, value: ir.Value) -> ValueInfo:
        """Return the declared type and shape of `value`, with a new symbolic dim for each dynamic axis.

        ONNX Runtime enforces the rank and static dims of a model's inputs, but not that dims of one name are equal.
        """
        if isinstance(value.type, ir.OptionalType):
            element = ir.Value(type=value.type.elem_type, shape=value.shape)
            return ValueInfo(element_info=self.get_declared_info(element))
        dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
        if value.shape is None or dtype is None:
            return ValueInfo(dtype)
        shape_hint = value.meta.get(SHAPE_HINT) or _guess_shape_hint(value.shape, dtype)
        shape = tuple(
            dim if isinstance(dim, int) and dim >= 0 else create_symbolic_dim(size_hint)
            for dim, size_hint in zip(value.shape, shape_hint, strict=True)
        )
        return ValueInfo(dtype, shape)

    def set_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        shape = tuple(tensor.shape.numpy())
        self[value] = ValueInfo(tensor.dtype, shape, tensor=tensor, is_constant=True, is_shape_derived=True)
