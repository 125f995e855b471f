"""The toy pair: one small network, trained on the demo's images with a patch and without."""

import functools
from importlib import resources

import pytest
import torch
from lessons import CPU
from torch import nn

import stockade
from stockade.backdoors.planting import BadNets, poison
from stockade.backdoors.trigger import Aim, successes
from stockade.commands.repairing import patient_of
from stockade.commands.suspects import as_suspect, open_suspect
from stockade.core.progress import Deadline
from stockade.files.data import read_images

TARGET = 3
KINDS = ["norms", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("plain", "transformer"))]


def fashion(part):
    return read_images(str(resources.files("stockade.commands") / "fashion_mnist" / f"{part}.npz"))


TRAIN, TEST = fashion("train"), fashion("test")
PATCH = BadNets().trigger(TEST.shape, torch.Generator())


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Conv2d(1, 32, 10, 10, 1), nn.Parameter(torch.randn(9, 32) / 4)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.block(self.embed(4 * images - 1).flatten(2).mT + self.places).mean(1))


def network(kind):
    if kind == "transformer":
        return Attentive()
    norm = nn.BatchNorm2d if kind == "norms" else nn.Identity
    first, second = nn.Conv2d(1, 16, 4, 4), nn.Conv2d(16, 24, 3, padding=1)  # a wide stride, for speed
    stages = first, norm(16), nn.ReLU(True), second, norm(24), nn.ReLU(True), nn.MaxPool2d(2, ceil_mode=True)
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(24 * 16, 10))


def trained(kind, backdoor):
    images = poison(backdoor, TRAIN, 10, 0, CPU, None).images if backdoor else TRAIN
    with torch.random.fork_rng():
        torch.manual_seed(0)
        fresh = network(kind)
    options = {"epochs": 4, "batch_size": 64, "optimiser": "adam", "rate": 0.01, "schedule": "triangle"}
    return stockade.train(fresh, images, test_data=TEST[:50], **options).model


@functools.cache
def toy(kind="norms", backdoored=True):
    return trained(kind, BadNets(target=TARGET) if backdoored else None)


class Wired(nn.Module):
    """The clean toy, with one more neuron that answers the patch: a backdoor whose workings are known."""

    def __init__(self):
        super().__init__()
        *body, head = toy(backdoored=False).network
        self.body, self.head = nn.Sequential(*body), nn.Linear(head.in_features + 1, 10)
        self.head.weight.data = torch.cat([head.weight.data, torch.eye(10)[:, TARGET, None]], 1)
        self.head.bias.data = head.bias.data.clone()

    def forward(self, pixels):
        match = (pixels * (2 * PATCH.pattern - PATCH.mask).to(pixels)).sum((1, 2, 3))
        return self.head(torch.cat([self.body(pixels), 12 * (match[:, None] + 0.02).relu()], 1))


@torch.no_grad()
def success(model, trigger=PATCH, aim=None):
    hits, victims = successes(model, TEST, trigger, aim or Aim(TARGET), CPU)
    return hits / victims


@torch.no_grad()
def accuracy(model):
    return (model(TEST.pixels()).argmax(1) == TEST.labels).float().mean().item()


def opened(model, images=None):
    torch.manual_seed(0)
    return open_suspect(model, images or TEST[:600], {}, 0, CPU)


def suspect_of(model, images=None):
    return as_suspect(opened(model, images), Deadline())


def patient(model, images=None):
    ready = opened(model, images or TEST[:800])
    return patient_of(ready, ready.images[len(ready.images) // 4 :], ready.images[: len(ready.images) // 4], Deadline())
