"""Models exported from TensorFlow and Keras 3 by tf2onnx. All are channels-last and have seeded weights."""

import os
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx

from ortnorm.io.datasets import DataSet
from ortnorm.tools.zoo.builders import samples
from ortnorm.tools.zoo.catalog import InputSize, ZooModel

type NetworkAndInput = tuple[Callable[[tf.Tensor], tf.Tensor], np.ndarray]


def build_model(model: ZooModel, input_size: InputSize, output_path: Path) -> DataSet:
    """Export `model` to `output_path`, and return a sample input with TensorFlow's output for it."""
    # Without this setting, tf2onnx copies all weights before each of its passes.
    os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "false")
    keras.utils.set_random_seed(0)
    network, x = _BUILDERS[model.name](input_size)
    signature = [tf.TensorSpec([None, None, None, 3] if model.is_dynamic else x.shape, name="input")]
    function = tf.function(lambda images: {"output": network(images)}, input_signature=signature, autograph=False)
    tf2onnx.convert.from_function(function, signature, opset=17, output_path=str(output_path))
    return DataSet({"input": x}, {"output": function(x)["output"].numpy()})


class _WeightSampler:
    """A seeded source of weights.

    A network that is a plain function creates a new sampler each time it is traced, so all traces get the same weights.
    """

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def sample_kernel(self, kernel_size: int, input_channels: int, output_channels: int) -> np.ndarray:
        shape = (kernel_size, kernel_size, input_channels, output_channels)
        return self._rng.standard_normal(shape, np.float32) / (kernel_size * input_channels**0.5)

    def sample_scale(self, channels: int) -> np.ndarray:
        return self._rng.uniform(0.5, 1.5, channels).astype(np.float32)

    def sample_shift(self, channels: int) -> np.ndarray:
        return self._rng.normal(0, 0.2, channels).astype(np.float32)


def _apply_style_network(x: tf.Tensor) -> tf.Tensor:
    """Apply the style-transfer network of Johnson, Alahi and Fei-Fei, with instance norms built on `tf.nn.moments`."""
    sampler = _WeightSampler()

    def apply_conv(x: tf.Tensor, channels: int, kernel_size: int, stride: int = 1) -> tf.Tensor:
        pads = [kernel_size // 2] * 2
        padded = tf.pad(x, [[0, 0], pads, pads, [0, 0]], "REFLECT")
        return tf.nn.conv2d(padded, sampler.sample_kernel(kernel_size, x.shape[-1], channels), stride, "VALID")

    def apply_norm(x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        scale = sampler.sample_scale(x.shape[-1])
        shift = sampler.sample_shift(x.shape[-1])
        return scale * ((x - mean) / (variance + 1e-3) ** 0.5) + shift

    for channels, kernel_size, stride in (32, 9, 1), (64, 3, 2), (128, 3, 2):
        x = tf.nn.relu(apply_norm(apply_conv(x, channels, kernel_size, stride)))
    for _ in range(5):
        hidden = tf.nn.relu(apply_norm(apply_conv(x, 128, 3)))
        x += apply_norm(apply_conv(hidden, 128, 3))
    for channels in 64, 32:
        x = tf.image.resize(x, [2 * x.shape[1], 2 * x.shape[2]], "nearest")
        x = tf.nn.relu(apply_norm(apply_conv(x, channels, 3)))
    return tf.tanh(apply_conv(x, 3, 9)) * 127.5 + 127.5


def _apply_pix2pix(x: tf.Tensor) -> tf.Tensor:
    """Apply pix2pix's seven-level U-Net generator, which uses batch statistics at inference too."""
    sampler = _WeightSampler()

    def apply_norm(x: tf.Tensor) -> tf.Tensor:
        scale = sampler.sample_scale(x.shape[-1])
        shift = sampler.sample_shift(x.shape[-1])
        # exponential_avg_factor=1 means a momentum of 0, the only value for which tf2onnx exports training mode
        # correctly.
        return tf.compat.v1.nn.fused_batch_norm(x, scale, shift, is_training=True, exponential_avg_factor=1.0)[0]

    def apply_conv_transpose(x: tf.Tensor, output_channels: int) -> tf.Tensor:
        batch_size, height, width, input_channels = x.shape
        output_shape = [batch_size, 2 * height, 2 * width, output_channels]
        return tf.nn.conv2d_transpose(x, sampler.sample_kernel(4, output_channels, input_channels), output_shape, 2)

    level_channels = (64, 128, 256, 512, 512, 512, 512)
    skip_connections = []
    for level, channels in enumerate(level_channels):
        x = tf.nn.conv2d(x, sampler.sample_kernel(4, x.shape[-1], channels), 2, "SAME")
        if 0 < level < len(level_channels) - 1:
            x = apply_norm(x)
        x = tf.nn.leaky_relu(x)
        skip_connections.append(x)
    for skip in reversed(skip_connections[:-1]):
        upsampled = tf.nn.relu(apply_norm(apply_conv_transpose(x, skip.shape[-1])))
        x = tf.concat([upsampled, skip], -1)
    return tf.tanh(apply_conv_transpose(x, 3))


def _build_style_network(input_size: InputSize) -> NetworkAndInput:
    return _apply_style_network, 255 * samples.load_photos(input_size)


def _build_pix2pix(input_size: InputSize) -> NetworkAndInput:
    return _apply_pix2pix, 2 * samples.load_photos(input_size) - 1


def _build_keras_unet(input_size: InputSize) -> NetworkAndInput:
    def apply_block(x: keras.KerasTensor, channels: int) -> keras.KerasTensor:
        for _ in range(2):
            x = keras.layers.Conv2D(channels, 3, padding="same")(x)
            x = keras.layers.Activation("swish")(keras.layers.GroupNormalization(8)(x))
        return x

    x = images = keras.Input((None, None, 3))
    skip_connections = []
    for channels in 32, 64, 128:
        skip_connections.append(apply_block(x, channels))
        x = keras.layers.MaxPooling2D()(skip_connections[-1])
    x = apply_block(x, 256)
    for skip in reversed(skip_connections):
        x = keras.layers.Concatenate()([keras.layers.UpSampling2D()(x), skip])
        x = apply_block(x, skip.shape[-1])
    network = keras.Model(images, keras.layers.Conv2D(3, 1)(x))
    photos = samples.load_photos(input_size)
    _randomize_norms(network, photos)
    return network, photos


def _build_keras_densenet121(input_size: InputSize) -> NetworkAndInput:
    backbone = keras.applications.DenseNet121(include_top=False, weights=None, pooling="avg")
    network = keras.Model(backbone.input, keras.layers.Dense(1000)(backbone.output))
    photos = samples.load_imagenet_photos(input_size)
    _randomize_norms(network, photos)
    return network, photos


def _randomize_norms(network: keras.Model, x: np.ndarray) -> None:
    """Randomize each norm's scale and shift, and set the running statistics to those of `x`."""
    sampler = _WeightSampler()
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization | keras.layers.GroupNormalization):
            layer.gamma.assign(sampler.sample_scale(layer.gamma.shape[0]))
            layer.beta.assign(sampler.sample_shift(layer.beta.shape[0]))
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    network(x, training=True)


_BUILDERS = {
    "style-tf": _build_style_network,
    "pix2pix": _build_pix2pix,
    "keras-unet": _build_keras_unet,
    "keras-densenet121": _build_keras_densenet121,
}
