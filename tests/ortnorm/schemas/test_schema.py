"""What follows from an op's schema."""

import numpy as np
import pytest

from ortnorm.schemas.dtypes import DType
from ortnorm.schemas.moments import Moments
from ortnorm.schemas.schema import Op, TensorInfo, declare_schema
from tests.support.native import ALL_OPS, create_op
from tests.support.nodes import create_random_node

for_all_ops = pytest.mark.parametrize("op", ALL_OPS, ids=lambda op: op.__name__)
X = np.ones((1, 2, 3))


def get_tensor_info(name, array):
    return TensorInfo((0,), []) if array is None else TensorInfo(array.shape, np.ravel(array)[:6].tolist())


@for_all_ops
def test_the_shape_rule_agrees_with_the_reference(op):
    for seed in range(40):
        node = create_op(op, create_random_node(op, seed))
        expected = [output.shape for output in node.evaluate_reference()]
        assert node.map_inputs(get_tensor_info).infer_output_shapes() == expected


@for_all_ops
def test_attributes_survive_a_round_trip(op):
    node = create_op(op, create_random_node(op, 0))
    assert op.from_node(list(node.inputs.values()), node.attribute_values).attribute_values == node.attribute_values


@for_all_ops
@pytest.mark.parametrize(
    "attributes", [{"epsilom": 1.0}, {"epsilon": 1}, {"epsilon": -1.0}, {"centered": "yes"}, {"schema_version": 99}]
)
def test_an_unknown_or_invalid_attribute_is_an_error(op, attributes):
    with pytest.raises(ValueError, match=next(iter(attributes))):
        op.from_node([X], op(x=X).attribute_values | attributes)


def test_the_integer_inputs():
    names = {name for op in ALL_OPS for name, dtype in op.get_input_dtypes().items() if dtype == DType.INT64}
    assert names == {"pads", "window", "strides", "factors"}


@declare_schema
class NewOp[T](Op[T]):
    INPUTS = ("x",)


class ExtendedNewOp(NewOp):
    SCHEMA_VERSION = 2


def test_a_new_op_writes_and_requires_its_schema_version():
    assert NewOp(x=X).attribute_values["schema_version"] == 1
    assert "schema_version" not in Moments(x=X).attribute_values
    with pytest.raises(ValueError, match="schema_version 0"):
        NewOp.from_node([X], {})


def test_a_schema_reads_older_versions_and_refuses_newer_ones():
    assert ExtendedNewOp.from_node([X], NewOp(x=X).attribute_values).x is X
    with pytest.raises(ValueError, match="schema_version 2"):
        NewOp.from_node([X], ExtendedNewOp(x=X).attribute_values)
