"""Builds random transformers, in the spellings that exporters use, and random masks for them."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortnorm.schemas.fused_attention import LOWEST
from tests.support.nodes import choose_random, create_normal

CHANNELS = 32
HEAD_COUNT = 4
HEAD_SIZE = CHANNELS // HEAD_COUNT
MASK_STYLES = ("none", "additive", "select", "replace", "masked fill")
FILL_VALUES = (LOWEST, -np.inf, -1e9, -1e4, -5.0)
HEAD_STYLES = ("plain", "merged", "sequence first", "einsum", "standard")
OUTPUT_STYLES = ("all", "first token", "last token", "first slice", "masked mean", "masked select")


class TransformerBuilder:
    """An encoder of `x`, [batch, length, CHANNELS], and `attention_mask`. `choices` fix what would be drawn."""

    def __init__(self, seed, **choices):
        self.rng = np.random.default_rng(seed)
        self.choices = choices
        self.nodes = []
        self.constants = []
        self.outputs = []
        self._indices = itertools.count()

    def choose_option(self, name, options=(False, True)):
        """All layers make the same choice."""
        return self.choices.setdefault(name, choose_random(self.rng, options))

    def add_node(self, op_type, *inputs, output_count=1, **attributes):
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [f"t{next(self._indices)}" for _ in range(output_count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs[0] if output_count == 1 else outputs

    def _add_constant(self, value):
        name = f"c{next(self._indices)}"
        self.constants.append(
            numpy_helper.from_array(np.asarray(value, np.float32 if isinstance(value, float) else None), name)
        )
        return name

    def add_linear(self, x, input_channels=CHANNELS, output_channels=CHANNELS):
        weights = create_normal(self.rng, input_channels, output_channels) / input_channels**0.5
        return self.add_node("Add", self.add_node("MatMul", x, weights), create_normal(self.rng, output_channels) / 4)

    def add_norm(self, x):
        gamma, beta = create_normal(self.rng, 2, CHANNELS) / 4
        return self.add_node("LayerNormalization", x, gamma + 1, beta)

    def _add_reshape(self, x, *dims):
        """A name among `dims` is that of a vector."""
        parts = [dim if isinstance(dim, str) else np.array([dim]) for dim in dims]
        return self.add_node("Reshape", x, self.add_node("Concat", *parts, axis=0))

    def _get_dims(self, x):
        return self.add_node("Shape", x, end=1), self.add_node("Shape", x, start=1, end=2)

    def _add_rotary(self, heads):
        positions = self.add_node("Range", np.int64(0), self.add_node("Squeeze", self._get_dims("x")[1]), np.int64(1))
        positions = self.add_node(
            "Unsqueeze", self.add_node("Cast", positions, to=onnx.TensorProto.FLOAT), np.array([1])
        )
        angles = self.add_node("Mul", positions, np.linspace(0.1, 1, HEAD_SIZE, dtype=np.float32))
        low, high = self.add_node("Split", heads, axis=3, num_outputs=2, output_count=2)
        rotated = self.add_node("Concat", self.add_node("Neg", high), low, axis=-1)
        direct_term = self.add_node("Mul", heads, self.add_node("Cos", angles))
        return self.add_node("Add", direct_term, self.add_node("Mul", self.add_node("Sin", angles), rotated))

    def _repeat_heads(self, heads, dims):
        if self.choose_option("grouping") == "tile":
            return self.add_node("Tile", heads, np.array([1, 2, 1, 1]))
        expanded = self.add_node("Expand", self.add_node("Unsqueeze", heads, np.array([2])), np.array([1, 1, 2, 1, 1]))
        return self._add_reshape(expanded, dims[0], HEAD_COUNT, dims[1], HEAD_SIZE)

    def _add_projections(self, x):
        """Return the queries, the keys and the values as BHSD."""
        grouping = self.choose_option("grouping", ["none", "none", "tile", "interleave"])
        key_heads = HEAD_COUNT if grouping == "none" else HEAD_COUNT // 2
        sizes = np.array([HEAD_COUNT, key_heads, key_heads]) * HEAD_SIZE
        if self.choose_option("joint projection"):
            projections = self.add_node(
                "Split", self.add_linear(x, CHANNELS, sizes.sum()), sizes, axis=-1, output_count=3
            )
        else:
            projections = [self.add_linear(x, CHANNELS, size) for size in sizes]
        results = []
        for index, projection in enumerate(projections):
            dims = self._get_dims(choose_random(self.rng, ["x", x, projection]))
            heads = self.add_node(
                "Transpose",
                self._add_reshape(projection, *dims, sizes[index] // HEAD_SIZE, HEAD_SIZE),
                perm=[0, 2, 1, 3],
            )
            if index < 2 and self.choose_option("rotary", [False, False, True]):
                heads = self._add_rotary(heads)
            if index and self.choose_option("outputs cache", [False, False, False, True]):
                self.outputs.append(heads)
            is_repeated = (
                index
                and grouping != "none"
                and not (grouping == "interleave" and self.choose_option("heads") == "standard")
            )
            results.append(self._repeat_heads(heads, dims) if is_repeated else heads)
        return results

    def _add_visibility(self):
        """Return a boolean mask of rank 4."""
        is_visible = self.add_node(
            "Cast", self.add_node("Unsqueeze", "attention_mask", np.array([1, 2])), to=onnx.TensorProto.BOOL
        )
        if not self.choose_option("causal", [False, False, True]) and self.choose_option("heads") != "standard":
            return is_visible
        length = self._get_dims("attention_mask")[1]
        ones = self.add_node("Expand", np.True_, self.add_node("Concat", length, length, axis=0))
        return self.add_node(
            "And", is_visible, self.add_node("Trilu", ones, upper=0) if self.choose_option("causal") else ones
        )

    def _add_additive_mask(self):
        fill_value = self.choose_option("fill value", FILL_VALUES)
        if self.choose_option("mask") != "additive" or np.isinf(fill_value):
            return self.add_node("Where", self._add_visibility(), 0.0, fill_value)
        is_visible = self.add_node("Cast", self._add_visibility(), to=onnx.TensorProto.FLOAT)
        return self.add_node("Mul", self.add_node("Sub", 1.0, is_visible), fill_value)

    def _add_masks(self, scores):
        if self.choose_option("bias", [False, False, True]):
            bias = self.add_node("ReduceMean", "x", np.array([2]), keepdims=0)
            bias = self.add_node(
                "Mul", self.add_node("Unsqueeze", bias, np.array([1, 2])), create_normal(self.rng, HEAD_COUNT, 1, 1)
            )
            scores = self.add_node("Add", bias, scores)
        style = self.choose_option("mask")
        fill_value = self.choose_option("fill value", FILL_VALUES)
        if style == "replace":
            return self.add_node("Where", self._add_visibility(), scores, fill_value)
        if style == "masked fill":
            return self.add_node("Where", self.add_node("Not", self._add_visibility()), fill_value, scores)
        return scores if style == "none" else self.add_node("Add", scores, self._add_additive_mask())

    def _merge_batch(self, heads, dims):
        merged = self.add_node("Mul", dims[0], np.array([HEAD_COUNT]))
        if self.choose_option("heads") == "merged":
            return self._add_reshape(heads, merged, dims[1], HEAD_SIZE)
        sequence_first = self._add_reshape(
            self.add_node("Transpose", heads, perm=[2, 0, 1, 3]), dims[1], merged, HEAD_SIZE
        )
        return self.add_node("Transpose", sequence_first, perm=[1, 0, 2])

    def _add_decomposed_attention(self, query, key, value, dims):
        style = self.choose_option("heads")
        is_merged = style in ("merged", "sequence first")
        scaling = self.choose_option("scaling", ["scores", "divisor", "query", "both", "after the mask"])
        if is_merged:
            query, key, value = (self._merge_batch(heads, dims) for heads in (query, key, value))
        if scaling in ("query", "both"):
            query = self.add_node("Mul", query, 0.6)
        if scaling == "both":
            key = self.add_node("Mul", 0.6, key)
        if style == "einsum":
            scores = self.add_node("Einsum", key, query, equation="bhjd,bhid->bhij")
        else:
            scores = self.add_node(
                "MatMul", query, self.add_node("Transpose", key, perm=[0, 2, 1] if is_merged else [0, 1, 3, 2])
            )
        if scaling in ("scores", "divisor"):
            scores = self.add_node("Mul", scores, 0.35) if scaling == "scores" else self.add_node("Div", scores, 2.8)
        if is_merged:
            masked = self._add_masks(self._add_reshape(scores, dims[0], HEAD_COUNT, dims[1], dims[1]))
            scores = self.add_node("Reshape", masked, self.add_node("Shape", scores))
        else:
            scores = self._add_masks(scores)
        weights = self.add_node("Softmax", self.add_node("Mul", scores, 0.5) if scaling == "after the mask" else scores)
        if self.choose_option("nan guard") or np.isinf(self.choose_option("fill value", FILL_VALUES)):
            weights = self.add_node("Where", self.add_node("IsNaN", weights), 0.0, weights)
        y = self.add_node("MatMul", weights, value)
        return self._add_reshape(y, dims[0], HEAD_COUNT, dims[1], HEAD_SIZE) if is_merged else y

    def _add_standard_attention(self, query, key, value):
        style = self.choose_option("mask")
        masks = (
            [] if style == "none" else [self._add_additive_mask() if style == "additive" else self._add_visibility()]
        )
        return self.add_node(
            "Attention", query, key, value, *masks, is_causal=self.choose_option("is_causal", [0, 0, 1])
        )

    def _add_attention(self, x):
        dims = self._get_dims("x")
        heads = self._add_projections(x)
        if self.choose_option("heads") == "standard":
            y = self._add_standard_attention(*heads)
        else:
            y = self._add_decomposed_attention(*heads, dims)
        return self.add_linear(self._add_reshape(self.add_node("Transpose", y, perm=[0, 2, 1, 3]), *dims, CHANNELS))

    def _add_feed_forward(self, x):
        hidden = self.add_node(
            self.choose_option("activation", ["Gelu", "Relu", "Tanh"]), self.add_linear(x, CHANNELS, 40)
        )
        if self.choose_option("gate"):
            hidden = self.add_node("Mul", hidden, self.add_linear(x, CHANNELS, 40))
        return self.add_linear(hidden, 40, CHANNELS)

    def _add_output(self, x):
        style = self.choose_option("output", OUTPUT_STYLES)
        if style in ("first token", "last token"):
            return self.add_node("Gather", x, np.int64(0 if style == "first token" else -1), axis=1)
        if style == "first slice":
            return self.add_node("Slice", x, np.array([0]), np.array([1]), np.array([1]))
        mask = self.add_node("Unsqueeze", "attention_mask", np.array([2]))
        if style == "masked mean":
            factor = self.add_node(
                "Cast", self.add_node("Expand", mask, self.add_node("Shape", x)), to=onnx.TensorProto.FLOAT
            )
            return self.add_node("ReduceMean", self.add_node("Mul", x, factor), np.array([1]))
        if style == "masked select":
            is_padding = self.add_node("Equal", mask, np.int64(0))
            return self.add_node("ReduceMax", self.add_node("Where", is_padding, -100.0, x), np.array([1]))
        return x

    def build_model(self):
        opset = self.choose_option(
            "opset", [23, 25] if self.choose_option("heads", HEAD_STYLES) == "standard" else [20]
        )
        self.choose_option("mask", MASK_STYLES)
        x = self.add_norm("x")
        for add_block in [self._add_attention, self._add_feed_forward] * 2:
            if self.choose_option("norm first"):
                x = self.add_node("Add", x, add_block(self.add_norm(x)))
            else:
                x = self.add_norm(self.add_node("Add", add_block(x), x))
        inputs = [
            helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", "length", CHANNELS]),
            helper.make_tensor_value_info("attention_mask", onnx.TensorProto.INT64, ["batch", "length"]),
        ]
        self.nodes.append(helper.make_node("Identity", [self._add_output(x)], ["y"]))
        outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ["y", *self.outputs]]
        graph = helper.make_graph(self.nodes, "transformer", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def create_encoder(seed=0, **choices):
    """Return a BERT-like encoder, except as `choices` say. A space in a choice's name is written as an underscore."""
    plain_features = [
        "rotary",
        "causal",
        "bias",
        "gate",
        "joint projection",
        "outputs cache",
        "norm first",
        "nan guard",
    ]
    defaults = {"heads": "plain", "mask": "additive", "fill value": LOWEST, "grouping": "none", "scaling": "scores"}
    defaults |= {"output": "all", "activation": "Gelu"} | dict.fromkeys(plain_features, False)
    return TransformerBuilder(
        seed, **defaults | {name.replace("_", " "): value for name, value in choices.items()}
    ).build_model()


def create_random_mask(rng, batch_size, length):
    """Each sample is padded on the right or on the left, has gaps, is masked completely, or is not masked."""
    positions = np.arange(length)

    def create_row():
        count = rng.integers(1, length + 1)
        rows = [positions < count] * 3 + [
            positions >= length - count,
            rng.random(length) < 0.5,
            positions < 0,
            positions >= 0,
        ]
        return choose_random(rng, rows)

    return np.array([create_row() for _ in range(batch_size)], np.int64)


def create_feeds(rng, batch_size, length):
    return {
        "x": create_normal(rng, batch_size, length, CHANNELS),
        "attention_mask": create_random_mask(rng, batch_size, length),
    }
