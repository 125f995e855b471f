"""A factor for each channel of a network, and removing the channels that a repair condemns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stockade.backdoors.patient import Patient
from stockade.core.errors import require
from stockade.core.model import Model
from stockade.core.threats import per_image

NORMS = nn.BatchNorm1d, nn.BatchNorm2d
LEARNED = nn.Conv2d, nn.Linear


def gated_layers(patient: Patient) -> dict[str, Any]:
    """The batch norms or, without any, the convolutions and hidden linear layers."""
    own = (site for site in patient.sites if "weight" in dict(site.layer.named_parameters()))
    layers = {site.name: site.layer for site in own}
    norms: dict[str, Any] = {name: layer for name, layer in layers.items() if isinstance(layer, NORMS)}
    chosen = norms or dict([(name, layer) for name, layer in layers.items() if isinstance(layer, LEARNED)][:-1])
    require(chosen, "The model has no convolution or hidden layer whose channels could be pruned. Use another repair.")
    return chosen


class Gated(nn.Module):
    """The model with frozen weights, each channel of which is multiplied by its gate. Only the gates learn."""

    def __init__(self, model: Model, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model.requires_grad_(False), names
        weights = [model.get_parameter(f"{name}.weight") for name in names]
        self.widths = [len(weight) for weight in weights]
        self.gates = nn.Parameter(weights[0].new_ones(sum(self.widths)))

    def by_layer(self, values: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, values.split(self.widths), strict=True))

    def forward(self, pixels: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` has a row that is added to the gates, and one that is added to the biases' factor of 1."""
        factors = {"weight": self.gates} if noise is None else {"weight": self.gates + noise[0], "bias": 1 + noise[1]}
        changed = {}
        for part, values in factors.items():
            for name, factor in self.by_layer(values).items():
                if (weight := getattr(self.model.get_submodule(name), part)) is not None:
                    changed[f"{name}.{part}"] = weight * per_image(factor, weight)
        return torch.func.functional_call(self.model, changed, pixels, tie_weights=False)


@torch.no_grad()
def pruned(patient: Patient, condemned: Mapping[str, Tensor], parts: tuple[str, ...] = ("weight",)) -> Model:
    """The original model, with zeros for each layer's condemned channels."""
    model = patient.copy()
    for name, channels in condemned.items():
        for part in parts:
            if (weight := getattr(model.get_submodule(name), part)) is not None:
                weight[channels] = 0
    return model
