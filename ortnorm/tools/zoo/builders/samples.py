"""Sample inputs with the statistics of real data.

Random noise has no constant regions, so it would not expose rounding problems.
"""

import numpy as np
from skimage import data, transform

from ortnorm.io.datasets import Tensors
from ortnorm.tools.zoo.catalog import InputSize

PASSAGE = (
    "A normalization layer subtracts the mean of its input and divides by the standard deviation. "
    "It does little arithmetic, so its speed depends on how often the data passes through memory. "
    "Exporters write it as a chain of small operators, each of which reads and writes the whole tensor. "
    "Fusing the chain with the activation that follows it leaves two reads and one write."
)
_PADDED_LENGTHS = (128, 9, 74, 41, 103, 22, 58, 90, 15, 117, 66, 33, 81, 49, 96, 62)
"""The tokens of each text in a typical batch. 51% of the positions are real."""
_PHOTO_LOADERS = (data.astronaut, data.chelsea, data.coffee, data.rocket)
_IMAGENET_MEAN = [0.485, 0.456, 0.406]
_IMAGENET_STD = [0.229, 0.224, 0.225]


def load_photos(input_size: InputSize) -> np.ndarray:
    """Return channels-last photographs with values in [0, 1]."""
    batch_size, *spatial_shape = input_size
    loaders = [_PHOTO_LOADERS[index % len(_PHOTO_LOADERS)] for index in range(batch_size)]
    return np.stack([transform.resize(load_photo(), spatial_shape) for load_photo in loaders]).astype(np.float32)


def load_imagenet_photos(input_size: InputSize) -> np.ndarray:
    """Return channels-last photographs, normalized as ImageNet classifiers expect."""
    return ((load_photos(input_size) - _IMAGENET_MEAN) / _IMAGENET_STD).astype(np.float32)


def load_text_pages(input_size: InputSize) -> np.ndarray:
    """Return the top of a photographed page of text, channels-last, with values in [0, 1]."""
    batch_size, height, width = input_size
    page = transform.resize(data.page(), (max(height, width // 2), width))[:height]
    return np.tile(page[..., None], (batch_size, 1, 1, 3)).astype(np.float32)


def create_padded_batch(token_ids: list[int], lengths: tuple[int, ...] = _PADDED_LENGTHS) -> Tensors:
    """Return BERT's inputs for texts of `lengths`, which are cut from `token_ids` and keep its first and last token."""
    input_ids = np.zeros((len(lengths), max(lengths)), np.int64)
    for index, length in enumerate(lengths):
        input_ids[index, :length] = np.resize(np.roll(token_ids[1:-1], -index), length)
        input_ids[index, [length - 1, 0]] = token_ids[-1], token_ids[0]
    attention_mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": np.zeros_like(input_ids)}


def to_channels_first(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(images, -1, 1))


def generate_head_scans(input_size: InputSize, channel_count: int) -> np.ndarray:
    """Return channels-first head phantoms: noisy ellipsoids on a background of zeros, as in skull-stripped MRI."""
    rng = np.random.default_rng(0)
    batch_size, *spatial_shape = input_size
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, dim) for dim in spatial_shape), indexing="ij"), axis=-1)
    head_mask = (grid**2).sum(-1) < 0.8
    volumes = rng.normal(1, 0.1, (batch_size, channel_count, *spatial_shape))
    for volume in volumes:
        for _ in range(12):
            center = rng.uniform(-0.5, 0.5, 3)
            radii = rng.uniform(0.1, 0.5, 3)
            ellipsoid_mask = (((grid - center) / radii) ** 2).sum(-1) < 1
            volume[:, ellipsoid_mask] += rng.normal(0, 0.5, (channel_count, 1))
    return (volumes * head_mask).astype(np.float32)


def generate_spectrograms(input_size: InputSize, band_count: int) -> np.ndarray:
    """Return bands-last log-mel frames: the harmonics of a gliding pitch, with silence between syllables."""
    batch_size, frame_count = input_size
    frame_indices = np.arange(batch_size * frame_count).reshape(batch_size, frame_count, 1)
    band_indices = np.arange(band_count)
    harmonic_spacing = 7 + 2 * np.sin(frame_indices / 9)
    harmonics = np.cos(2 * np.pi * band_indices / harmonic_spacing) - band_indices / 30
    noise = np.random.default_rng(0).normal(0, 0.2, harmonics.shape)
    is_voiced = frame_indices % 40 < 30
    return np.where(is_voiced, harmonics + noise - 1, -10).astype(np.float32)
