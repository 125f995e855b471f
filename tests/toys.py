"""Tiny models whose answers are known exactly."""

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
            nn.BatchNorm2d(8, momentum=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(8, 8, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.BatchNorm1d(32, momentum=1),
            nn.Linear(32, classes),
        )
        network(torch.rand(64, channels, 8, 8))
    return network.eval()


def labelled_by(model, count=32, shape=(3, 8, 8), seed=0):
    """Random 8-bit images, labelled with the model's own predictions."""
    pixels = torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(seed)) / 255
    with torch.no_grad():
        return pixels, model(pixels).argmax(1)
