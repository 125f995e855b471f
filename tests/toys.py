"""Tiny models whose answers are known exactly."""

import pytest
import torch
from torch import nn

from stockade.core.problem import Problem

CENTRE = torch.full((1, 1, 2, 2), 0.5)


def linear(weights, bias):
    weights = torch.as_tensor(weights, dtype=torch.float32)
    layer = nn.Linear(weights.shape[1], weights.shape[0])
    layer.load_state_dict({"weight": weights, "bias": torch.as_tensor(bias, dtype=torch.float32)})
    return nn.Sequential(nn.Flatten(), layer).eval()


def model_a():
    """At CENTRE it says class 0. The boundary is 1/14 away in Linf, 0.1 in L2 and 0.125 in L1."""
    return linear([[3, -4, 0, 0], [0, 0, 0, 0]], [1, 0])


def model_b():
    """At CENTRE it says class 0. Class 1 is the runner-up but 0.4 away; class 2 is 0.1 away."""
    return linear([[0, 0, 0, 0], [0.5, 0, 0, 0], [0, 6, 0, 0], [0, 0, 0, 0]], [1, 0.55, -2.6, -1])


def at_centre(threat, target=None):
    return Problem.of(CENTRE, torch.tensor([0]), threat, None if target is None else torch.tensor([target]))


def small_cnn(channels=3, classes=5, seed=0):
    """An untrained network, for any image size, whose prediction varies between random images."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = nn.Sequential(
            nn.Conv2d(channels, 8, 3, padding=1),
            nn.BatchNorm2d(8, momentum=1.0),
            nn.ReLU(inplace=True),
            nn.Conv2d(8, 8, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.BatchNorm1d(32, momentum=1.0),
            nn.Linear(32, classes),
        )
        network(torch.rand(64, channels, 8, 8))
    return network.eval()


def labelled_by(model, count=32, shape=(3, 8, 8), seed=0):
    """Random 8-bit images, labelled with the model's own predictions."""
    pixels = torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(seed)) / 255
    with torch.no_grad():
        return pixels, model(pixels).argmax(1)


class Calls(nn.Module):
    """`function(network, pixels)` as a model."""

    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, pixels):
        return self.function(self.network, pixels)


def linear_task(classes=10, count=96, shape=(3, 6, 5), seed=0):
    """A random linear model, and 8-bit images that it gets right, a fifth of their pixels at 0 or 1."""
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(classes, shape[0] * shape[1] * shape[2], generator=generator)
    model = linear(weights, -weights.sum(1) / 2)
    pixels = torch.randint(-32, 288, (count, *shape), generator=generator).clamp(0, 255) / 255
    with torch.no_grad():
        return model, pixels, model(pixels).argmax(1)


def exact_margins(model, pixels, labels, threat):
    """For a linear model, the most by which any wrong class can lead within the budget. Below 0 is robust."""
    weights, bias = model[1].weight.detach().double(), model[1].bias.detach().double()
    clean = pixels.flatten(1).double()[:, None]
    slopes = weights - weights[labels][:, None]
    room, steep = torch.where(slopes > 0, 1 - clean, clean), slopes.abs()
    if threat.norm == "linf":
        moves = room.clamp_max(threat.eps)
    elif threat.norm == "l1":  # the steepest pixels first, each as far as it can go
        steep, order = steep.sort(descending=True)
        room = room.gather(2, order)
        moves = torch.minimum(room, (threat.eps - room.cumsum(2) + room).clamp_min(0))
    else:  # moves proportional to the slopes until they hit the range, with the factor found by bisection
        low, high = torch.zeros_like(steep[..., :1]), torch.full_like(steep[..., :1], 1e3)
        for _ in range(60):
            middle = (low + high) / 2
            moves = torch.minimum(room, middle * steep)
            fits = moves.norm(dim=2, keepdim=True) <= threat.eps
            low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
    margins = (slopes * clean).sum(2) + bias - bias[labels][:, None] + (steep * moves).sum(2)
    return margins.scatter(1, labels[:, None], -torch.inf).amax(1)


def exactly_robust(model, pixels, labels, threat):
    return int((exact_margins(model, pixels, labels, threat) < 0).sum())


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch 2.16 has no TorchScript")
