"""Small settings for testing the training loop and its methods."""

from dataclasses import replace

import torch
from toys import linear

from stockade import Linf
from stockade.core.images import Images
from stockade.core.noise import Noise
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.learner import Learner
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe

CPU = torch.device("cpu")
WORST = torch.tensor([[[[0.4, 0.6]]]])


def batch_of(pixels, labels, threat, seed=0, **details):
    rows = torch.arange(len(pixels))
    return Batch(pixels, labels, threat, Noise.seeded(seed, rows), positions=rows, population=len(rows), **details)


def toy(eps=0.1, copies=1, **details):
    """Its margin is 0.4, with a loss of 0.513015. At WORST they are 0.1 and 0.644397. The boundary is 0.1333 away."""
    pixels, labels = torch.full((copies, 1, 1, 2), 0.5), torch.ones(copies, dtype=torch.long)
    return linear([[0, 0], [1, -2]], [0, 0.9]).train(), batch_of(pixels, labels, Linf(eps), **details)


def loss_of(objective, model, batch):
    return objective.score(model, batch, objective.craft(model, batch)).item()


def noise_images(count=33, classes=5, shape=(3, 8, 8)):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, *shape, generator=generator), torch.arange(count) % classes


def shaded_images(count=240, classes=3):
    """Each class brightens one channel, so that a few steps learn it."""
    pixels, labels = noise_images(count, classes)
    return (pixels + torch.eye(3)[labels % 3].view(-1, 3, 1, 1) * 0.5) / 1.5, labels


def course_of(data, objective=None, *, rate=0.1, epochs=1, batch_size=128, **details):
    recipe = Recipe(epochs=epochs, rate=rate, batch_size=batch_size, drops=(), weight_decay=0, ramp=0)
    details = {"classes": max(int(data[1].max()) + 1, 2), "device": CPU, "recipe": recipe} | details
    return Course(images=Images.of(*data), objective=objective or Standard(), **details)


def learner_of(model, batch, objective=None, *addons, rate=1e-30):
    data = batch.clean.repeat(2, 1, 1, 1), batch.labels.repeat(2)
    return Learner(model.train(), course_of(data, objective, rate=rate, addons=addons, threat=batch.threat))


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(value, second[name]) for name, value in first.items())


def gradient_is_exact(objective, model, batch, crafted):
    """Whether the weights' gradient matches finite differences, which it does not if any part is detached."""
    model, batch = model.double(), replace(batch, clean=batch.clean.double())
    weight = next(model.parameters())
    (gradient,) = torch.autograd.grad(objective.score(model, batch, crafted.double()), weight)
    losses = []
    for change in (1e-6, -2e-6):
        weight.data.view(-1)[-1] += change
        losses.append(objective.score(model, batch, crafted.double()).item())
    return abs((losses[0] - losses[1]) / 2e-6 - gradient.view(-1)[-1]) < 1e-6
