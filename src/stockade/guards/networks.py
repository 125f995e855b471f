"""The small networks that guards bring with them. Saved guards depend on these layers, so they never change."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def convolutions(
    widths: Sequence[int], activation: Callable[[], nn.Module] = nn.ReLU, stride: int = 1
) -> nn.Sequential:
    """3 x 3 convolutions from each width to the next, with the activation between them."""
    pairs = ((nn.Conv2d(inputs, outputs, 3, stride, 1), activation()) for inputs, outputs in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain.from_iterable(pairs))[:-1]


def verdict(channels: int, widths: Sequence[int], stride: int = 2) -> nn.Sequential:
    """From an image or a feature map of any size to one number."""
    layers = *convolutions((channels, widths[0])), nn.ReLU(), *convolutions(widths, stride=stride), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def perceptron(inputs: int, hidden: int = 128) -> nn.Sequential:
    """From a vector, which it standardises, to one number."""
    layers = nn.BatchNorm1d(inputs, affine=False), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 1)
    return nn.Sequential(nn.Flatten(), *layers)


class WithDetail(nn.Module):
    """The pixels, and beside them their finest detail, enlarged. A short run would not find faint noise by itself."""

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.contiguous(memory_format=torch.channels_last)  # which the layers after it then keep
        return torch.cat([pixels - 0.5, 32 * (pixels - F.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False))], 1)


class Autoencoder(nn.Module):
    """Down through `widths`, halving the image each time if `stride` is 2, and up again to pixels in [0, 1]."""

    def __init__(self, channels: int, widths: Sequence[int], stride: int) -> None:
        super().__init__()
        self.encoder = convolutions((channels, *widths), nn.LeakyReLU, stride)
        self.decoder = nn.Sequential()
        for inputs, outputs in itertools.pairwise((*widths[::-1], channels)):
            self.decoder.extend([nn.LeakyReLU(), nn.ConvTranspose2d(inputs, outputs, 2 + stride, stride, 1)])

    def encode(self, pixels: Tensor) -> Tensor:
        return self.encoder(4 * pixels - 2)

    def decode(self, code: Tensor, size: Sequence[int]) -> Tensor:
        return self.decoder(code)[..., : size[0], : size[1]].sigmoid()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.decode(self.encode(pixels), pixels.shape[2:])


class NoiseRemover(nn.Module):
    """A U-Net that predicts the noise, and takes it away. Untrained, it changes nothing."""

    def __init__(self, channels: int, widths: Sequence[int] = (16, 32, 64)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())

        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([block(channels, widths[0]), *(block(fine, coarse, 2) for fine, coarse in pairs)])
        self.up = nn.ModuleList(block(fine + coarse, fine) for fine, coarse in reversed(pairs))
        self.noise = nn.Conv2d(widths[0], channels, 1)
        for weight in self.noise.parameters():
            nn.init.zeros_(weight)

    def forward(self, pixels: Tensor) -> Tensor:
        features, skips = pixels, []
        for block in self.down:
            skips.append(features := block(features))
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            features = block(torch.cat([F.interpolate(features, skip.shape[2:], mode="bilinear"), skip], 1))
        return (pixels - self.noise(features) / 16).clamp(0, 1)  # attacks are small, and so should its steps be
