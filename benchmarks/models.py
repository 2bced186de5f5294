"""Time the zoo's whole models against ONNX Runtime, OpenVINO and ncnn, all in float32."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated, TypedDict

import numpy as np
import typer

from benchmarks import model_peers
from benchmarks.common import NCNN, OPENVINO, ORT, ORTNORM, format_shape, print_table, summarize_error, write_json
from benchmarks.sizes import OTHER_SIZE_LABELS, fetch_model_and_inputs
from ortnorm.error_metrics import OutputError, compute_error
from ortnorm.tools.measurement.bench import create_optimized_file
from ortnorm.tools.measurement.footprint import measure_footprint
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.timing import Speedup, format_seconds, time_interleaved
from ortnorm.tools.zoo.catalog import INT8_SUFFIX, ZooModel, select_models

ORTNORM_FILE = "ortnorm-file"
"""The name of the peer that runs a file written by `ortnorm optimize`."""
PEERS = (ORT, ORTNORM, ORTNORM_FILE, OPENVINO, NCNN)
THIRD_PARTY_PEERS = (ORT, OPENVINO, NCNN)
MODEL_FAMILIES = {
    "speech": ["kokoro", "hifigan", "piper"],
    "medical": ["segresnet", "nnunet", "keras-unet", "unet3d"],
    "image to image": ["style-tf", "style", "cyclegan", "real-esrgan", "pix2pix"],
    "diffusion": ["vae-decoder", "sd-unet"],
    "detection and OCR": ["yolo", "ocr-detector", "ocr-classifier", "ocr-recognizer"],
    "classifiers": ["light-densenet121", "keras-densenet121", "densenet121", "resnet50", "efficientnet-b0"],
    "mobile": ["mobilenet-v1", "mobilenet-v2", "deeplabv3"],
    "text": ["magika", "minilm", "reranker"],
    "vision and speech transformers": ["dinov2-small", "whisper-encoder", "whisper-decoder"],
}
_MAX_RMS_ERROR = 0.05
"""Rounding does not explain a larger error, even in a sensitive model."""


class ModelResult(TypedDict):
    """One row of the JSON output. The dictionaries are keyed by peer name."""

    model: str
    weights: str
    size: str
    """The label of the input size."""
    shape: list[int]
    threads: int
    seconds: dict[str, float]
    speedup: dict[str, dict[str, float]]
    """The fields of each peer's `Speedup` over ONNX Runtime."""
    errors: dict[str, float]
    footprints: dict[str, dict[str, float]]
    """The fields of each peer's `Footprint`."""
    absent: dict[str, str]
    """The reason why a peer was not timed."""


def main(
    model: Annotated[list[str] | None, typer.Option(help="Only this model or group. Repeatable.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(PEERS)}. Repeatable.")] = None,
    size: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(OTHER_SIZE_LABELS)}, or others for all four.")
    ] = None,
    threads: int = 2,
    seconds: Annotated[float, typer.Option(help="How long to time each model for.")] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="The minimum number of rounds, however long they take.")] = 3,
    memory: Annotated[bool, typer.Option(help="Also measure memory and load time, at the default size.")] = True,
    json: Path = Path("build/models.json"),
) -> None:
    _require_choices("peer", peer or [], PEERS)
    _require_choices("size", size or [], [*OTHER_SIZE_LABELS, "others"])
    requested_peers = peer or ([ORTNORM_FILE] if size else PEERS)
    peers = [name for name in PEERS if name == ORT or name in requested_peers]
    size_labels = OTHER_SIZE_LABELS if size and "others" in size else size or ["default"]
    measure_memory = memory and not size
    results = []
    for zoo_model in select_models(model or ()):
        if (size and not zoo_model.input_size) or zoo_model.name.endswith(INT8_SUFFIX):
            continue
        for size_label in size_labels:
            print(zoo_model.name, size_label, file=sys.stderr)
            results.append(_measure_model(zoo_model, size_label, peers, threads, seconds, rounds, measure_memory))
            write_json(json, results)
    print(f"{describe_machine()}. Threads: {threads}.\n")
    _print_timings(results, peers)
    _print_summary(results)
    _print_footprints([result for result in results if result["footprints"].keys() == {ORT, ORTNORM, ORTNORM_FILE}])


def _require_choices(option: str, values: Sequence[str], choices: Sequence[str]) -> None:
    for value in values:
        if value not in choices:
            raise typer.BadParameter(f"{option} is {value!r}, but must be one of {', '.join(choices)}")


def _measure_model(
    model: ZooModel,
    size_label: str,
    peers: list[str],
    thread_count: int,
    seconds: float,
    min_round_count: int,
    measure_memory: bool,
) -> ModelResult:
    path, inputs = fetch_model_and_inputs(model, size_label)
    with ExitStack() as stack:
        optimized_path = stack.enter_context(create_optimized_file(path))[0] if ORTNORM_FILE in peers else path
        session_loaders = {
            ORT: (model_peers.load_in_onnxruntime, path),
            ORTNORM: (model_peers.load_in_ortnorm, path),
            ORTNORM_FILE: (model_peers.load_optimized_file, optimized_path),
        }
        loaders: dict[str, Callable[[int], model_peers.ModelRunner]] = {
            **{peer: partial(loader, model_path) for peer, (loader, model_path) in session_loaders.items()},
            OPENVINO: partial(model_peers.load_in_openvino, path, inputs),
            NCNN: partial(model_peers.load_in_ncnn, model, path, inputs),
        }
        runners = {}
        skip_reasons = {}
        for peer in peers:
            try:
                runners[peer] = loaders[peer](thread_count)
            except Exception as error:
                if peer in session_loaders:
                    raise
                skip_reasons[peer] = summarize_error(error)
        outputs: dict[str, np.ndarray] = {}

        def run_peer(peer: str) -> None:
            outputs[peer] = runners[peer](inputs)

        times = time_interleaved({peer: partial(run_peer, peer) for peer in runners}, seconds, min_round_count)
        errors = {peer: _compute_peer_error(output, outputs[ORT]) for peer, output in outputs.items()}
        runners.clear()  # Release the sessions before the footprint processes load the model again.
        footprints = {
            peer: asdict(measure_footprint(model_path, inputs, thread_count, loader))
            for peer, (loader, model_path) in session_loaders.items()
            if measure_memory and peer in peers
        }
    for peer, output_error in errors.items():
        if output_error.rms > _MAX_RMS_ERROR:
            reason = output_error.reason or f"the RMS error is {output_error.rms:.1e}"
            skip_reasons[peer] = f"wrong output: {reason}"
            del times[peer]
    return ModelResult(
        model=model.name,
        weights=model.weights,
        size=size_label,
        shape=list(next(iter(inputs.values())).shape),
        threads=thread_count,
        seconds={peer: median(samples) for peer, samples in times.items()},
        speedup={peer: asdict(Speedup.from_samples(times[ORT], samples)) for peer, samples in times.items()},
        errors={peer: errors[peer].maximum for peer in times},
        footprints=footprints,
        absent=skip_reasons,
    )


def _compute_peer_error(actual: np.ndarray, expected: np.ndarray) -> OutputError:
    if actual.size == expected.size:  # ncnn's outputs have no batch axis.
        actual = actual.reshape(expected.shape)
    return compute_error(actual, expected)


def _get_speedup(result: ModelResult, peer: str) -> float:
    """Return `peer`'s median speed-up over ONNX Runtime, or 0 if `peer` was not timed."""
    return result["speedup"][peer]["median"] if peer in result["speedup"] else 0.0


def _get_speedup_over_fastest_peer(result: ModelResult, peer: str) -> float:
    return _get_speedup(result, peer) / max(_get_speedup(result, other_peer) for other_peer in THIRD_PARTY_PEERS)


def _print_timings(results: list[ModelResult], peers: list[str]) -> None:
    rows = []
    for result in results:
        shape = format_shape(result["shape"])
        ort_time = format_seconds(result["seconds"][ORT])
        speedups = [f"{_get_speedup(result, peer):.2f}x" if peer in result["speedup"] else "-" for peer in peers[1:]]
        error = max(result["errors"].get(peer, 0.0) for peer in (ORTNORM, ORTNORM_FILE))
        rows.append([result["model"], result["weights"], shape, ort_time, *speedups, f"{error:.0e}"])
    print_table(["model", "weights", "input", *peers, "ortnorm's error"], rows)


def _print_summary(results: list[ModelResult]) -> None:
    for peer in ORTNORM, ORTNORM_FILE:
        timed_results = [result for result in results if peer in result["speedup"]]
        if timed_results:
            min_speedup, model_name, size_label = min(
                (_get_speedup(result, peer), result["model"], result["size"]) for result in timed_results
            )
            print(f"- {peer}: least {min_speedup:.2f}x ONNX Runtime ({model_name}, {size_label} size)")
        default_size_results = [result for result in timed_results if result["size"] == "default"]
        for family, model_names in MODEL_FAMILIES.items():
            if family_results := [result for result in default_size_results if result["model"] in model_names]:
                over_ort = geometric_mean(_get_speedup(result, peer) for result in family_results)
                over_fastest = geometric_mean(_get_speedup_over_fastest_peer(result, peer) for result in family_results)
                print(
                    f"- {peer}, {family}: geometric mean {over_ort:.2f}x ONNX Runtime, "
                    f"{over_fastest:.2f}x the fastest peer"
                )
    for result in results:
        for peer, reason in result["absent"].items():
            print(f"- No time for {peer} on {result['model']} ({result['size']} size): {reason}")
    print()


def _print_footprints(results: list[ModelResult]) -> None:
    rows = []
    for result in results:
        ort_footprint = result["footprints"][ORT]
        file_footprint = result["footprints"][ORTNORM_FILE]
        session_footprint = result["footprints"][ORTNORM]
        row = [
            result["model"],
            f"{ort_footprint['peak_bytes'] / 1e6:.0f} MB",
            f"{file_footprint['peak_bytes'] / ort_footprint['peak_bytes']:.2f}x",
            f"{session_footprint['peak_bytes'] / ort_footprint['peak_bytes']:.2f}x",
            format_seconds(ort_footprint["first_result_seconds"]),
            f"{file_footprint['first_result_seconds'] / ort_footprint['first_result_seconds']:.2f}x",
            f"{session_footprint['open_seconds'] - ort_footprint['open_seconds']:.2f} s",
        ]
        rows.append(row)
    if rows:
        headers = [f"peak memory, {ORT}", ORTNORM_FILE, ORTNORM, f"first result, {ORT}", ORTNORM_FILE]
        print_table(["model", *headers, "added by ortnorm, from its cache"], rows)


if __name__ == "__main__":
    typer.run(main)
