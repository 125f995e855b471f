"""Built-in architectures, for any channel count, image size and class count.

Saved weights depend on the layers and their names, so a released architecture never changes.
"""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from stockade.core.errors import InputError, require
from stockade.zoo.plain import SCATTERED, Perceptron, ScatterNet
from stockade.zoo.resnets import CifarResNet, PreActResNet
from stockade.zoo.small_cnn import SmallCNN, size_fitting

NAMES = (
    "small-cnn",
    "small-cnn-48",
    "silu-cnn",
    "resnet8",
    "resnet14",
    "resnet20",
    "resnet32",
    "resnet44",
    "resnet56",
    "resnet110",
    "preact-resnet18",
    "wrn-16-4",
    "wrn-28-10",
    "linear",
    "mlp",
    "scatter-net",
)
"""Every fixed name, with examples of the families `small-cnn-WIDTH`, `silu-cnn-WIDTH` and `wrn-DEPTH-WIDTH`."""

_SMALL_CNN = re.compile(r"(small|silu)-cnn(?:-([0-9]{1,6}))?")
_WIDE_RESNET = re.compile(r"wrn-([0-9]{1,6})-([0-9]{1,6})")


def knows(name: str) -> bool:
    return name in NAMES or bool(_SMALL_CNN.fullmatch(name) or _WIDE_RESNET.fullmatch(name))


def build(name: str, *, channels: int, size: tuple[int, int], classes: int) -> nn.Module:
    """A network with fresh weights, drawn from torch's global generator. `size` is height and width."""
    require(min(channels, *size, classes) > 0, "The channel count, image size and class count must be 1 or more.")
    if match := _SMALL_CNN.fullmatch(name):
        width = int(match[2] or 16)
        require(4 <= width <= 512, f"{name}: the width must lie between 4 and 512, as in small-cnn-48.")
        return SmallCNN(channels, size, classes, width, smooth=match[1] == "silu")
    if match := _WIDE_RESNET.fullmatch(name):
        depth, width = int(match[1]), int(match[2])
        require(depth in range(10, 107, 6), f"{name}: the depth must be one of 10, 16, 22, ..., 106, as in wrn-28-10.")
        require(1 <= width <= 20, f"{name}: the width must lie between 1 and 20, as in wrn-28-10.")
        return PreActResNet(channels, classes, 16, (16 * width, 32 * width, 64 * width), blocks=(depth - 4) // 6)
    if name == "preact-resnet18":
        return PreActResNet(channels, classes, 64, (64, 128, 256, 512), blocks=2)
    if name == "scatter-net":
        return ScatterNet(channels, classes)
    if name in ("linear", "mlp"):
        return Perceptron(channels * size[0] * size[1], classes, hidden=128 * (name == "mlp"))
    if name in NAMES:
        return CifarResNet(channels, classes, blocks=(int(name.removeprefix("resnet")) - 2) // 6)
    raise InputError(f"{name!r} is not a built-in architecture. Choose from: {', '.join(NAMES)}.")


def build_fitting(name: str, state: Mapping[str, Tensor]) -> nn.Module:
    """A fresh network with the channels, size and classes that `state` was made for, as far as it tells."""
    stem = next((state[key] for key in ("features.0.weight", "stem.0.weight", "stem.weight") if key in state), None)
    head = state.get("head.weight")
    if name in ("linear", "mlp", "scatter-net") and head is not None and head.ndim == 2:
        inputs = state.get("hidden.0.weight", head).shape[-1] // (SCATTERED if name == "scatter-net" else 1)
        return build(name, channels=max(inputs, 1), size=(1, 1), classes=len(head))
    if stem is None or head is None or (stem.ndim, head.ndim) != (4, 2):
        raise InputError(
            f"These are not weights of stockade's built-in {name}. If other code trained them, name the class that "
            "it used, as in --model nets.py:MyNetwork."
        )
    size = size_fitting(state) if "features.0.weight" in state else (32, 32)  # the residual networks take any
    return build(name, channels=stem.shape[1], size=size, classes=len(head))
