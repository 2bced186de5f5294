"""The zoo's image and volume models at input sizes other than their default."""

from pathlib import Path

import numpy as np
from skimage.transform import resize

from ortnorm.io.datasets import Tensors
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import InputSize, ZooModel

OTHER_SIZE_LABELS = ("quarter", "fourfold", "odd", "batch4")
_SPATIAL_SIZE_FACTORS = {"quarter": 0.25, "fourfold": 4}


def compute_input_size(model: ZooModel, size_label: str) -> InputSize:
    """Return the input size that `size_label`, one of OTHER_SIZE_LABELS, denotes for `model`."""
    batch_size, *spatial_shape = model.input_size
    multipliers = [dim // model.dim_multiple for dim in spatial_shape]
    if size_label == "batch4":
        batch_size = 4
    elif size_label == "odd":
        # Each dim becomes an odd multiple of `model.dim_multiple`. Every second one is reduced, so they differ.
        for axis in range(len(multipliers)):
            if multipliers[axis] % 2 == 0:
                multipliers[axis] += 1
            if axis % 2 == 1:
                multipliers[axis] -= 2
    else:
        factor_per_axis = _SPATIAL_SIZE_FACTORS[size_label] ** (1 / len(multipliers))
        multipliers = [round(multiplier * factor_per_axis) for multiplier in multipliers]
    return batch_size, *(multiplier * model.dim_multiple for multiplier in multipliers)


def fetch_model_and_inputs(model: ZooModel, size_label: str) -> tuple[Path, Tensors]:
    """Return the path of `model`'s file and its inputs, at the size that `size_label` denotes.

    At a size other than "default", a static model is exported again, and a dynamic model's input is resampled.
    """
    input_size = None if size_label == "default" else compute_input_size(model, size_label)
    path = run_in_fresh_process(fetch_model, model, None if model.is_dynamic else input_size)
    inputs = find_inputs(path)[0].inputs
    if input_size and model.is_dynamic:
        ((name, x),) = inputs.items()
        batch_size, *spatial_shape = input_size
        sample_shape = (*spatial_shape, x.shape[-1]) if model.has_channels_last else (x.shape[1], *spatial_shape)
        sample = resize(x[0], sample_shape, preserve_range=True)
        inputs = {name: np.stack([sample] * batch_size).astype(np.float32)}
    return path, inputs
