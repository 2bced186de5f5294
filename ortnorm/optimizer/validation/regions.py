"""Extracts the subgraph between some inputs and outputs as a standalone model."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.nodes import FusedNode, get_inputs, get_op_type, get_quantized_conv
from ortnorm.optimizer.lowering.nodes import lower_op
from ortnorm.optimizer.replacement import NameGenerator, ReplacementSubgraph
from ortnorm.optimizer.validation.equal_dims import iter_equal_dims
from ortnorm.report import MatchFailure
from ortnorm.schemas.schema import DOMAIN, OPSET_VERSION
from ortnorm.small_models import create_small_model


def is_shape_input(analysis: GraphAnalysis, value: ir.Value) -> bool:
    """Return whether a region is fed `value`, a result of Shape or Size whose contents are known symbolically."""
    return get_op_type(value.producer()) in ("Shape", "Size") and analysis.get_contents(value) is not None


def is_data_input(analysis: GraphAnalysis, value: ir.Value) -> bool:
    """Return whether the input `value` of a rewrite is fed noise. A mask is, even if it depends only on shapes."""
    info = analysis[value]
    return not info.is_shape_derived or (value in analysis.attention_masks and not info.is_constant)


class Region:
    """The serialized nodes and constants that compute `outputs` from `inputs`."""

    def __init__(self, analysis: GraphAnalysis, outputs: Sequence[ir.Value], inputs: Sequence[ir.Value]) -> None:
        self.analysis = analysis
        self.outputs = outputs
        self.data_inputs = [value for value in dict.fromkeys(inputs) if is_data_input(analysis, value)]
        """The `inputs` that are fed, followed by any other graph inputs that `outputs` need."""
        self.shape_inputs: list[ir.Value] = []
        """Outputs of Shape and Size nodes whose contents are known symbolically. They are fed instead of computed."""
        self.constants: list[onnx.TensorProto] = []
        self.has_float16_scalars = False
        """Whether a scalar constant was rounded to float16, such as a √2 that the rewrite treats as exact."""
        self.equal_dims: list[list[Dim]] = []
        """The region runs only if the dims of each group are equal."""
        self._nodes: list[onnx.NodeProto] = []
        self._collect_nodes()
        self._input_declarations = [self._declare_input(value) for value in (*self.data_inputs, *self.shape_inputs)]

    def create_model(self) -> onnx.ModelProto:
        output_names = [value.name or "" for value in self.outputs]
        opsets = {"": self.analysis.opset, DOMAIN: OPSET_VERSION}
        ir_version = max(4, self.analysis.model.ir_version)
        return create_small_model(
            self._nodes, self._input_declarations, output_names, self.constants, opsets, ir_version
        )

    def _collect_nodes(self) -> None:
        """Walk depth-first from the outputs to the inputs, and add each node after the producers of its inputs."""
        visited = set(self.data_inputs)
        stack: list[ir.Value | ir.Node] = list(self.outputs)  # A node is pushed below its inputs.
        nodes = []
        while stack:
            item = stack.pop()
            if isinstance(item, ir.Node):
                nodes.append(item)
                continue
            if item in visited:
                continue
            visited.add(item)
            producer = item.producer()
            if (tensor := self.analysis[item].tensor) is not None:
                self._add_constant(item, tensor)
            elif producer is None:
                self.data_inputs.append(item)
            elif is_shape_input(self.analysis, item):
                self.shape_inputs.append(item)
            else:
                visited.update(producer.outputs)
                stack += [producer, *get_inputs(producer)]
        # Between two QuantizedConvs, the quantizer would only turn each rounding difference into a whole step.
        keeps_quantizers = any(get_op_type(node) == "ConvInteger" for node in nodes)
        for node in nodes:
            self._add_node(node, keeps_quantizers)

    def _declare_input(self, value: ir.Value) -> onnx.ValueInfoProto:
        info = self.analysis[value]
        if info.shape is None or info.dtype is None:
            raise MatchFailure(f"it cannot be checked, because the shape of {value.name} is not known")
        return onnx.helper.make_tensor_value_info(value.name or "", info.dtype, None)

    def _add_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        if tensor.size == 1 and self.analysis.get_source_dtype(value) == ir.DataType.FLOAT16:
            self.has_float16_scalars = True
        if isinstance(tensor, ir.ExternalTensor):
            tensor = ir.Tensor(read_weight(tensor))
        proto = ir.serde.serialize_tensor(tensor)
        proto.name = value.name or ""
        self.constants.append(proto)

    def _add_node(self, node: ir.Node, keeps_quantizer: bool) -> None:
        if type(node) is not FusedNode:
            self._nodes.append(ir.serde.serialize_node(node))
            return
        self.equal_dims += iter_equal_dims(self.analysis, node)
        lowered = ReplacementSubgraph(
            self.analysis, NameGenerator(), f"ortnorm_checked_{len(self._nodes)}", anchor=None
        )
        op = conv.bypass_quantizer() if (conv := get_quantized_conv(node)) and not keeps_quantizer else node.op
        for lowered_output, output in zip(lower_op(lowered, op), node.outputs, strict=True):
            lowered_output.name = output.name
        self._nodes.extend(map(ir.serde.serialize_node, lowered.nodes))
        for constant in lowered.constants:
            assert constant.const_value is not None
            self._add_constant(constant, constant.const_value)
        lowered.discard_nodes()
