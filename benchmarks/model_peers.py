"""Load a whole zoo model in each runtime."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import ortnorm
from benchmarks.common import (
    CACHE_DIRECTORY,
    UnsupportedCaseError,
    convert_with_pnnx,
    create_ncnn_network,
    create_openvino_request,
    format_shape,
)
from ortnorm.io.datasets import Tensors
from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.measurement.sessions import PROVIDERS, Runner, create_session_options
from ortnorm.tools.zoo.catalog import ZooModel

type ModelRunner = Callable[[Mapping[str, Any]], np.ndarray]
"""A function from a model's inputs to its first output.

The OpenVINO and ncnn runners ignore the argument, and use the inputs that they were loaded with.
"""


def load_in_onnxruntime(path: Path, thread_count: int) -> ModelRunner:
    return _wrap_session(ort.InferenceSession(str(path), create_session_options(thread_count), PROVIDERS))


def load_in_ortnorm(path: Path, thread_count: int) -> ModelRunner:
    return _wrap_session(ortnorm.InferenceSession(str(path), create_session_options(thread_count), PROVIDERS))


def load_optimized_file(path: Path, thread_count: int) -> ModelRunner:
    return _wrap_session(Runner(path, create_session_options(thread_count)).session)


def _wrap_session(session: Any) -> ModelRunner:
    return lambda inputs: session.run(None, inputs)[0]


def load_in_openvino(path: Path, inputs: Tensors, thread_count: int) -> ModelRunner:
    request = create_openvino_request(path, inputs, thread_count)
    return lambda _: request.infer(share_outputs=True)[0]


def load_in_ncnn(model: ZooModel, path: Path, inputs: Tensors, thread_count: int) -> ModelRunner:
    """Load `model` in ncnn. The conversion, or the reason why it failed, is cached for each input shape."""
    if len(model.input_size) < 3 or model.group == "transformers":
        raise UnsupportedCaseError("only the exported convolutional image and volume models are converted")
    (x,) = inputs.values()
    if len(x) > 1:
        raise UnsupportedCaseError(f"the batch size is {len(x)}, but ncnn has no batch axis")
    stem = CACHE_DIRECTORY / "ncnn" / f"{model.name}-{format_shape(x.shape)}"
    status_path = stem.with_suffix(".txt")  # The file is empty if the conversion succeeded.
    if not status_path.exists():
        stem.parent.mkdir(parents=True, exist_ok=True)
        run_in_fresh_process(_convert_for_ncnn, model, path, x.shape, stem)
        try:
            run_in_fresh_process(_run_ncnn_once, stem, x, thread_count)  # An invalid conversion can crash ncnn.
            status_path.write_text("")
        except (UnsupportedCaseError, ortnorm.OrtnormError) as error:
            status_path.write_text(str(error))
    if failure_reason := status_path.read_text():
        raise UnsupportedCaseError(failure_reason)
    return _load_ncnn_files(stem, x, thread_count)


def _convert_for_ncnn(model: ZooModel, path: Path, input_shape: tuple[int, ...], output_stem: Path) -> None:
    """Convert a PyTorch model from TorchScript, which pnnx supports best, and any other model from its ONNX file."""
    if model.group != "pytorch":
        convert_with_pnnx(path, input_shape, output_stem)
        return
    import torch

    from ortnorm.tools.zoo.builders.pytorch import build_network

    input_size = model.input_size if model.is_dynamic else (input_shape[0], *input_shape[2:])
    network, x = build_network(model, input_size)
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        torchscript_path = Path(directory, "net.pt")
        torch.jit.trace(network, torch.from_numpy(x), check_trace=False).save(str(torchscript_path))
        convert_with_pnnx(torchscript_path, input_shape, output_stem)


def _run_ncnn_once(stem: Path, x: np.ndarray, thread_count: int) -> None:
    run_network = _load_ncnn_files(stem, x, thread_count)
    run_network({})


def _load_ncnn_files(stem: Path, x: np.ndarray, thread_count: int) -> ModelRunner:
    import ncnn

    network = create_ncnn_network(thread_count)
    if network.load_param(f"{stem}.param") or network.load_model(f"{stem}.bin"):
        raise UnsupportedCaseError("pnnx does not convert the model to layers that ncnn supports")
    input_mat = ncnn.Mat(x[0]).clone()

    def run_network(_: Mapping[str, Any]) -> np.ndarray:
        with network.create_extractor() as extractor:
            extractor.input("in0", input_mat)
            status, output = extractor.extract("out0")
        if status:
            raise UnsupportedCaseError(f"the model that pnnx converted fails in ncnn with status {status}")
        return np.array(output)

    return run_network
