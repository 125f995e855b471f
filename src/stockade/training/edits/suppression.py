"""Channel-wise activation suppressing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core.borrowing import evaluating
from stockade.core.errors import require_positive
from stockade.core.features import rewriting
from stockade.core.model import Edit, Model
from stockade.training.edits import Layout, feature_maps

_CLASSES = "*"  # the layout's entry for the class count; no layer has this name


@dataclass(frozen=True, kw_only=True)
class Cas:
    """Late feature maps get a linear head each, and their channels are scaled by its weights for the class.

    The class is the label in training, and otherwise the head's own answer. `beta` weighs the heads' cross-entropy,
    in the attack too. `layers` names other places, joined by +. Bai et al. 2021.
    """

    beta: float = 2.0
    layers: str | None = None

    def __post_init__(self) -> None:
        require_positive(self, "beta", or_zero=True)

    def survey(self, model: Model, probe: Tensor) -> Layout:
        maps = feature_maps(model, probe, "cas", self.layers)
        if self.layers is None:
            # A block and its last layer give the same tensor, so only one of them counts.
            maps = list({site.tensor: site for site in maps}.values())
            maps = ([site for site in maps if site.rectified] or maps)[-2:]
        with evaluating(model), torch.no_grad():
            return {site.name: site.shape[0] for site in maps} | {_CLASSES: model(probe.clone()).shape[1]}

    def build(self, network: nn.Module, layout: Layout) -> Edit:
        widths = {name: width for name, width in layout.items() if name != _CLASSES}
        return Suppression(widths, layout[_CLASSES], self.beta)


class Suppression(Edit):
    """Its logits carry `heads`: each head's weight in the loss, and its scores."""

    labels: Tensor | None = None
    reads_logits = True

    def __init__(self, widths: Layout, classes: int, beta: float) -> None:
        super().__init__()
        self.places, self.beta = list(widths), beta
        self.heads = nn.ModuleList(nn.Linear(width, classes) for width in widths.values())

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        heads: list[tuple[float, Tensor]] = []

        def suppress(head: Any, features: Tensor) -> Tensor:
            scores = head(features.mean((2, 3))).float()
            heads.append((self.beta / len(self.heads), scores))
            classes = scores.argmax(1)
            if self.training and self.labels is not None and len(classes) % len(self.labels) == 0:
                classes = self.labels.repeat(len(classes) // len(self.labels))
            return features * head.weight[classes][:, :, None, None].to(features.dtype)

        changes = {
            network.get_submodule(place): partial(suppress, head)
            for place, head in zip(self.places, self.heads, strict=True)
        }
        with rewriting(changes):
            logits = run(inputs)
        vars(logits)["heads"] = heads
        return logits

    def surrogates(self) -> list[Callable[[Tensor], Tensor]]:
        """The heads' choice of class decides the answer, and no gradient passes through that choice."""
        return [partial(_head_scores, number) for number in range(len(self.heads))]


def _head_scores(number: int, logits: Tensor) -> Tensor:
    return vars(logits)["heads"][number][1]
