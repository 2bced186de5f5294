"""A WSGI application that runs the model at MODEL_PATH on the inputs at INPUTS_PATH, without importing ortnorm."""

import os
from collections.abc import Callable

import numpy as np
import onnxruntime as ort

options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession(os.environ["MODEL_PATH"], options)
feeds = dict(np.load(os.environ["INPUTS_PATH"]))


def application(environment: object, start_response: Callable[[str, list], object]) -> list[bytes]:
    """Respond with the worker's process ID."""
    session.run(None, feeds)
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]
