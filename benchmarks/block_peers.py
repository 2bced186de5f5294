"""Run a norm block in each runtime's fastest form, without copying its inputs or its output."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
import torch
from torch.nn import functional as F

import ortnorm
from benchmarks.block_cases import (
    CHANNEL_REDUCING_KINDS,
    EPSILON,
    GROUP_COUNT,
    LEAKY_RELU_SLOPE,
    BlockCase,
    build_onnx_model,
)
from benchmarks.common import (
    NCNN,
    OPENVINO,
    ORT,
    ORTNORM,
    UnsupportedCaseError,
    create_ncnn_network,
    create_openvino_request,
)
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.sessions import PROVIDERS

COPY = "copy"
"""The name of the pseudo-peer that only copies the input to an output buffer."""


class Block:
    """The tensors, the ONNX model and the expected output of a `BlockCase`."""

    def __init__(self, case: BlockCase) -> None:
        self.case = case
        self.inputs, self.constants = case.generate_tensors()
        self.model = build_onnx_model(case, self.inputs, self.constants)
        self.torch_tensors = {name: torch.from_numpy(array) for name, array in (self.inputs | self.constants).items()}
        float64_tensors = {name: tensor.double() for name, tensor in self.torch_tensors.items()}
        self.expected_output = _compute_in_torch(case, **float64_tensors).float().numpy()


@dataclass(frozen=True)
class BlockRunner:
    run: Callable[[], Any]
    to_array: Callable[[Any], np.ndarray]
    """Convert the result of `run` to an array in the case's layout. This conversion is not timed."""


def _create_session_runner(session_type: Callable[..., Any], block: Block, thread_count: int) -> BlockRunner:
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Like the other peers' workers, these spin between consecutive calls, and then sleep.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    session = session_type(block.model, options, PROVIDERS)
    binding = session.io_binding()
    for name, array in block.inputs.items():
        binding.bind_cpu_input(name, array)
    # PyTorch aligns the buffer to a cache line, as the other peers align their outputs.
    y = block.torch_tensors["x"].new_empty(block.expected_output.shape).numpy()
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)

    def run_session() -> np.ndarray:
        session.run_with_iobinding(binding)
        return y  # This reference keeps `y` alive, since the binding stores only its address.

    return BlockRunner(run_session, np.asarray)


def _create_openvino_runner(block: Block, thread_count: int) -> BlockRunner:
    request = create_openvino_request(block.model, block.inputs, thread_count)
    return BlockRunner(partial(request.infer, share_outputs=True), lambda outputs: outputs[0])


def _create_torch_runner(block: Block, thread_count: int, *, is_compiled: bool) -> BlockRunner:
    torch.set_num_threads(thread_count)
    function: Callable[..., torch.Tensor] = partial(_compute_in_torch, block.case)
    if is_compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False, fullgraph=True)
    return BlockRunner(partial(function, **block.torch_tensors), torch.Tensor.numpy)


def _create_copy_runner(block: Block, thread_count: int) -> BlockRunner:
    torch.set_num_threads(thread_count)
    x = block.torch_tensors["x"]
    return BlockRunner(partial(torch.empty_like(x).copy_, x), torch.Tensor.numpy)


def _compute_response_norm(
    case: BlockCase, x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, threshold: torch.Tensor
) -> torch.Tensor:
    """Apply filter or global response normalization to the channels-first `x`. Only the former uses `threshold`."""
    spatial_axes = tuple(range(2, x.ndim))
    if case.kind == "frn":
        factor = scale * (x.square().mean(spatial_axes, keepdim=True) + EPSILON).rsqrt()
        return torch.addcmul(shift, x, factor).clamp_(min=threshold)
    l2_norm = torch.linalg.vector_norm(x, dim=spatial_axes, keepdim=True)
    return torch.addcmul(shift, x, scale * l2_norm / (l2_norm.mean(1, keepdim=True) + EPSILON) + 1)


def _compute_in_torch(
    case: BlockCase,
    x: torch.Tensor,
    scale: torch.Tensor,
    shift: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    # Moving the channel axis copies nothing: PyTorch treats the view as a tensor in channels-last memory format.
    channel_axis = case.channel_axis
    torch_channel_axis = -1 if case.kind in CHANNEL_REDUCING_KINDS else 1
    x = x.movedim(channel_axis, torch_channel_axis)
    if case.kind == "layer":
        y = F.layer_norm(x, scale.shape, scale, shift, EPSILON)
    elif case.kind == "rms":
        y = F.rms_norm(x, scale.shape, scale, EPSILON)
    elif case.kind == "l2":
        y = F.normalize(x, dim=-1).mul_(scale)
    elif case.kind == "adaln":
        y = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPSILON), 1 + scale)
    elif case.kind == "spade":
        y = F.group_norm(x, case.channel_count, eps=EPSILON)
        y = torch.addcmul(shift.movedim(channel_axis, 1), y, 1 + scale.movedim(channel_axis, 1))
    elif case.kind in ("response", "frn"):
        parameters = (parameter.reshape(-1, *[1] * (x.ndim - 2)) for parameter in (scale, shift, mean))
        y = _compute_response_norm(case, x, *parameters)
    elif case.kind == "batch":
        y = F.batch_norm(x, mean, variance, scale, shift, eps=EPSILON)
    elif case.kind == "batch-statistics":
        y = F.batch_norm(x, None, None, scale, shift, training=True, eps=EPSILON)
    else:
        # Instance norms use group_norm too, because it preserves either memory format and instance_norm does not.
        group_count = GROUP_COUNT if case.kind == "group" else case.channel_count
        y = F.group_norm(x, group_count, scale.ravel(), shift.ravel(), EPSILON)
    y = y.movedim(torch_channel_axis, channel_axis)
    for op_name in case.epilogue:
        if op_name == "relu":
            y = y.relu_()
        elif op_name == "leaky":
            y = F.leaky_relu_(y, LEAKY_RELU_SLOPE)
        elif op_name == "swish":
            y = F.silu(y, inplace=True)
        elif op_name == "gelu":
            y = F.gelu(y)
        elif op_name == "snake":
            alpha = variance.reshape(case.per_channel_shape)
            y = y.addcmul_((alpha * y).sin_().square_(), 1 / alpha)
        elif op_name == "pad":
            y = F.pad(y, (1, 1, 1, 1), "reflect")
        elif residual is not None:
            y = y.add_(residual)
    return y


class _NcnnLayer(NamedTuple):
    definition: str
    """The layer's line in a `.param` file."""
    weight_names: tuple[str, ...]
    """The constants that the layer reads from the `.bin` file, in order."""


_NCNN_PARAM_MAGIC = "7767517"
_NCNN_EPILOGUE_TEMPLATES = {
    "relu": "ReLU {name} 1 1 {input} {name}",
    "leaky": "ReLU {name} 1 1 {input} {name} 0=" + str(LEAKY_RELU_SLOPE),
    "swish": "Swish {name} 1 1 {input} {name}",
    "gelu": "GELU {name} 1 1 {input} {name}",
    "pad": "Padding {name} 1 1 {input} {name} 0=1 1=1 2=1 3=1 4=2",
    "add": "BinaryOp {name} 2 1 {input} residual {name} 0=0",
}


def _get_ncnn_norm_layer(case: BlockCase) -> _NcnnLayer | None:
    """Return the layer that normalizes the blob "x" into the blob "norm", or None if ncnn has none for `case.kind`."""
    channels = case.channel_count
    affine_names = ("scale", "shift")
    return {
        "instance": _NcnnLayer(f"InstanceNorm norm 1 1 x norm 0={channels} 1={EPSILON:e} 2=1", affine_names),
        "group": _NcnnLayer(f"GroupNorm norm 1 1 x norm 0={GROUP_COUNT} 1={channels} 2={EPSILON:e} 3=1", affine_names),
        "layer": _NcnnLayer(f"LayerNorm norm 1 1 x norm 0={channels} 1={EPSILON:e} 2=1", affine_names),
        "rms": _NcnnLayer(f"RMSNorm norm 1 1 x norm 0={channels} 1={EPSILON:e} 2=1", ("scale",)),
        "batch": _NcnnLayer(
            f"BatchNorm norm 1 1 x norm 0={channels} 1={EPSILON:e}", ("scale", "mean", "variance", "shift")
        ),
    }.get(case.kind)


def _load_ncnn_network(block: Block, norm_layer: _NcnnLayer, thread_count: int) -> Any:
    """Return an `ncnn.Net` for `block`. Each layer has the same name as its output blob."""
    definitions = [f"Input {name} 0 1 {name}" for name in block.inputs]
    definitions.append(norm_layer.definition)
    input_name = "norm"
    for op_name in block.case.epilogue:
        definitions.append(_NCNN_EPILOGUE_TEMPLATES[op_name].format(name=op_name, input=input_name))
        input_name = op_name
    layer_count = blob_count = len(definitions)
    network = create_ncnn_network(thread_count)
    with tempfile.TemporaryDirectory() as directory:
        param_path = Path(directory, "param")
        weights_path = Path(directory, "bin")
        param_path.write_text("\n".join([_NCNN_PARAM_MAGIC, f"{layer_count} {blob_count}", *definitions, ""]))
        weights_path.write_bytes(b"".join(block.constants[name].tobytes() for name in norm_layer.weight_names))
        network.load_param(str(param_path))
        network.load_model(str(weights_path))
    return network


def _get_ncnn_lane_count() -> int:
    import ncnn

    if "AVX-512" in describe_machine():
        return 16
    return 8 if ncnn.cpu_support_x86_avx() else 4


def _create_ncnn_runner(block: Block, thread_count: int) -> BlockRunner:
    import ncnn

    case = block.case
    norm_layer = _get_ncnn_norm_layer(case)
    normalizes_rows = case.kind in ("layer", "rms")
    has_supported_layout = case.channels_last if normalizes_rows else (not case.channels_last and case.shape[0] == 1)
    if norm_layer is None or case.is_float16 or not has_supported_layout:
        raise UnsupportedCaseError("ncnn has no layer for this norm kind, dtype, layout or batch size")
    network = _load_ncnn_network(block, norm_layer, thread_count)
    output_allocator = ncnn.PoolAllocator()  # ncnn would copy an output out of the network's own pool.
    blob_names = ["norm", *case.epilogue]
    layers = network.layers()[len(block.inputs) :]
    supports_packing = all(layer.support_packing for layer in layers)

    def pack_input(array: np.ndarray) -> Any:
        mat = ncnn.Mat(array.reshape(-1, case.channel_count) if normalizes_rows else array[0]).clone()
        lane_count = _get_ncnn_lane_count()
        outer_dim = mat.h if normalizes_rows else mat.c
        elements_per_pack = lane_count if supports_packing and outer_dim % lane_count == 0 else 1
        return ncnn.convert_packing(mat, elements_per_pack, network.opt)

    def unpack_output(mat: Any) -> np.ndarray:
        return np.array(ncnn.convert_packing(mat, 1, network.opt)).reshape(block.expected_output.shape)

    x, *residuals = map(pack_input, block.inputs.values())

    def run_layers() -> Any:
        """Run the layers in place, as they run inside a network. An extractor would first copy their input."""
        for layer in layers:
            if not (layer.one_blob_only and layer.support_inplace):  # This is true of the last layer at most.
                extractor = network.create_extractor()
                y = ncnn.Mat()
                extractor.set_blob_allocator(output_allocator)
                extractor.input(blob_names[-2], x)
                if residuals:
                    extractor.input("residual", residuals[0])
                extractor.extract(blob_names[-1], y, 1)  # The extraction type 1 leaves the output packed.
                return y
            layer.forward_inplace(x, network.opt)
        return x

    return BlockRunner(run_layers, unpack_output)


RUNNER_FACTORIES: dict[str, Callable[[Block, int], BlockRunner]] = {
    ORTNORM: partial(_create_session_runner, ortnorm.InferenceSession),
    ORT: partial(_create_session_runner, ort.InferenceSession),
    OPENVINO: _create_openvino_runner,
    NCNN: _create_ncnn_runner,
    "torch": partial(_create_torch_runner, is_compiled=False),
    "torch.compile": partial(_create_torch_runner, is_compiled=True),
    COPY: _create_copy_runner,
}
"""For each peer, a function that takes a block and a thread count, and returns a runner."""
