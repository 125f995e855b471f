"""The last hidden layer, which is the input of the head."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from stockade.core.images import Images
from stockade.core.keys import Key
from stockade.ownership.roles import Owner, labels_of


@contextmanager
def inputs_of(head: nn.Module) -> Iterator[list[Tensor]]:
    """The last hidden layer, for each pass made inside."""
    hidden: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0].float())):
        yield hidden


@torch.no_grad()
def last_hidden(model: nn.Module, head: str, images: Images, device: torch.device) -> Tensor:
    """The model must be in eval mode."""
    with inputs_of(model.get_submodule(head)) as hidden:
        for chunk in images.chunks(2**18):
            model(chunk.pixels(device))
    return torch.cat(hidden)


def class_centres(owner: Owner, head: str, key: Key) -> Tensor:
    """The mean last hidden layer of each class. One without images gets the mean of all."""
    images = owner.sample(key, max(2000, 20 * owner.classes))
    hidden, labels = last_hidden(owner.model, head, images, owner.device), labels_of(images).to(owner.device)
    sums = hidden.new_zeros(owner.classes, hidden.shape[1]).index_add(0, labels, hidden)
    sizes = labels.bincount(minlength=owner.classes)[:, None]
    return torch.where(sizes > 0, sums / sizes.clamp_min(1), hidden.mean(0))
