"""Invalid nodes get an error that names the op and the cause, and nothing crashes."""

import numpy as np
import pytest

from ortnorm.schemas.axis_softmax import AxisSoftmax
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.inverted_residual import InvertedResidual
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.modulated_norm import ModulatedNorm
from ortnorm.schemas.moments import Moments
from ortnorm.schemas.norm_conv import NormConv
from ortnorm.schemas.pool import Pool
from ortnorm.schemas.shuffle import Shuffle
from tests.support.native import list_op_cases, run_op
from tests.support.nodes import choose_random, create_ones, create_random_node
from tests.support.subprocesses import run_in_subprocess
from tests.support.systems import needs_linux

X = create_ones(2, 4, 3, 4)
STORED = {"mean": create_ones(4), "variance": create_ones(4)}
POOL = {"window": np.array([2, 3]), "strides": np.array([1, 1])}
WEIGHT = {"weight": create_ones(5, 4, 3, 3)}


@pytest.mark.parametrize("uses_constants", [True, False])
@pytest.mark.parametrize(
    ("op", "node", "cause"),
    [
        (InstanceNormAffine, {"x": create_ones(2, 4, 3, dtype=np.float64)}, "double"),
        (InstanceNormAffine, {"gamma": create_ones(4, dtype=np.int64)}, "int64"),
        (InstanceNormAffine, {"x": create_ones(4)}, "x has rank 1, not 2 to 5"),
        (Moments, {"x": create_ones(2, 4, 3, dtype=np.float16)}, "float16"),
        (AxisSoftmax, {"axis": 4}, "axis is 4, but x has rank 4"),
        (InvertedResidual, {}, "all weights are left out"),
        (InvertedResidual, WEIGHT, "weight must have a kernel of one tap"),
        (InvertedResidual, {"weight": create_ones(5, 4)}, "weight has rank 2, not 3 or 4"),
        (InvertedResidual, {"expand_weight": create_ones(5, 3, 1, 1)}, "expand_weight takes 3 channels, but its input"),
        (InvertedResidual, {"depthwise_weight": create_ones(4, 2, 3, 3)}, "has size 2 on axis 1, not 1"),
        (InvertedResidual, {"depthwise_weight": create_ones(4, 1, 5, 5)}, "too small for 5 taps"),
        (InvertedResidual, {"squeeze_weight": create_ones(4, 4, 1, 1)}, "must be given together"),
        (InvertedResidual, {"expand_weight": create_ones(4, 4, 1, 1), "residual": X}, "so weight is needed"),
        (InvertedResidual, {"weight": create_ones(4, 4, 1, 1), "bias": create_ones(3)}, "bias has 3 values"),
        (ModulatedNorm, {}, "scale has rank 0, not 4"),
        (ModulatedNorm, {"scale": create_ones(2, 4, 2, 4)}, "scale has size 2 on axis 2, which does not broadcast"),
        (Moments, {"x": create_ones()}, "x has rank 0"),
        (LayerNormAffine, {"x": create_ones(1, 2, 1, 1, 1, 2)}, "x has rank 6"),
        (InstanceNormAffine, {"gamma": create_ones(3)}, "gamma has 3 values, which does not fit 4 channels"),
        (InstanceNormAffine, {"beta": create_ones(4, 2)}, "beta has 8 values"),
        (InstanceNormAffine, {"groups": 3}, "groups is 3, which does not divide 4 channels"),
        (InstanceNormAffine, {"groups": -1}, "attribute groups must be an integer from 0 to 2147483648, not -1"),
        (InstanceNormAffine, {"epsilon": 1}, "attribute epsilon must be a float"),
        (InstanceNormAffine, {"epsilon": -1.0}, "attribute epsilon must be a float of at least 0"),
        (InstanceNormAffine, {"data_format": "CHWN"}, "attribute data_format must be one of NCHW, NHWC"),
        (InstanceNormAffine, {"activation": "%s" * 100}, "attribute activation must be one of"),
        (
            InstanceNormAffine,
            {"activation": "Snake", "activation_a": create_ones(1)},
            "the activation needs activation_b",
        ),
        (InstanceNormAffine, {"residual": create_ones(2, 4, 3, 1)}, "residual has size 1 on axis 3, not 4"),
        (InstanceNormAffine, {"pads": np.array([1, 1])}, "pads has 2 values, not 4"),
        (InstanceNormAffine, {"pads": np.array([1, 1, -1, 1])}, "pads[2] is -1, not 0 to"),
        (
            InstanceNormAffine,
            {"x": create_ones(1, 1, 0), "pads": np.array([1, 1]), "pad_mode": "edge"},
            "an empty axis",
        ),
        (FusedBatchNorm, {}, "mean and variance are needed"),
        (FusedBatchNorm, {"mean": create_ones(3), "variance": create_ones(3)}, "mean has 3 values"),
        (FusedBatchNorm, STORED | {"gamma": create_ones(2, 4)}, "values, which does not fit"),
        (FusedBatchNorm, STORED | {"is_training": 2}, "attribute is_training must be an integer from 0 to 1"),
        (LayerNormAffine, {"gamma": create_ones(2, 4)}, "gamma has 8 values"),
        (NormConv, {}, "weight has rank 0 and 0 values, but must have rank 3 to 5"),
        (NormConv, {"weight": create_ones(5, 4, 3)}, "weight has rank 3, but x has rank 4"),
        (NormConv, {"weight": create_ones(5, 2, 3, 3)}, "weight takes 2 channels, but x has 4"),
        (NormConv, {"weight": create_ones(5, 4, 5, 1)}, "spatial size of 4 with 0 of padding, too small for 5 taps"),
        (NormConv, WEIGHT | {"bias": create_ones(4)}, "bias has 4 values"),
        (NormConv, WEIGHT | {"stride": 0}, "attribute stride must be"),
        (NormConv, WEIGHT | {"transposed": 1, "upsample": 2}, "transposed is 1, so upsample and dilation must be 1"),
        (Pool, POOL | {"pads": np.array([0, 0, 0, 3])}, "pads[3] is 3, but must be less than window[1], which is 3"),
        (Pool, POOL | {"strides": np.array([1])}, "strides has 1 values, not 2"),
        (Pool, POOL | {"window": np.array([2, 0])}, "window[1] is 0, not 1 to"),
        (Shuffle, {"to_depth": 1}, "x is 4 by 3, not a multiple of block 2"),
        (Shuffle, {"block": 3}, "x has 4 channels, not a multiple of the square of block 3"),
        (Moments, {"schema_version": 1}, "schema_version is 1, but this library supports up to 0; upgrade ortnorm"),
        (Moments, {"schema_version": -1}, "attribute schema_version must be at least 0"),
    ],
)
def test_the_error_names_the_op_and_the_cause(op, node, cause, uses_constants):
    with pytest.raises(Exception, match=op.__name__) as raised:
        run_op(op, {"x": X} | node, fed_inputs=("x",) if uses_constants else op.INPUTS)
    assert cause in str(raised.value)


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("ORTNORM_ISA", "mmx")
    with pytest.raises(Exception, match="ORTNORM_ISA=mmx"):
        run_op(InstanceNormAffine, {"x": X})


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(0, 4), (0, 4, 4), (2, 0, 0), (2, 4, 0, 4)])
@pytest.mark.parametrize("op", [FusedBatchNorm, InstanceNormAffine, LayerNormAffine], ids=lambda op: op.__name__)
def test_empty_in_empty_out(op, shape, layout):
    node = {"x": create_ones(*shape), "data_format": layout} | ({"is_training": 1} if op is FusedBatchNorm else {})
    assert run_op(op, node)[0].shape == shape


def test_an_empty_batch_through_a_convolution():
    assert run_op(NormConv, {"x": create_ones(0, 5, 6, 4), "statistics": "batch"} | WEIGHT)[0].shape == (0, 3, 4, 5)


def _create_damaged_node(op, seed):
    """Return a valid node with a few inputs or attributes missing, misshapen or mistyped."""
    rng = np.random.default_rng(seed)
    node = create_random_node(op, seed)
    for name in rng.choice([*op.INPUTS, *op.get_attribute_specs()], rng.integers(4)).tolist():
        if rng.random() < 0.2:
            node.pop(name, None)
        elif name in op.get_attribute_specs():
            node[name] = choose_random(
                rng, [0, 1, 2, 3, 8, -1, 2**31, 2**62, 0.5, np.nan, "", "NHWC", "edge", "batch", "Snake", [1]]
            )
        elif name == "pads":
            node[name] = rng.choice([0, 1, 2, 9, -1, -7, 2**20, 2**62], rng.integers(8), p=[0.23] * 4 + [0.02] * 4)
        else:
            shape = list(np.shape(node.get(name, ())))
            edit = slice(start := rng.integers(len(shape) + 1), start + rng.integers(2))
            shape[edit] = rng.choice([0, 1, 1, 2, 3, 17], rng.integers(3)).tolist()
            node[name] = create_ones(*shape, dtype=choose_random(rng, [np.float32] * 9 + [np.float16, np.int64]))
    return node


def _run_damaged_nodes(count):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
    outcomes = set()
    for op, seed, is_fed in list_op_cases(count):
        node = _create_damaged_node(op, seed)
        print(seed, flush=True)
        try:
            run_op(op, node, fed_inputs=op.INPUTS if is_fed else ("x",))
            outcomes.add("result")
        except Exception as error:
            assert "onnxruntime" in type(error).__module__, error
            outcomes.add("error")
    assert outcomes == {"result", "error"}


@needs_linux
def test_damaged_nodes_give_a_result_or_an_error():
    run_in_subprocess(_run_damaged_nodes, 1500)
