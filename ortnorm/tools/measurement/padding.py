"""Gives a reference model the zeros that `masked_outputs="zero"` promises, without the optimizer's help."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortnorm import io
from ortnorm.directories import create_temporary_directory
from ortnorm.errors import OrtnormError
from ortnorm.optimizer.replacement import NameGenerator
from ortnorm.rewrites import ZEROED_OUTPUTS_KEY


def read_zeroed_outputs(path: Path) -> dict[str, list[str]]:
    """Return each output that has zeros at padded positions, with the inputs that its mask depends on."""
    try:
        outputs = json.loads(io.load(path).metadata_props.get(ZEROED_OUTPUTS_KEY, "{}"))
        return {name: [str(mask_name) for mask_name in mask_names] for name, mask_names in outputs.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise OrtnormError(f"{path}: its metadata {ZEROED_OUTPUTS_KEY} is invalid") from error


def _zero_output(graph: ir.Graph, names: NameGenerator, index: int, mask: ir.Value) -> None:
    def add_node(op_type: str, *inputs: ir.Value, **attributes: ir.TensorProtocol | ir.DataType) -> ir.Value:
        name = names.generate_name(f"padding_{op_type}")
        graph.append(node := ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name))
        return node.outputs[0]

    output = graph.outputs[index]
    assert output.dtype is not None
    is_real = add_node("Cast", add_node("Cast", mask, to=ir.DataType.BOOL), to=output.dtype)
    factor = add_node("Reshape", is_real, add_node("Constant", value=ir.tensor(np.array([0, 0, 1]))))
    product = add_node("Mul", output, factor)
    product.name, output.name = output.name, product.name
    product.type = output.type
    graph.outputs[index] = product


@contextmanager
def zero_padded_outputs(path: Path, zeroed_outputs: dict[str, list[str]]) -> Iterator[Path]:
    """Yield a model like that at `path`, whose `zeroed_outputs` are 0 wherever their mask input is."""
    if not zeroed_outputs:
        yield path
        return
    model = io.load(path)
    names = NameGenerator.from_model(model)
    for index, output in enumerate(list(model.graph.outputs)):
        if output.name in zeroed_outputs:
            masks = [value for value in model.graph.inputs if value.name in zeroed_outputs[output.name]]
            if len(masks) != 1 or len(masks[0].shape or ()) != 2:
                cause = "its mask is not one input of shape [batch, sequence]"
                raise OrtnormError(f"cannot tell the padded positions of {output.name}, because {cause}")
            _zero_output(model.graph, names, index, masks[0])
    with create_temporary_directory() as directory:
        io.save(model, directory / path.name)
        del model
        yield directory / path.name
