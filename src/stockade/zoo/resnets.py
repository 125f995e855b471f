"""Residual networks for small images. They end in a global average, so one network takes any image size."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional as F


class CifarResNet(nn.Module):
    """He, Zhang, Ren and Sun (2016), "Deep Residual Learning for Image Recognition", in its CIFAR-10 form."""

    def __init__(self, channels: int, classes: int, blocks: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(_convolution(channels, 16), nn.BatchNorm2d(16), nn.ReLU())
        self.stages = _stages(Block, 16, (16, 32, 64), blocks)
        self.head = nn.Linear(64, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(images)).mean((2, 3)))


class PreActResNet(nn.Module):
    """He, Zhang, Ren and Sun (2016), "Identity Mappings in Deep Residual Networks".

    With three wide stages it is Zagoruyko and Komodakis (2016), "Wide Residual Networks".
    """

    def __init__(self, channels: int, classes: int, stem: int, widths: Sequence[int], blocks: int) -> None:
        super().__init__()
        self.stem = _convolution(channels, stem)
        self.stages = _stages(PreActBlock, stem, widths, blocks)
        self.finish = nn.Sequential(nn.BatchNorm2d(widths[-1]), nn.ReLU())
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.finish(self.stages(self.stem(images))).mean((2, 3)))


class Block(nn.Module):
    """Its shortcut has no weights: it subsamples, and fills new channels with zeros."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride, self.new_channels = stride, outputs - inputs
        self.residual = nn.Sequential(
            _convolution(inputs, outputs, stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            _convolution(outputs, outputs),
            nn.BatchNorm2d(outputs),
        )
        self.activate = nn.ReLU()

    def forward(self, features: Tensor) -> Tensor:
        shortcut = features
        if self.new_channels:
            # The same as a strided slice, whose gradient would not stay channels-last.
            shortcut = F.pad(F.avg_pool2d(features, 1, self.stride), (0, 0, 0, 0, 0, self.new_channels))
        return self.activate(self.residual(features) + shortcut)


class PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.residual = nn.Sequential(
            _convolution(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU(), _convolution(outputs, outputs)
        )
        self.project = None if inputs == outputs else _convolution(inputs, outputs, stride, kernel=1)

    def forward(self, features: Tensor) -> Tensor:
        active = self.activate(features)
        return self.residual(active) + (features if self.project is None else self.project(active))


def _stages(block: Callable[[int, int, int], nn.Module], inputs: int, widths: Sequence[int], blocks: int) -> nn.Module:
    """`blocks` blocks of each width. Every stage but the first begins by halving the image."""
    stages = nn.Sequential()
    for width in widths:
        first = block(inputs, width, 2 if len(stages) else 1)
        stages.append(nn.Sequential(first, *(block(width, width, 1) for _ in range(blocks - 1))))
        inputs = width
    return stages


def _convolution(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
