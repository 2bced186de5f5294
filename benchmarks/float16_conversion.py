"""Convert a float32 model into the model that an exporter would have written in float16."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper


def convert_to_float16(float32_model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a float16 copy of `float32_model`. The parameter inputs of Resize and Upsample remain float32."""
    model = onnx.ModelProto.FromString(float32_model.SerializeToString())
    graph = model.graph
    excluded_names = {name for node in graph.node if node.op_type in ("Resize", "Upsample") for name in node.input[1:]}
    tensors = [initializer for initializer in graph.initializer if initializer.name not in excluded_names]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "value" and node.output[0] not in excluded_names:
                tensors.append(attribute.t)
            elif attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.FLOAT16
    for tensor in tensors:
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model
