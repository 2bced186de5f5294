"""Converts an STFT with short frames to a Conv. ONNX Runtime's STFT processes one frame at a time, on one thread.

The filters are ONNX Runtime's own responses to an impulse at each index of a frame, not the exact DFT basis. The two
differ by 1e-6 or more, which can change a model's output: the imaginary part of the DC bin is pure rounding error, and
its sign selects a phase of π or -π.
"""

import numpy as np
import onnx
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input
from ortnorm.optimizer.analysis.op_arguments import get_frame_length
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.report import MatchFailure
from ortnorm.small_models import create_plain_session, create_small_model

_REPORT_KIND = "STFT"
_MAX_FRAME_LENGTH = 512
"""The weight size is quadratic in the frame length, and reading it would dominate calls that have a single frame."""
_STFT_OPSET = 17
_IR_VERSION = 8


def _compute_impulse_responses(window: np.ndarray, onesided: int) -> np.ndarray:
    """Return ONNX Runtime's STFT of each unit impulse, as [impulse index, frequency bin, real or imaginary part]."""
    node = onnx.helper.make_node("STFT", ["x", "step", "window"], ["y"], onesided=onesided)
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)
    constants = [onnx.numpy_helper.from_array(np.array(1), "step"), onnx.numpy_helper.from_array(window, "window")]
    session = create_plain_session(create_small_model([node], [x], "y", constants, {"": _STFT_OPSET}, _IR_VERSION))
    impulses = np.eye(len(window), dtype=np.float32)[..., None]
    [spectra] = session.run(None, {"x": impulses})
    return spectra[:, 0]


def _emit_conv(replacement: ReplacementSubgraph, stft: ir.Node) -> ir.Value:
    """Add a Conv that computes `stft`, and return its result in the STFT's output shape."""
    analysis = replacement.analysis
    signal, step_input, window_input, length_input = (get_input(stft, index) for index in range(4))
    signal_shape = analysis.get_shape(signal)
    frame_step = analysis.get_scalar(step_input)
    frame_length = get_frame_length(analysis, stft)
    window = np.ones(frame_length or 0, np.float32) if window_input is None else analysis.get_array(window_input)
    if window is None or not frame_length or not is_static(frame_step) or frame_step < 1:
        raise MatchFailure("its window or its step is not a constant")
    has_conflicting_length = length_input is not None and analysis.get_scalar(length_input) != frame_length
    if window.shape != (frame_length,) or has_conflicting_length:
        raise MatchFailure("its window is not as long as its frames")
    if len(signal_shape) < 2 or signal_shape[2:] not in ((), (1,)):
        raise MatchFailure("its signal is not real")
    if frame_length > _MAX_FRAME_LENGTH:
        raise MatchFailure(f"its frames are longer than {_MAX_FRAME_LENGTH}")

    responses = _compute_impulse_responses(window, get_attribute(stft, "onesided", 1))
    if len(signal_shape) == 2:
        x = replacement.add_op("Unsqueeze", signal, np.array([1]))
    else:
        x = replacement.add_transpose(signal, (0, 2, 1))
    weight = responses.reshape(frame_length, 1, -1).T
    conv_output = replacement.add_op("Conv", x, weight, strides=[frame_step])
    spectra = replacement.add_transpose(conv_output, (0, 2, 1))
    return replacement.add_op("Reshape", spectra, np.array([0, 0, *responses.shape[1:]]))


def convert_stfts(rewriter: GraphRewriter) -> None:
    for node in rewriter.iter_nodes("STFT"):
        if rewriter.is_supported_value(get_input(node, 0)):
            with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
                rewriter.commit_replacement(replacement, {node.outputs[0]: _emit_conv(replacement, node)})
                rewriter.remarks.record_fusion(_REPORT_KIND, replacement.name_prefix, None, "Conv")
