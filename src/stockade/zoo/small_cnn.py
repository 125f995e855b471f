"""A plain network that is cheap enough to train adversarially on a CPU."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

LARGEST_GRID = 5  # the side of the feature map that the head reads


class SmallCNN(nn.Module):
    """Stages of two convolutions, the first of which halves the image, until at most a 5 x 5 grid is left.

    No layer works at full resolution, where most of a small network's time would go. The head reads the whole
    grid, which learns in fewer steps than its average does. The `smooth` form has SiLU for ReLU, and centres its input.
    """

    def __init__(self, channels: int, size: tuple[int, int], classes: int, width: int, smooth: bool = False) -> None:
        super().__init__()
        self.smooth, activation = smooth, nn.SiLU if smooth else nn.ReLU
        layers: list[nn.Module] = []
        grid, stage = list(size), 0
        while stage < 2 or max(grid) > LARGEST_GRID:
            outputs = width * 2 ** min(stage, 2)
            for stride in (2, 1):
                layers += [
                    nn.Conv2d(channels, outputs, 3, stride, 1, bias=False),
                    nn.BatchNorm2d(outputs),
                    activation(),
                ]
                channels = outputs
            grid, stage = [math.ceil(side / 2) for side in grid], stage + 1
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(channels * math.prod(grid), classes)

    def forward(self, images: Tensor) -> Tensor:
        images = (images - 0.5) * 4 if self.smooth else images
        return self.head(self.features(images).flatten(1))


def size_fitting(state: Mapping[str, Tensor]) -> tuple[int, int]:
    """One of the image sizes that give a SmallCNN the layers in `state`."""
    kernels = [value for value in state.values() if value.ndim == 4]
    cells = max(1, state["head.weight"].shape[1] // max(len(kernel) for kernel in kernels))
    rows = max(rows for rows in range(1, LARGEST_GRID + 1) if cells % rows == 0)
    scale = 2 ** (len(kernels) // 2)
    return rows * scale, cells // rows * scale
