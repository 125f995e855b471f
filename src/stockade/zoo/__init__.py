"""Built-in architectures, for any channel count, image size and class count.

Saved weights depend on the layers and their names, so a released architecture never changes.
"""

import re

from torch import nn

from stockade.core.errors import InputError, require
from stockade.zoo.resnets import CifarResNet, PreActResNet
from stockade.zoo.small_cnn import SmallCNN

NAMES = (
    "small-cnn",
    "small-cnn-48",
    "resnet20",
    "resnet32",
    "resnet44",
    "resnet56",
    "resnet110",
    "preact-resnet18",
    "wrn-16-4",
    "wrn-28-10",
)
"""Every fixed name, with examples of the families `small-cnn-WIDTH` and `wrn-DEPTH-WIDTH`."""

_SMALL_CNN = re.compile(r"small-cnn(?:-([0-9]{1,6}))?")
_WIDE_RESNET = re.compile(r"wrn-([0-9]{1,6})-([0-9]{1,6})")


def knows(name: str) -> bool:
    return name in NAMES or bool(_SMALL_CNN.fullmatch(name) or _WIDE_RESNET.fullmatch(name))


def build(name: str, *, channels: int, size: tuple[int, int], classes: int) -> nn.Module:
    """A network with fresh weights, drawn from torch's global generator. `size` is height and width."""
    require(min(channels, *size, classes) > 0, "The channel count, image size and class count must be 1 or more.")
    if match := _SMALL_CNN.fullmatch(name):
        width = int(match[1] or 16)
        require(4 <= width <= 512, f"{name}: the width must lie between 4 and 512, as in small-cnn-48.")
        return SmallCNN(channels, size, classes, width)
    if match := _WIDE_RESNET.fullmatch(name):
        depth, width = int(match[1]), int(match[2])
        require(depth in range(10, 107, 6), f"{name}: the depth must be one of 10, 16, 22, ..., 106, as in wrn-28-10.")
        require(1 <= width <= 20, f"{name}: the width must lie between 1 and 20, as in wrn-28-10.")
        return PreActResNet(channels, classes, 16, (16 * width, 32 * width, 64 * width), blocks=(depth - 4) // 6)
    if name == "preact-resnet18":
        return PreActResNet(channels, classes, 64, (64, 128, 256, 512), blocks=2)
    if name in NAMES:
        return CifarResNet(channels, classes, blocks=(int(name.removeprefix("resnet")) - 2) // 6)
    raise InputError(f"{name!r} is not a built-in architecture. Choose from: {', '.join(NAMES)}.")
