"""Models exported from PyTorch, by its TorchScript or its dynamo exporter."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ortnorm.io.datasets import DataSet
from ortnorm.tools.zoo.builders import networks, samples
from ortnorm.tools.zoo.catalog import InputSize, ZooModel

type NetworkAndInput = tuple[nn.Module, np.ndarray]

_DYNAMO_MODELS = {"resnet50", "cyclegan"}


def build_model(model: ZooModel, input_size: InputSize, output_path: Path) -> DataSet:
    """Export `model` to `output_path`, and return a sample input with PyTorch's output for it."""
    network, x = build_network(model, input_size)
    dynamic_axes = _get_dynamic_axes(model, x.ndim)
    options: dict[str, Any]
    if model.name in _DYNAMO_MODELS:
        # torch.export specializes a dim of 1 to a constant, so a dynamic model is traced with a doubled batch.
        trace_input = torch.from_numpy(np.concatenate([x, x]) if model.is_dynamic else x)
        options = {"dynamo": True, "dynamic_shapes": (dynamic_axes,), "external_data": False, "verbose": False}
    else:
        trace_input = torch.from_numpy(x)
        options = {"dynamo": False, "dynamic_axes": {"input": dynamic_axes}, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            network, (trace_input,), str(output_path), input_names=["input"], output_names=["output"], **options
        )
        return DataSet({"input": x}, {"output": network(torch.from_numpy(x)).numpy()})


def build_network(model: ZooModel, input_size: InputSize) -> NetworkAndInput:
    """Return `model`'s network in evaluation mode, and a sample input of `input_size`."""
    torch.manual_seed(0)
    with torch.no_grad():
        network, x = _BUILDERS[model.name](input_size)
        if model.weights == "seeded":
            # A batch norm after a global pool needs two different samples for its statistics.
            batch = np.concatenate([x, -x]) if model.name == "deeplabv3" else x
            _randomize_norms(network, torch.from_numpy(batch))
    return network.eval(), x


def _get_dynamic_axes(model: ZooModel, rank: int) -> dict[int, str]:
    """Return the name of each symbolic dim of `model`'s input, by axis."""
    if not model.is_dynamic:
        return {}
    spatial_names = ("depth", "height", "width")[5 - rank :]
    first_spatial_axis = 1 if model.has_channels_last else 2
    return {0: "batch"} | dict(enumerate(spatial_names, start=first_spatial_axis))


def _randomize_norms(network: nn.Module, x: torch.Tensor) -> None:
    """Randomize each norm's scale and shift. The defaults of 1 and 0 would hide a dropped or swapped parameter."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.InstanceNorm2d | nn.InstanceNorm3d | nn.GroupNorm) and layer.affine:
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.2)
    # Running statistics computed from `x` give the activations the magnitude that they have in a trained network.
    torch.optim.swa_utils.update_bn([x], network)


class _Logits(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).logits


def _create_padded_conv(
    input_channels: int, output_channels: int, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    return [nn.ReflectionPad2d(kernel_size // 2), nn.Conv2d(input_channels, output_channels, kernel_size, stride)]


def _create_norm_relu(channels: int, affine: bool) -> list[nn.Module]:
    return [nn.InstanceNorm2d(channels, affine=affine), nn.ReLU()]


def _create_residual_block(channels: int, affine: bool) -> nn.Module:
    return networks.Residual(
        *_create_padded_conv(channels, channels, 3),
        *_create_norm_relu(channels, affine),
        *_create_padded_conv(channels, channels, 3),
        nn.InstanceNorm2d(channels, affine=affine),
    )


def _build_style_network(input_size: InputSize) -> NetworkAndInput:
    """Build the style-transfer network of Johnson, Alahi and Fei-Fei, with nearest-neighbour upsampling."""
    layers: list[nn.Module] = []
    for input_channels, output_channels, kernel_size, stride in (3, 32, 9, 1), (32, 64, 3, 2), (64, 128, 3, 2):
        layers += _create_padded_conv(input_channels, output_channels, kernel_size, stride)
        layers += _create_norm_relu(output_channels, affine=True)
    layers += [_create_residual_block(128, affine=True) for _ in range(5)]
    for channels in 64, 32:
        layers.append(nn.Upsample(scale_factor=2))
        layers += _create_padded_conv(2 * channels, channels, 3)
        layers += _create_norm_relu(channels, affine=True)
    network = nn.Sequential(*layers, *_create_padded_conv(32, 3, 9))
    return network, samples.to_channels_first(255 * samples.load_photos(input_size))


def _build_cyclegan(input_size: InputSize) -> NetworkAndInput:
    """Build CycleGAN's nine-block generator, whose norms have no scale or shift."""
    layers = [*_create_padded_conv(3, 64, 7), *_create_norm_relu(64, affine=False)]
    for channels in 128, 256:
        layers.append(nn.Conv2d(channels // 2, channels, 3, stride=2, padding=1))
        layers += _create_norm_relu(channels, affine=False)
    layers += [_create_residual_block(256, affine=False) for _ in range(9)]
    for channels in 128, 64:
        layers.append(nn.ConvTranspose2d(2 * channels, channels, 3, stride=2, padding=1, output_padding=1))
        layers += _create_norm_relu(channels, affine=False)
    network = nn.Sequential(*layers, *_create_padded_conv(64, 3, 7), nn.Tanh())
    return network, samples.to_channels_first(2 * samples.load_photos(input_size) - 1)


def _build_vae_decoder(input_size: InputSize) -> NetworkAndInput:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(
        "stabilityai/sd-vae-ft-mse", revision="31f26fdeee1355a5c34592e401dd41e45d25a493"
    )
    batch_size, height, width = input_size
    images = samples.to_channels_first(2 * samples.load_photos((batch_size, 8 * height, 8 * width)) - 1)
    latent = vae.encode(torch.from_numpy(images)).latent_dist.mode()
    return nn.Sequential(vae.post_quant_conv, vae.decoder), latent.contiguous().numpy()


def _build_resnet50(input_size: InputSize) -> NetworkAndInput:
    from transformers import ResNetForImageClassification

    network = ResNetForImageClassification.from_pretrained(
        "microsoft/resnet-50", revision="34c2154c194f829b11125337b98c8f5f9965ff19"
    )
    return _Logits(network), samples.to_channels_first(samples.load_imagenet_photos(input_size))


def _build_segresnet(input_size: InputSize) -> NetworkAndInput:
    from monai.networks.nets import SegResNet

    network = SegResNet(init_filters=16, in_channels=4, out_channels=3)
    return network, samples.generate_head_scans(input_size, channel_count=4)


def _build_unet3d(input_size: InputSize) -> NetworkAndInput:
    from monai.networks.nets import UNet

    network = UNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=2,
        channels=(16, 32, 64, 128, 256),
        strides=(2, 2, 2, 2),
        num_res_units=2,
        norm=("instance", {"affine": True}),
    )
    return network, samples.generate_head_scans(input_size, channel_count=1)


def _build_densenet121(input_size: InputSize) -> NetworkAndInput:
    from monai.networks.nets import DenseNet121

    network = DenseNet121(spatial_dims=2, in_channels=3, out_channels=1000)
    return network, samples.to_channels_first(samples.load_imagenet_photos(input_size))


def _build_nnunet(input_size: InputSize) -> NetworkAndInput:
    """Build an anisotropic nnU-Net for thick slices: its first levels convolve and downsample only within a slice."""
    from monai.networks.nets import DynUNet

    strides = [(1, 1, 1), (1, 2, 2), (1, 2, 2), (2, 2, 2), (1, 2, 2)]
    network = DynUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=3,
        kernel_size=[(1, 3, 3)] * 2 + [(3, 3, 3)] * 3,
        strides=strides,
        upsample_kernel_size=strides[1:],
        filters=(32, 64, 128, 256, 320),
    )
    return network, samples.generate_head_scans(input_size, channel_count=1)


def _build_real_esrgan(input_size: InputSize) -> NetworkAndInput:
    return networks.create_real_esrgan(block_count=6), samples.to_channels_first(samples.load_photos(input_size))


class _Denoiser(nn.Module):
    """A diffusion UNet with a fixed time step and a fixed prompt embedding."""

    def __init__(self, unet: nn.Module) -> None:
        super().__init__()
        self.unet = unet
        self.prompt = nn.Parameter(torch.randn(1, 77, 768))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.unet(x, torch.tensor([500.0]), self.prompt.expand(len(x), -1, -1)).sample


def _build_sd_unet(input_size: InputSize) -> NetworkAndInput:
    """Build the first two levels of Stable Diffusion's UNet, with one layer per block."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=(320, 640),
        layers_per_block=1,
        cross_attention_dim=768,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
    )
    batch_size, *spatial_shape = input_size
    return _Denoiser(unet), np.random.default_rng(0).standard_normal((batch_size, 4, *spatial_shape), np.float32)


def _build_yolo(input_size: InputSize) -> NetworkAndInput:
    return networks.Detector(), samples.to_channels_first(samples.load_photos(input_size))


def _build_efficientnet(input_size: InputSize) -> NetworkAndInput:
    from monai.networks.nets import EfficientNetBN

    network = EfficientNetBN("efficientnet-b0", pretrained=False)
    network.set_swish(memory_efficient=False)
    return network, samples.to_channels_first(samples.load_imagenet_photos(input_size))


def _build_mobilenet_v1(input_size: InputSize) -> NetworkAndInput:
    from transformers import MobileNetV1Config, MobileNetV1ForImageClassification

    network = MobileNetV1ForImageClassification(MobileNetV1Config(num_labels=1001))
    return _Logits(network), samples.to_channels_first(samples.load_imagenet_photos(input_size))


def _build_mobilenet_v2(input_size: InputSize) -> NetworkAndInput:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    network = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1001))
    return _Logits(network), samples.to_channels_first(samples.load_imagenet_photos(input_size))


def _build_deeplabv3(input_size: InputSize) -> NetworkAndInput:
    """Build DeepLabV3 on MobileNetV2. At an output stride of 8, its later depthwise Convs are dilated."""
    from transformers import MobileNetV2Config, MobileNetV2ForSemanticSegmentation

    network = MobileNetV2ForSemanticSegmentation(MobileNetV2Config(output_stride=8, num_labels=21))
    return _Logits(network), samples.to_channels_first(samples.load_imagenet_photos(input_size))


def _build_hifigan(input_size: InputSize) -> NetworkAndInput:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    network = SpeechT5HifiGan(SpeechT5HifiGanConfig())
    # The library's initial weights are so small that the biases would dominate the waveform.
    for layer in network.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return network, samples.generate_spectrograms(input_size, network.config.model_in_dim)


_BUILDERS = {
    "vae-decoder": _build_vae_decoder,
    "resnet50": _build_resnet50,
    "style": _build_style_network,
    "cyclegan": _build_cyclegan,
    "segresnet": _build_segresnet,
    "unet3d": _build_unet3d,
    "densenet121": _build_densenet121,
    "nnunet": _build_nnunet,
    "real-esrgan": _build_real_esrgan,
    "sd-unet": _build_sd_unet,
    "yolo": _build_yolo,
    "efficientnet-b0": _build_efficientnet,
    "mobilenet-v1": _build_mobilenet_v1,
    "mobilenet-v2": _build_mobilenet_v2,
    "deeplabv3": _build_deeplabv3,
    "hifigan": _build_hifigan,
}
