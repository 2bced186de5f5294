"""Time zoo models on their usual input and on a constant one, for which convolutions use the direct algorithm."""

from functools import partial
from typing import Annotated

import numpy as np
import typer

import ortnorm
from benchmarks.common import ORT, ORTNORM, print_table
from ortnorm.probing import PlainSession
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.sessions import PROVIDERS, create_session_options
from ortnorm.tools.measurement.timing import Speedup, time_interleaved
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import ZooModel, select_models

_DEFAULT_MODELS = ["style", "cyclegan", "style-tf", "segresnet", "unet3d", "hifigan"]


def _measure_model(model: ZooModel, seconds: float) -> list[str]:
    path = fetch_model(model)
    sessions = {
        ORT: PlainSession(path, create_session_options(), PROVIDERS),
        ORTNORM: ortnorm.InferenceSession(path, create_session_options(), PROVIDERS),
    }
    usual_inputs = find_inputs(path)[0].inputs
    constant_inputs = {name: np.full_like(array, array.max()) for name, array in usual_inputs.items()}
    row = [model.name]
    for inputs in usual_inputs, constant_inputs:
        runners = {name: partial(session.run, None, inputs) for name, session in sessions.items()}
        times = time_interleaved(runners, seconds)
        row.append(f"{Speedup.from_samples(times[ORT], times[ORTNORM]).median:.2f}x")
    return row


def main(
    only: Annotated[list[str] | None, typer.Option(help="A zoo model or group. Repeatable.")] = None, seconds: float = 5
) -> None:
    rows = [_measure_model(model, seconds) for model in select_models(only or _DEFAULT_MODELS)]
    print(f"{describe_machine()}.\n")
    print_table(["model", "usual input", "constant input"], rows)


if __name__ == "__main__":
    typer.run(main)
