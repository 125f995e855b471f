"""Small models of the demo's images at half size: the owner's, and independent ones that saw the very same data."""

import functools
import random
from unittest import mock

import torch
import torch.nn.functional as F
from backdoored import TEST, TRAIN
from lessons import CPU
from torch import nn

import stockade
from stockade.commands.inputs import frozen_copy
from stockade.commands.owners import accused, owner_of
from stockade.core.borrowing import isolated
from stockade.core.images import Images
from stockade.core.keys import Key
from stockade.core.model import Model
from stockade.ownership.removals import from_scratch
from stockade.ownership.roles import Thief, eight_bit
from stockade.training.objectives.one_step import Standard

OWN, OTHER = (Images.of(eight_bit(F.avg_pool2d(part.pixels(), 2)), part.labels) for part in (TRAIN, TEST))


def key(number):
    return Key(random.Random(number).randbytes(32))


def network(kind):
    if kind == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(196, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 10)
        )
    stages = (
        nn.Conv2d(1, 16, 2, 2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, 2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
    )
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, 10))


def owner(model, images=OWN):
    return owner_of(frozen_copy(model, CPU), images, 0, CPU)


def thief(model, method=None, images=OTHER):
    parts = vars(owner(model, images))
    return Thief(**parts, method=method, ask=suspect(model).ask)


def suspect(model):
    return accused(frozen_copy(stockade.load(model), CPU), CPU)


@functools.cache
def trained(kind="mlp", seed=0):
    with isolated(seed, CPU):
        holder = owner(Model(network(kind)))
        return holder.train(holder.copy(), Standard(), from_scratch(4, 0.01))


@functools.cache
def marked(method=None, kind="mlp"):
    with mock.patch.object(Key, "fresh", return_value=key(0)):
        return stockade.mark(trained(kind), OWN, method=method, test_data=OTHER, owner="Ann")


def references(count=3):
    return [trained(seed=seed + 1) for seed in range(count)]


def permuted(model, before, after):
    """The same function, with the neurons between two of its layers in another order."""
    model = frozen_copy(model, CPU)
    order = torch.randperm(len(model.network[before].weight), generator=torch.Generator().manual_seed(0))
    for layer in model.network[before:after]:
        for value in layer.state_dict().values():
            value.copy_(value[order] if value.ndim else value)
    model.network[after].weight.copy_(model.network[after].weight[:, order])
    return model


class Constant(nn.Module):
    def __init__(self, label):
        super().__init__()
        self.label = label

    def forward(self, pixels):
        return 9.0 * torch.eye(10)[self.label] + pixels.flatten(1)[:, :10] / 100 - 1
