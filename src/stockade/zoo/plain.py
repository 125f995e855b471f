"""Networks without learned convolutions, for private and for federated training."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ANGLES, _GRID, _LARGEST = 8, 7, 32
SCATTERED = (1 + 2 * _ANGLES + _ANGLES**2) * _GRID**2  # features for each channel


class Perceptron(nn.Module):
    """With one hidden layer, or with none."""

    def __init__(self, inputs: int, classes: int, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU()) if hidden else nn.Identity()
        self.head = nn.Linear(hidden or inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.hidden(images.flatten(1)))


class ScatterNet(nn.Module):
    """A linear head on fixed wavelet features: Bruna and Mallat's (2013) scattering, to depth two.

    With so little to learn, privacy's noise costs little (Tramer and Boneh 2021). It sees at most 32 x 32 pixels.
    """

    fine: Tensor
    coarse: Tensor

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("fine", _wavelets(1, 3), persistent=False)
        self.register_buffer("coarse", _wavelets(2, 5), persistent=False)
        self.head = nn.Linear(channels * SCATTERED, classes)
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor) -> Tensor:
        size = [min(side, _LARGEST) for side in images.shape[2:]]
        planes = F.adaptive_avg_pool2d(images, (size[0], size[1])).flatten(0, 1)[:, None]
        first = torch.cat([planes, _moduli(planes, self.fine, 1)], 1)
        second = _moduli(first.flatten(0, 1)[:, None], self.coarse, 2)
        maps = [_smoothed(one).reshape(len(images), -1, _GRID, _GRID) for one in (first, second)]
        features = torch.cat(maps, 1)
        return self.head(F.group_norm(features, features.shape[1] // 3, eps=1e-6).flatten(1))


def _wavelets(scale: int, reach: int) -> Tensor:
    """Morlet filters at each angle: all the real parts, then all the imaginary ones."""
    steps, angles = torch.arange(-reach, reach + 1) / scale, torch.arange(_ANGLES).view(-1, 1, 1) * math.pi / _ANGLES
    along = steps[:, None] * angles.cos() + steps * angles.sin()
    across = steps * angles.cos() - steps[:, None] * angles.sin()
    window = torch.exp(-(along.square() + across.square() / 4) / (2 * 0.8**2))
    window = window / window.sum((1, 2), keepdim=True)
    waves = torch.stack([torch.cos(0.75 * math.pi * along), torch.sin(0.75 * math.pi * along)])
    return (window * (waves - (window * waves).sum((2, 3), keepdim=True))).flatten(0, 1)[:, None]


def _moduli(planes: Tensor, wavelets: Tensor, stride: int) -> Tensor:
    padded = F.pad(planes, (wavelets.shape[3] // 2,) * 4, mode="replicate")
    real, imaginary = F.conv2d(padded, wavelets, stride=stride).square().chunk(2, 1)
    return (real + imaginary + 1e-12).sqrt()


def _smoothed(maps: Tensor) -> Tensor:
    """Gaussian means around the points of the grid."""

    def weights(side: int) -> Tensor:
        places = (torch.arange(side, device=maps.device) + 0.5) * _GRID / side - 0.5
        distances = places - torch.arange(_GRID, device=maps.device)[:, None]
        return (-distances.square() / (2 * 0.4**2)).softmax(1).to(maps.dtype)

    return weights(maps.shape[2]) @ (maps @ weights(maps.shape[3]).T)
