"""The table of traits of the standard ops. An op that is not listed has no traits, which is always safe."""

from enum import IntFlag, auto
from functools import cache
from typing import NamedTuple


class Trait(IntFlag):
    VIEW = auto()
    """The op preserves the elements and their order in memory."""
    DATA_MOVEMENT = auto()
    """Each output element is a copy of an input element, or nearly so, as in a Cast or a Resize."""
    UNARY = auto()
    """The op is elementwise in its first input, and runs in any layout."""
    BINARY = auto()
    """The op is elementwise in all its inputs, with broadcasting, and runs in any layout."""
    ELEMENTWISE = auto()
    """Each output element is a continuous function of the inputs at one index. UNARY and BINARY imply this trait."""
    COMPARISON = auto()
    SUM_REDUCTION = auto()
    """The op is a reduction that the norm matcher can express as a mean."""
    MIXING = auto()
    """Each output element is a continuous function of many input elements, with no learned weights."""
    CONVOLUTION = auto()
    WEIGHTED = auto()
    """Each output element is a sum of products, whose weights are the second input."""
    NORM = auto()
    """The op is a complete normalization that always computes its statistics from its input."""
    LAYER = auto()
    """The results depend on the summation order, so no model relies on their exact rounding."""
    ROUNDING_SENSITIVE = auto()
    """A rounding error in an input can change the result: the op is discontinuous, or its domain has a boundary."""
    DISCRETIZING = auto()
    """The op rounds, compares or selects, so `verify` compares two models separately before and after it."""
    SHAPE_ONLY = auto()
    """The op reads the shape of its input, but not the elements."""
    CONTAINER = auto()
    """The op produces or consumes a sequence or an optional."""
    NEVER_CONSTANT = auto()
    """The outputs are not constants even if all inputs are. For DequantizeLinear, this keeps weights quantized."""
    PROMOTABLE = auto()
    """A float16 node may compute in float32, with no rounding before or after it."""
    BLOCKED_LAYOUT = auto()
    """ONNX Runtime runs the op in its blocked layout, NCHWc, if the input has rank 4."""
    EXACT_INFERENCE = auto()
    """A test checks ONNX's shape inference against the kernel, so that inference is trusted with static dims."""


class OpTraits(NamedTuple):
    traits: Trait
    attributes: str | None = None
    """The space-separated attribute names that the matchers handle, over all opsets. None if no matcher reads any."""


_VIEW = Trait.VIEW | Trait.DATA_MOVEMENT | Trait.PROMOTABLE
_UNARY = Trait.UNARY | Trait.ELEMENTWISE | Trait.PROMOTABLE
_BINARY = Trait.BINARY | Trait.ELEMENTWISE | Trait.PROMOTABLE
_SUM_REDUCTION = Trait.SUM_REDUCTION | Trait.MIXING | Trait.PROMOTABLE
_NORM = Trait.NORM | Trait.LAYER | Trait.PROMOTABLE
_CONVOLUTION = Trait.CONVOLUTION | Trait.WEIGHTED | Trait.PROMOTABLE
_DISCRETIZING = Trait.ROUNDING_SENSITIVE | Trait.DISCRETIZING
_DATA_MOVEMENT = Trait.DATA_MOVEMENT | Trait.PROMOTABLE

_WINDOW_ATTRIBUTES = "auto_pad dilations kernel_shape pads strides"
_REDUCTION_ATTRIBUTES = "axes keepdims noop_with_empty_axes"
_LAYER_NORM_ATTRIBUTES = "axis epsilon stash_type"
_ATTENTION_ATTRIBUTES = """is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size
    scale softcap softmax_precision"""
_RESIZE_ATTRIBUTES = """antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value
    keep_aspect_ratio_policy mode nearest_mode"""

OP_TRAITS = {
    "Abs": OpTraits(_UNARY),
    "Acos": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Acosh": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Add": OpTraits(_BINARY),
    "ArgMax": OpTraits(_DISCRETIZING),
    "ArgMin": OpTraits(_DISCRETIZING),
    "Asin": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Asinh": OpTraits(Trait.ELEMENTWISE),
    "Atan": OpTraits(Trait.ELEMENTWISE),
    "Atanh": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Attention": OpTraits(Trait.LAYER, _ATTENTION_ATTRIBUTES),
    "AveragePool": OpTraits(
        Trait.MIXING | Trait.PROMOTABLE | Trait.BLOCKED_LAYOUT, f"{_WINDOW_ATTRIBUTES} ceil_mode count_include_pad"
    ),
    "BatchNormalization": OpTraits(Trait.PROMOTABLE, "epsilon momentum spatial training_mode"),
    "Bernoulli": OpTraits(Trait.NEVER_CONSTANT),
    "Cast": OpTraits(Trait.DATA_MOVEMENT, "round_mode saturate to"),
    "CastLike": OpTraits(Trait.DATA_MOVEMENT, "round_mode saturate"),
    "Ceil": OpTraits(_DISCRETIZING),
    "Celu": OpTraits(Trait.ELEMENTWISE),
    "Clip": OpTraits(_UNARY, "max min"),
    "Compress": OpTraits(Trait.DATA_MOVEMENT),
    "Concat": OpTraits(_DATA_MOVEMENT, "axis"),
    "Conv": OpTraits(_CONVOLUTION | Trait.BLOCKED_LAYOUT, f"{_WINDOW_ATTRIBUTES} group"),
    "ConvInteger": OpTraits(Trait(0), f"{_WINDOW_ATTRIBUTES} group"),
    "ConvTranspose": OpTraits(_CONVOLUTION, f"{_WINDOW_ATTRIBUTES} group output_padding output_shape"),
    "Cos": OpTraits(_UNARY),
    "Cosh": OpTraits(Trait.ELEMENTWISE),
    "CumSum": OpTraits(Trait.MIXING),
    "DFT": OpTraits(Trait.MIXING),
    "DepthToSpace": OpTraits(_DATA_MOVEMENT | Trait.EXACT_INFERENCE, "blocksize mode"),
    "DequantizeLinear": OpTraits(Trait.NEVER_CONSTANT),
    "Div": OpTraits(_BINARY),
    "Dropout": OpTraits(Trait.DATA_MOVEMENT | Trait.NEVER_CONSTANT),
    "DynamicQuantizeLinear": OpTraits(_DISCRETIZING),
    "Einsum": OpTraits(Trait.MIXING | Trait.PROMOTABLE),
    "Elu": OpTraits(_UNARY, "alpha"),
    "Equal": OpTraits(Trait.COMPARISON | Trait.ROUNDING_SENSITIVE),
    "Erf": OpTraits(_UNARY),
    "Exp": OpTraits(_UNARY),
    "Expand": OpTraits(_DATA_MOVEMENT),
    "EyeLike": OpTraits(Trait.SHAPE_ONLY),
    "Flatten": OpTraits(_VIEW, "axis"),
    "Floor": OpTraits(_DISCRETIZING),
    "GRU": OpTraits(Trait.LAYER | Trait.PROMOTABLE),
    "Gather": OpTraits(_DATA_MOVEMENT),
    "GatherElements": OpTraits(Trait.DATA_MOVEMENT),
    "GatherND": OpTraits(Trait.DATA_MOVEMENT | Trait.EXACT_INFERENCE),
    "Gelu": OpTraits(_UNARY, "approximate"),
    "Gemm": OpTraits(Trait.WEIGHTED | Trait.PROMOTABLE, "alpha beta transA transB"),
    "GlobalAveragePool": OpTraits(_SUM_REDUCTION | Trait.BLOCKED_LAYOUT),
    "GlobalLpPool": OpTraits(Trait.MIXING),
    "GlobalMaxPool": OpTraits(_DATA_MOVEMENT | Trait.BLOCKED_LAYOUT),
    "Greater": OpTraits(_DISCRETIZING | Trait.COMPARISON),
    "GreaterOrEqual": OpTraits(_DISCRETIZING | Trait.COMPARISON),
    "GroupNormalization": OpTraits(_NORM, "epsilon num_groups stash_type"),
    "HardSigmoid": OpTraits(_UNARY, "alpha beta"),
    "HardSwish": OpTraits(_UNARY),
    "Hardmax": OpTraits(_DISCRETIZING),
    "Identity": OpTraits(_VIEW | _UNARY),
    "If": OpTraits(Trait.NEVER_CONSTANT),
    "InstanceNormalization": OpTraits(_NORM, "epsilon"),
    "IsInf": OpTraits(Trait.ROUNDING_SENSITIVE),
    "IsNaN": OpTraits(Trait.ROUNDING_SENSITIVE),
    "LRN": OpTraits(Trait.LAYER),
    "LSTM": OpTraits(Trait.LAYER | Trait.PROMOTABLE),
    "LayerNormalization": OpTraits(_NORM, _LAYER_NORM_ATTRIBUTES),
    "LeakyRelu": OpTraits(_UNARY, "alpha"),
    "Less": OpTraits(_DISCRETIZING | Trait.COMPARISON),
    "LessOrEqual": OpTraits(_DISCRETIZING | Trait.COMPARISON),
    "Log": OpTraits(_UNARY | Trait.ROUNDING_SENSITIVE),
    "LogSoftmax": OpTraits(Trait.MIXING | Trait.PROMOTABLE),
    "Loop": OpTraits(Trait.NEVER_CONSTANT),
    "LpNormalization": OpTraits(_NORM, "axis p"),
    "LpPool": OpTraits(Trait.MIXING),
    "MatMul": OpTraits(Trait.WEIGHTED | Trait.PROMOTABLE),
    "Max": OpTraits(_BINARY),
    "MaxPool": OpTraits(_DATA_MOVEMENT | Trait.BLOCKED_LAYOUT, f"{_WINDOW_ATTRIBUTES} ceil_mode storage_order"),
    "Mean": OpTraits(Trait.ELEMENTWISE | Trait.PROMOTABLE),
    "MeanVarianceNormalization": OpTraits(_NORM, "across_channels axes normalize_variance"),
    "Min": OpTraits(_BINARY),
    "Mish": OpTraits(_UNARY),
    "Mod": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Mul": OpTraits(_BINARY),
    "Multinomial": OpTraits(Trait.NEVER_CONSTANT),
    "Neg": OpTraits(_UNARY),
    "NonMaxSuppression": OpTraits(_DISCRETIZING),
    "NonZero": OpTraits(Trait.ROUNDING_SENSITIVE),
    "OneHot": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Optional": OpTraits(Trait.CONTAINER),
    "OptionalGetElement": OpTraits(Trait.CONTAINER),
    "PRelu": OpTraits(_BINARY),
    "Pad": OpTraits(_DATA_MOVEMENT, "mode pads value"),
    "Pow": OpTraits(_BINARY),
    "QuantizeLinear": OpTraits(_DISCRETIZING),
    "RMSNormalization": OpTraits(_NORM, _LAYER_NORM_ATTRIBUTES),
    "RNN": OpTraits(Trait.LAYER),
    "RandomNormal": OpTraits(Trait.NEVER_CONSTANT),
    "RandomNormalLike": OpTraits(Trait.SHAPE_ONLY | Trait.NEVER_CONSTANT),
    "RandomUniform": OpTraits(Trait.NEVER_CONSTANT),
    "RandomUniformLike": OpTraits(Trait.SHAPE_ONLY | Trait.NEVER_CONSTANT),
    "Range": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Reciprocal": OpTraits(_UNARY | Trait.ROUNDING_SENSITIVE),
    "ReduceL1": OpTraits(Trait.MIXING),
    "ReduceL2": OpTraits(_SUM_REDUCTION, _REDUCTION_ATTRIBUTES),
    "ReduceLogSum": OpTraits(Trait.ROUNDING_SENSITIVE),
    "ReduceLogSumExp": OpTraits(Trait.MIXING),
    "ReduceMax": OpTraits(_DATA_MOVEMENT, _REDUCTION_ATTRIBUTES),
    "ReduceMean": OpTraits(_SUM_REDUCTION, _REDUCTION_ATTRIBUTES),
    "ReduceMin": OpTraits(_DATA_MOVEMENT, _REDUCTION_ATTRIBUTES),
    "ReduceProd": OpTraits(Trait.MIXING, _REDUCTION_ATTRIBUTES),
    "ReduceSum": OpTraits(_SUM_REDUCTION, _REDUCTION_ATTRIBUTES),
    "ReduceSumSquare": OpTraits(_SUM_REDUCTION, _REDUCTION_ATTRIBUTES),
    "Relu": OpTraits(_UNARY),
    "Reshape": OpTraits(_VIEW, "allowzero"),
    "Resize": OpTraits(_DATA_MOVEMENT, _RESIZE_ATTRIBUTES),
    "Round": OpTraits(_DISCRETIZING),
    "STFT": OpTraits(Trait.MIXING, "onesided"),
    "Scan": OpTraits(Trait.NEVER_CONSTANT),
    "ScatterElements": OpTraits(Trait.DATA_MOVEMENT),
    "ScatterND": OpTraits(Trait.DATA_MOVEMENT),
    "Selu": OpTraits(_UNARY),
    "SequenceAt": OpTraits(Trait.CONTAINER),
    "SequenceConstruct": OpTraits(Trait.CONTAINER),
    "SequenceErase": OpTraits(Trait.CONTAINER),
    "SequenceInsert": OpTraits(Trait.CONTAINER),
    "Shape": OpTraits(Trait.SHAPE_ONLY | Trait.PROMOTABLE),
    "Shrink": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Sigmoid": OpTraits(_UNARY),
    "Sign": OpTraits(_DISCRETIZING),
    "SimplifiedLayerNormalization": OpTraits(_NORM, _LAYER_NORM_ATTRIBUTES),
    "Sin": OpTraits(_UNARY),
    "Sinh": OpTraits(Trait.ELEMENTWISE),
    "Size": OpTraits(Trait.SHAPE_ONLY | Trait.PROMOTABLE),
    "Slice": OpTraits(_DATA_MOVEMENT, "axes ends starts"),
    "Softmax": OpTraits(Trait.MIXING | Trait.PROMOTABLE, "axis"),
    "Softplus": OpTraits(_UNARY),
    "Softsign": OpTraits(Trait.ELEMENTWISE | Trait.PROMOTABLE),
    "SpaceToDepth": OpTraits(_DATA_MOVEMENT | Trait.EXACT_INFERENCE, "blocksize mode"),
    "Split": OpTraits(_DATA_MOVEMENT | Trait.EXACT_INFERENCE, "axis num_outputs split"),
    "SplitToSequence": OpTraits(Trait.CONTAINER),
    "Sqrt": OpTraits(_UNARY | Trait.ROUNDING_SENSITIVE),
    "Squeeze": OpTraits(_VIEW, "axes"),
    "Sub": OpTraits(_BINARY),
    "Sum": OpTraits(_BINARY),
    "Swish": OpTraits(_UNARY, "alpha"),
    "Tan": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Tanh": OpTraits(_UNARY),
    "ThresholdedRelu": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Tile": OpTraits(_DATA_MOVEMENT),
    "TopK": OpTraits(_DISCRETIZING),
    "Transpose": OpTraits(_DATA_MOVEMENT, "perm"),
    "Trilu": OpTraits(Trait.DATA_MOVEMENT),
    "Unique": OpTraits(Trait.ROUNDING_SENSITIVE),
    "Unsqueeze": OpTraits(_VIEW, "axes"),
    "Upsample": OpTraits(_DATA_MOVEMENT, "mode scales"),
    "Where": OpTraits(_DATA_MOVEMENT),
}


@cache
def get_op_types(traits: Trait) -> frozenset[str]:
    """Return the op types that have any of `traits`."""
    return frozenset(op_type for op_type, entry in OP_TRAITS.items() if entry.traits & traits)
