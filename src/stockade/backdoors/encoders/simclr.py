"""Contrastive pretraining."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.backdoors.encoders.views import views
from stockade.core.borrowing import evaluating
from stockade.core.errors import require, require_positive
from stockade.core.model import Edit, Model
from stockade.training.batch import Batch
from stockade.training.recipe import Recipe


def contrastive_loss(projected: Tensor, temperature: float) -> Tensor:
    """The rows are the first views of all the images, then the second views."""
    with torch.autocast(projected.device.type, enabled=False):
        unit = F.normalize(projected.float())
        similarities = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
        return F.cross_entropy(similarities, torch.arange(len(unit), device=unit.device).roll(len(unit) // 2))


class Projection(Edit):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers, self.record = layers, {}

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        return self.layers(run(inputs)).float()


@dataclass(frozen=True, kw_only=True)
class SimClr:
    """Pretrain an encoder without labels: two random views of an image must find each other among the batch's.

    The loss is taken after a small projection head, which is then discarded. Chen, Kornblith, Norouzi and Hinton 2020.
    """

    temperature: float = 0.5
    smallest: float = 0.2  # the share of an image that a view may be cropped to; the paper's is 0.08
    hidden: int = 512  # the head's two widths
    outputs: int = 128
    norms: ClassVar[tuple[str, ...]] = ()
    recipe: ClassVar = Recipe(
        batch_size=256, optimiser="adam", rate=3e-3, schedule="triangle", peak=0.05, weight_decay=1e-6, augment=False
    )

    def __post_init__(self) -> None:
        require_positive(self, "temperature", "hidden", "outputs")
        require(0 < self.smallest <= 1, f"simclr: smallest is a share above 0 and up to 1, not {self.smallest}.")

    @contextmanager
    def projecting(self, encoder: Model, probe: Tensor) -> Iterator[None]:
        """Train the encoder in here, where it has a new head."""
        with evaluating(encoder), torch.no_grad():
            width = encoder(probe).shape[1]
        layers = nn.Linear(width, self.hidden, bias=False), nn.BatchNorm1d(self.hidden), nn.ReLU()
        head = Projection(nn.Sequential(*layers, nn.Linear(self.hidden, self.outputs)))
        encoder.edits.append(head.to(probe.device).train(encoder.training))
        try:
            yield
        finally:
            del encoder.edits[-1]

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return views(batch.clean.repeat(2, 1, 1, 1), self.smallest)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return contrastive_loss(model(crafted), self.temperature)
