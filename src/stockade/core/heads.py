"""Giving a network a new last layer, for another number of classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stockade.core.borrowing import evaluating
from stockade.core.errors import require
from stockade.core.features import rewriting
from stockade.core.model import Model


def find_heads(model: Model, probe: Tensor) -> list[str]:
    """The last learned layer to run, and the other heads: beside it, or run only in training."""
    layers = {layer: name for name, layer in model.network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    order: list[nn.Linear | nn.Conv2d] = []
    with evaluating(model), torch.no_grad(), rewriting({one: lambda _, one=one: order.append(one) for one in layers}):
        outputs = model(probe.clone())[0].numel()
    require(
        order and len(order[-1].weight) == outputs and layers[order[-1]],
        "The data has other classes than the model, whose last layer could not be found. Give it a new head yourself.",
    )
    heads = [order.pop()]
    while order and len(order[-1].weight) == outputs != heads[-1].weight.shape[1]:  # beside it, and not before it
        heads.append(order.pop())
    idle = [layer for layer in layers if layer not in (*order, *heads) and len(layer.weight) == outputs]
    return [layers[layer] for layer in (*heads, *idle)]


def resize_heads(network: nn.Module, names: Sequence[str], classes: int) -> None:
    """Fresh weights for the named layers, drawn from torch's global generator."""
    layers = dict(network.named_modules())
    for name in names:
        head = layers.get(name)
        require(isinstance(head, nn.Linear | nn.Conv2d), f"The network has no head {name!r}. Name the right --model.")
        assert isinstance(head, nn.Linear | nn.Conv2d)
        head.weight = nn.Parameter(head.weight.new_empty(classes, *head.weight.shape[1:]))
        if head.bias is not None:
            head.bias = nn.Parameter(head.bias.new_empty(classes))
        setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", classes)
        head.reset_parameters()
