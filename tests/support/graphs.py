"""Random models: exported models with a few mutations, and networks of Convs, norms and layout changes."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.models import CASES, load_case_data
from tests.support.nodes import choose_random

_INTERCHANGEABLE_OP_TYPES = [
    ["Add", "Sub", "Mul", "Div", "Max", "Pow"],
    ["Sqrt", "Reciprocal", "Relu", "Neg", "Sigmoid", "Abs", "Identity", "GlobalAveragePool"],
    ["ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", "ReduceMax"],
]
_EXCLUDED_CASE_KEYWORDS = ("loop", "fp16", "half_", "r22", "empty", "sparse", "resize_by")
"""A mutation of such a case may never terminate, output only rounding error, or crash ONNX Runtime itself."""
_MUTABLE_CASES = [path for path in CASES if not any(keyword in path.stem for keyword in _EXCLUDED_CASE_KEYWORDS)]
_MUTATIONS = ("op type", "input", "input order", "graph output", "attribute", "constant order", "constant values")
_CHANNEL_COUNT = 10


def _mutate_attribute(attribute, rng):
    if attribute.ints and attribute.name == "perm":
        attribute.ints[:] = rng.permutation(attribute.ints)
    elif attribute.ints:
        attribute.ints[:] = attribute.ints[1:] or [0]
    elif attribute.type == attribute.INT:
        attribute.i = 1 - attribute.i


def _mutate_constant(tensor, rng, rearranges):
    """If `rearranges` is true, permute an integer tensor or reshape a float tensor. Otherwise, change the values."""
    array = numpy_helper.to_array(tensor)
    if array.dtype.kind == "i":
        array = rng.permutation(array) if rearranges and array.ndim else array + rng.integers(-1, 2, array.shape)
    else:
        new_rank = array.ndim + rng.integers(2)
        new_shape = rng.permutation([*array.shape, 1][:new_rank]).astype(int)
        if rearranges:
            array = array.reshape(new_shape)
        else:
            array = (array * choose_random(rng, [0, -1, 2, 100])).astype(array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), tensor.name))


def _list_constants(graph):
    attributes = (attribute for node in graph.node for attribute in node.attribute)
    return [*graph.initializer, *(attribute.t for attribute in attributes if attribute.name == "value")]


def _mutate_graph(graph, rng):
    """Apply a random mutation to a random node. If it does not apply to that node, mutate a constant instead."""
    node_index = rng.integers(len(graph.node))
    node = graph.node[node_index]
    mutation = choose_random(rng, _MUTATIONS)
    if mutation == "op type":
        op_types = next((group for group in _INTERCHANGEABLE_OP_TYPES if node.op_type in group), [node.op_type])
        node.op_type = choose_random(rng, op_types)
    elif mutation == "input" and node.input:
        defined_names = [value.name for value in graph.input]
        defined_names += [earlier_node.output[0] for earlier_node in graph.node[:node_index]]
        node.input[rng.integers(len(node.input))] = choose_random(rng, defined_names[-6:])
    elif mutation == "input order":
        node.input.reverse()
    elif mutation == "graph output" and node.output[0] not in [value.name for value in graph.output]:
        graph.output.append(onnx.ValueInfoProto(name=node.output[0]))
    elif mutation == "attribute" and node.attribute:
        _mutate_attribute(choose_random(rng, node.attribute), rng)
    elif constants := _list_constants(graph):
        _mutate_constant(choose_random(rng, constants), rng, rearranges=mutation == "constant order")


def create_mutated_case(seed):
    """Return a mutated test case's model, which may be invalid, and its inputs."""
    rng = np.random.default_rng(seed)
    path = choose_random(rng, _MUTABLE_CASES)
    model = onnx.load(path)
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    for _ in range(rng.integers(1, 3)):
        _mutate_graph(model.graph, rng)
    inputs, _ = load_case_data(path)
    return model, inputs


class _NetworkBuilder:
    """Builds a network from random blocks. Each block takes a value name, and returns that of an equally shaped one."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.spatial_rank = choose_random(self.rng, [1, 2, 2, 3])
        self.nodes = []
        self.constants = []
        self.activations = ["x"]
        """The names of the network's input and of each block's output."""

    def build_model(self):
        blocks = self._list_blocks()
        for _ in range(self.rng.integers(3, 14)):
            add_block = choose_random(self.rng, blocks)
            block_input = self.activations[-1] if self.rng.random() < 0.85 else self._choose_activation()
            self.activations.append(add_block(block_input))
        leading_dims = choose_random(self.rng, [[2, _CHANNEL_COUNT, 5, 7], ["N", _CHANNEL_COUNT, "H", "W"]])
        input_shape = [*leading_dims[: self.spatial_rank + 1], 6]
        output_names = sorted({self.activations[-1], choose_random(self.rng, self.activations[1:])})
        inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)]
        outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in output_names]
        graph = helper.make_graph(self.nodes, "net", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)

    def _list_blocks(self):
        rng = self.rng
        add_node = self._add_node
        per_channel_shape = (_CHANNEL_COUNT, *[1] * self.spatial_rank)
        return [
            lambda x: self._add_conv(x, kernel_size=3, pads=[1] * 2 * self.spatial_rank),
            lambda x: add_node("InstanceNormalization", x, self._create_parameter(), self._create_parameter()),
            self._add_batch_norm,
            lambda x: add_node(choose_random(rng, ["Relu", "LeakyRelu", "Sigmoid", "Neg"]), x),
            lambda x: add_node("Mul", x, add_node("Sigmoid", x)),
            lambda x: add_node("PRelu", x, self._create_parameter(per_channel_shape)),
            lambda x: add_node(choose_random(rng, ["Add", "Add", "Sub"]), x, self._choose_activation()),
            lambda x: add_node("Mul", x, add_node("Tanh", self._choose_activation())),
            self._add_scale_or_shift,
            lambda x: add_node("Reshape", x, add_node("Shape", self._choose_activation())),
            self._add_channels_last_block,
            self._add_padded_conv,
            self._add_upsampled_conv,
            self._add_resize_round_trip,
            self._add_pad_with_axes,
            self._add_concat_block,
        ]

    def _choose_activation(self):
        return choose_random(self.rng, self.activations)

    def _create_parameter(self, shape=(_CHANNEL_COUNT,)):
        return self.rng.uniform(0.5, 1.5, shape).astype(np.float32)

    def _add_constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def _add_node(self, op_type, *inputs, **attributes):
        """Add a node whose `inputs` are value names or arrays, and return the name of its output."""
        input_names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in inputs]
        output_name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def _add_conv(self, x, kernel_size, input_channels=_CHANNEL_COUNT, **attributes):
        weight_shape = (_CHANNEL_COUNT, input_channels, *[kernel_size] * self.spatial_rank)
        fan_in = input_channels * kernel_size**self.spatial_rank
        weight = self.rng.standard_normal(weight_shape, np.float32) / fan_in**0.5
        return self._add_node("Conv", x, weight, self._create_parameter(), **attributes)

    def _add_batch_norm(self, x, channel_count=_CHANNEL_COUNT):
        parameters = [self._create_parameter((channel_count,)) for _ in range(4)]
        return self._add_node("BatchNormalization", x, *parameters)

    def _add_upsampling(self, x, mode):
        return self._add_node("Resize", x, "", np.float32([1, 1, *[2] * self.spatial_rank]), mode=mode)

    def _add_scale_or_shift(self, x):
        op_type = choose_random(self.rng, ["Add", "Mul"])
        shape = choose_random(self.rng, [(), (_CHANNEL_COUNT, *[1] * self.spatial_rank), (6,)])
        return self._add_node(op_type, x, self._create_parameter(shape))

    def _add_channels_last_block(self, x):
        op_type = choose_random(self.rng, ["LayerNormalization", "Mul"])
        activation_type = choose_random(self.rng, ["Relu", "Tanh"])
        x = self._add_node("Transpose", x, perm=[0, *range(2, self.spatial_rank + 2), 1])
        x = self._add_node(op_type, x, self._create_parameter())
        x = self._add_node(activation_type, x)
        return self._add_node("Transpose", x, perm=[0, self.spatial_rank + 1, *range(1, self.spatial_rank + 1)])

    def _add_padded_conv(self, x):
        pads = np.array([0, 0, *[1] * self.spatial_rank] * 2)
        x = self._add_node("Pad", x, pads, mode=choose_random(self.rng, ["reflect", "edge", "constant"]))
        return self._add_conv(x, kernel_size=3)

    def _add_upsampled_conv(self, x):
        x = self._add_upsampling(x, "nearest")
        x = self._add_conv(x, kernel_size=3, auto_pad="SAME_UPPER")
        return self._add_node("MaxPool", x, kernel_shape=[2] * self.spatial_rank, strides=[2] * self.spatial_rank)

    def _add_resize_round_trip(self, x):
        mode = choose_random(self.rng, ["linear", "cubic"] if self.spatial_rank == 2 else ["linear"])
        spatial_axes = list(range(2, self.spatial_rank + 2))
        x = self._add_upsampling(x, mode)
        return self._add_node("Resize", x, "", np.float32([0.5] * self.spatial_rank), mode=mode, axes=spatial_axes)

    def _add_pad_with_axes(self, x):
        return self._add_node("Pad", self._add_node("Softsign", x), np.array([1, -1]), "", np.array([-1]))

    def _add_concat_block(self, x):
        x = self._add_node("Concat", x, self._choose_activation(), axis=1)
        x = self._add_batch_norm(x, 2 * _CHANNEL_COUNT)
        x = self._add_node("Relu", x)
        return self._add_conv(x, kernel_size=1, input_channels=2 * _CHANNEL_COUNT)


def create_random_network(seed):
    return _NetworkBuilder(seed).build_model()
