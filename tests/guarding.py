"""Small settings for testing guards."""

import functools

import torch
from lessons import CPU, shaded_images

import stockade
from stockade.core.guarded import Bare, Context, State
from stockade.core.model import Model

DATA = shaded_images(480)


def context_of(model=None, state=None, **details):
    model = model and Model(model)
    return Context(Bare(model, model, 64), state or State(), CPU, **details)


def image(rows):
    return torch.tensor(rows, dtype=torch.float32)[None, None]


@functools.cache
def victim():
    """It gets all of DATA right, and none under attack at Linf 0.15."""
    return stockade.train("small-cnn-8", DATA, epochs=4, batch_size=32, schedule="triangle").model
