"""PyTorch networks that no installed package defines, implemented from the descriptions in their papers.

Submodule attribute names become tensor names in the exported models, and the order in which submodules are constructed
determines their seeded weights.
"""

import torch
from torch import nn


def _create_conv3x3(input_channels: int, output_channels: int) -> nn.Module:
    return nn.Conv2d(input_channels, output_channels, 3, padding=1)


class _ResidualDenseBlock(nn.Module):
    def __init__(self, channels: int, growth_rate: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_create_conv3x3(channels + index * growth_rate, growth_rate) for index in range(4))
        self.last = _create_conv3x3(channels + 4 * growth_rate, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for layer in self.layers:
            layer_input = torch.cat(features, 1) if len(features) > 1 else x
            features.append(nn.functional.leaky_relu(layer(layer_input), 0.2))
        return self.last(torch.cat(features, 1)) * 0.2 + x


class _ScaledResidual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) * 0.2 + x


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def create_real_esrgan(block_count: int, channels: int = 64, growth_rate: int = 32) -> nn.Module:
    """Return `block_count` residual-in-residual dense blocks, followed by 4x upsampling."""
    blocks = [
        _ScaledResidual(*(_ResidualDenseBlock(channels, growth_rate) for _ in range(3))) for _ in range(block_count)
    ]
    layers = [_create_conv3x3(3, channels), Residual(*blocks, _create_conv3x3(channels, channels))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2), _create_conv3x3(channels, channels), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, _create_conv3x3(channels, channels), nn.LeakyReLU(0.2), _create_conv3x3(channels, 3))


def _create_conv_block(input_channels: int, output_channels: int, kernel_size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(output_channels), nn.SiLU())


class _CrossStagePartialBlock(nn.Module):
    """Pass half of the channels through a chain of blocks, and concatenate all intermediate results."""

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        block_count: int,
        block_type: type[nn.Sequential] = nn.Sequential,
    ) -> None:
        super().__init__()
        self.split_channels = channels = output_channels // 2
        self.first = _create_conv_block(input_channels, output_channels)
        self.last = _create_conv_block((2 + block_count) * channels, output_channels)
        self.blocks = nn.ModuleList(
            block_type(_create_conv_block(channels, channels, 3), _create_conv_block(channels, channels, 3))
            for _ in range(block_count)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = list(self.first(x).split([self.split_channels] * 2, 1))
        for block in self.blocks:
            features.append(block(features[-1]))
        return self.last(torch.cat(features, 1))


class _SpatialPyramidPooling(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _create_conv_block(channels, channels // 2)
        self.last = _create_conv_block(2 * channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [self.first(x)]
        for _ in range(3):
            features.append(nn.functional.max_pool2d(features[-1], 5, stride=1, padding=2))
        return self.last(torch.cat(features, 1))


def _create_detection_head(input_channels: int, output_channels: int) -> nn.Module:
    return nn.Sequential(
        _create_conv_block(input_channels, output_channels, 3),
        _create_conv_block(output_channels, output_channels, 3),
        nn.Conv2d(output_channels, output_channels, 1),
    )


class Detector(nn.Module):
    """An object detector of the size of the smallest YOLO.

    At each of three scales, it predicts class scores and a distribution over `bin_count` bins for each side of a box.
    """

    def __init__(self, class_count: int = 80, bin_count: int = 16) -> None:
        super().__init__()
        self.class_count = class_count
        self.bin_count = bin_count
        stages = [
            nn.Sequential(
                _create_conv_block(channels // 2, channels, 3, stride=2),
                _CrossStagePartialBlock(channels, channels, block_count, Residual),
            )
            for channels, block_count in [(32, 1), (64, 2), (128, 2), (256, 1)]
        ]
        self.fine = nn.Sequential(_create_conv_block(3, 16, 3, stride=2), *stages[:2])
        self.middle = stages[2]
        self.coarse = nn.Sequential(stages[3], _SpatialPyramidPooling(256))
        self.merges = nn.ModuleList(
            _CrossStagePartialBlock(input_channels, output_channels, block_count=1)
            for input_channels, output_channels in [(384, 128), (192, 64), (192, 128), (384, 256)]
        )
        self.downs = nn.ModuleList(_create_conv_block(channels, channels, 3, stride=2) for channels in (64, 128))
        self.heads = nn.ModuleList(
            _create_detection_head(input_channels, output_channels)
            for input_channels in (64, 128, 256)
            for output_channels in (4 * bin_count, class_count)
        )
        self.expectation = nn.Conv2d(bin_count, 1, 1, bias=False).requires_grad_(False)
        self.expectation.weight.copy_(torch.arange(bin_count).view(1, -1, 1, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)

        middle = self.merges[0](torch.cat([nn.functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.merges[1](torch.cat([nn.functional.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.merges[2](torch.cat([self.downs[0](fine), middle], 1))
        coarse = self.merges[3](torch.cat([self.downs[1](middle), coarse], 1))

        predictions = []
        for level, features in enumerate((fine, middle, coarse)):
            box_head = self.heads[2 * level]
            class_head = self.heads[2 * level + 1]
            predictions.append(torch.cat([box_head(features), class_head(features)], 1).flatten(2))
        box_logits, class_logits = torch.cat(predictions, 2).split([4 * self.bin_count, self.class_count], 1)
        bin_probabilities = box_logits.view(len(x), 4, self.bin_count, -1).transpose(2, 1).softmax(1)
        boxes = self.expectation(bin_probabilities).view(len(x), 4, -1)
        return torch.cat([boxes, class_logits.sigmoid()], 1)
