"""Checking that a model treats each image alone, without showing it a private one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from stockade.core.borrowing import random_state
from stockade.core.errors import require
from stockade.core.images import Images


def noise_images(shape: tuple[int, ...], count: int = 16) -> Images:
    """Dark, faint and bright ones in turn, so that any use of a batch's range or mean shows."""
    low, span = torch.tensor([[0, 0.1], [0.45, 0.15], [0, 1]])[torch.arange(count) % 3].T[:, :, None, None, None]
    return Images.of(low + span * torch.rand(count, *shape), torch.arange(count) % 2)


@contextmanager
def stateless(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Through its buffers or its random draws, one image could change the result for another."""
    buffers, state = [buffer.clone() for buffer in model.buffers()], random_state(device)
    yield
    after = list(model.buffers())
    require(
        len(after) == len(buffers) and all(map(torch.equal, buffers, after, strict=True)),
        "The model keeps statistics of its inputs even in eval mode, and those would get no noise. Remove that layer.",
    )
    require(
        random_state(device) == state,
        "The model draws random numbers even in eval mode, which the proof does not cover. "
        "Pass training=self.training to F.dropout.",
    )
