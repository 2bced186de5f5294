"""The base of all op schemas. A schema is a frozen dataclass whose fields are the op's inputs and attributes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import numpy as np

from ortnorm.schemas.dtypes import FLOAT32_BINDING, DType, TypeBinding, TypeVariable

DOMAIN = "ai.ortnorm"
OPSET_VERSION = 1
MIN_RANK = 2
MAX_RANK = 5
SCHEMA_VERSION_ATTRIBUTE = "schema_version"
UNVERSIONED = 0
"""The SCHEMA_VERSION of an op that was released without that attribute. It can never gain an attribute."""

Array = np.ndarray
Shape = tuple[Any, ...]
"""Its dims are integers, or the optimizer's symbolic dims."""
AttributeValue = float | int | str


class TensorInfo(NamedTuple):
    """What a shape rule knows of an input."""

    shape: Shape
    values: Any
    """A flat list for an integer constant, and otherwise None."""

    @property
    def is_present(self) -> bool:
        """An input that is left out has the shape (0,)."""
        return self.shape != (0,)


def broadcast_dims(dims: Iterable[Any]) -> Any:
    """Return the dim that `dims` broadcast to. Symbolic dims implement that themselves."""
    distinct = dict.fromkeys(dim for dim in dims if dim != 1)
    symbol = next((dim for dim in distinct if not isinstance(dim, int)), None)
    return min(distinct, default=1) if symbol is None else symbol.broadcast_dims(distinct)


def broadcast_equal_ranks(shapes: Iterable[Shape]) -> Shape:
    return tuple(map(broadcast_dims, zip(*shapes, strict=True)))


class EnumAttribute(IntEnum):
    """A string attribute. Kernels receive the index of its value."""

    @property
    def serialized_name(self) -> str:
        return self.name.rstrip("_")


class DataFormat(EnumAttribute):
    NCHW, NHWC = range(2)


def declare_input(dtype: DType | TypeVariable) -> Any:
    """Declare an input that may be left out or empty."""
    return field(default=None, metadata={"dtype": dtype})


def declare_range(minimum: float, maximum: float, *, default: Any) -> Any:
    """Declare a numeric attribute. Both bounds are inclusive."""
    return field(default=default, metadata={"range": (minimum, maximum)})


class AttributeSpec(NamedTuple):
    default: EnumAttribute | bool | int | float
    minimum: float
    maximum: float

    @property
    def choices(self) -> list[str]:
        if not isinstance(self.default, EnumAttribute):
            return []
        return [member.serialized_name for member in type(self.default)]

    def accepts_value(self, value: object) -> bool:
        if type(value) is not type(serialize_attribute(self.default)):
            return False
        return self.minimum <= value <= self.maximum if isinstance(value, int | float) else value in self.choices

    def deserialize_value(self, value: Any) -> EnumAttribute | bool | int | float:
        return type(self.default)(self.choices.index(value) if self.choices else value)


def serialize_attribute(value: EnumAttribute | bool | int | float) -> AttributeValue:
    if isinstance(value, EnumAttribute):
        return value.serialized_name
    return int(value) if isinstance(value, bool) else value


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(declare_range, field))
def declare_schema[T](cls: type[T]) -> type[T]:
    return dataclass(frozen=True, kw_only=True, eq=False)(cls)


@declare_schema
class Op[T]:
    """`T` is the tensor type: an array in the reference, a value in the optimizer, a `Tensor` in an op kernel."""

    INPUTS: ClassVar[tuple[str, ...]]
    """The names of the inputs, in the node's order. All other fields are attributes."""
    OUTPUTS: ClassVar[tuple[str, ...]] = ("y",)
    LAYOUT_SENSITIVE_INPUTS: ClassVar[tuple[str, ...]] = ("x",)
    """The inputs whose layout is `data_format`. All outputs have that layout too."""
    FORMATS: ClassVar[tuple[DataFormat, ...]] = (DataFormat.NCHW, DataFormat.NHWC)
    """The layouts that the kernel supports. If there is only one, `data_format` is not an attribute."""
    TYPE_BINDINGS: ClassVar[tuple[TypeBinding, ...]] = (FLOAT32_BINDING,)
    """The combinations of dtypes that the kernel supports."""
    SCHEMA_VERSION: ClassVar[int] = 1
    """Increment it when the op gains an attribute. Older libraries then refuse nodes that they would run wrongly."""

    x: T = field(metadata={"dtype": TypeVariable.DATA})
    data_format: DataFormat = DataFormat.NCHW

    def infer_shape(self: "Op[TensorInfo]") -> Shape:
        """Return the shape of every output. Here and in `compute_reference`, the channels come last."""
        return self.x.shape

    def compute_reference(self: "Op[Array]") -> list[Array]:
        raise NotImplementedError

    def simplify_op(self) -> "Op[T]":
        """Return the equivalent op that is written to a file."""
        return self

    def describe_fusions(self: "Op[TensorInfo]") -> list[str]:
        """Return the report's names for the operations that are fused into this op, in execution order."""
        return []

    @property
    def inputs(self) -> dict[str, T]:
        return {name: getattr(self, name) for name in self.INPUTS}

    @classmethod
    @cache
    def get_input_dtypes(cls) -> dict[str, DType | TypeVariable]:
        declarations = {declaration.name: declaration for declaration in fields(cls)}
        return {name: declarations[name].metadata["dtype"] for name in cls.INPUTS}

    @classmethod
    def is_integer_input(cls, name: str) -> bool:
        return cls.get_input_dtypes()[name] == DType.INT64

    @classmethod
    @cache
    def get_attribute_specs(cls) -> dict[str, AttributeSpec]:
        """`schema_version` is not among them, because it is no field."""
        excluded = (*cls.INPUTS, "data_format") if len(cls.FORMATS) == 1 else cls.INPUTS
        return {
            declaration.name: AttributeSpec(getattr(cls, declaration.name), *declaration.metadata.get("range", (0, 1)))
            for declaration in fields(cls)
            if declaration.name not in excluded
        }

    @classmethod
    def get_supported_versions(cls) -> range:
        """Return the values of `schema_version` that this op can read. A missing attribute counts as UNVERSIONED."""
        return range(min(cls.SCHEMA_VERSION, 1), cls.SCHEMA_VERSION + 1)

    @property
    def attribute_values(self) -> dict[str, AttributeValue]:
        """The attributes, as a node holds them."""
        values = {
            name: serialize_attribute(type(spec.default)(getattr(self, name)))
            for name, spec in self.get_attribute_specs().items()
        }
        if self.SCHEMA_VERSION != UNVERSIONED:
            values[SCHEMA_VERSION_ATTRIBUTE] = self.SCHEMA_VERSION
        return values

    @classmethod
    def from_node(cls, inputs: Sequence[T], attributes: Mapping[str, Any]) -> Self:
        """Raise ValueError if `inputs` or `attributes` do not match the schema."""
        arguments = dict[str, Any](zip(cls.INPUTS, inputs, strict=False))
        if len(inputs) > len(cls.INPUTS) or arguments.get("x") is None:
            raise ValueError(f"{cls.__name__} takes x and up to {len(cls.INPUTS) - 1} other inputs")
        attributes = dict(attributes)
        version = attributes.pop(SCHEMA_VERSION_ATTRIBUTE, UNVERSIONED)
        if version not in cls.get_supported_versions():
            raise ValueError(f"{cls.__name__} does not support {SCHEMA_VERSION_ATTRIBUTE} {version!r}")
        for name, value in attributes.items():
            spec = cls.get_attribute_specs().get(name)
            if spec is None or not spec.accepts_value(value):
                raise ValueError(f"{cls.__name__} has no attribute {name} that can be {value!r}")
            arguments[name] = spec.deserialize_value(value)
        return cls(**arguments)

    def map_inputs(self, convert: Callable[[str, T], Any]) -> "Op[Any]":
        """Return the same op, with each input replaced by `convert(name, input)`."""
        return replace(self, **{name: convert(name, tensor) for name, tensor in self.inputs.items()})

    def infer_output_shape(self: "Op[TensorInfo]") -> Shape:
        """Like `infer_shape`, but the inputs and the result have the layout `data_format`."""
        if self.data_format == DataFormat.NHWC:
            return self.infer_shape()

        def move_channels_last(name: str, info: TensorInfo) -> TensorInfo:
            if name not in self.LAYOUT_SENSITIVE_INPUTS:
                return info
            return TensorInfo((info.shape[0], *info.shape[2:], *info.shape[1:2]), None)

        batch_size, *spatial_shape, channels = self.map_inputs(move_channels_last).infer_shape()
        return batch_size, channels, *spatial_shape

    def infer_output_shapes(self: "Op[TensorInfo]") -> list[Shape]:
        """Override it if the outputs differ in shape."""
        return [self.infer_output_shape()] * len(self.OUTPUTS)

    def evaluate_reference(self) -> list[Array]:
        """Return the outputs in float64, for array inputs in the layout `data_format`. Kernels are tested by it."""
        channel_axis = 1 if self.data_format == DataFormat.NCHW else -1

        def convert_input(name: str, tensor: Any) -> Array:
            declared = self.get_input_dtypes()[name]
            is_integer = declared in (DType.INT64, DType.UINT8)
            array = np.asarray(() if tensor is None else tensor, declared.name.lower() if is_integer else np.float64)
            has_layout = name in self.LAYOUT_SENSITIVE_INPUTS and array.ndim >= MIN_RANK
            return np.moveaxis(array, channel_axis, -1) if has_layout else array

        with np.errstate(all="ignore"):
            outputs = self.map_inputs(convert_input).compute_reference()
        return [np.moveaxis(output, -1, channel_axis) for output in outputs]
