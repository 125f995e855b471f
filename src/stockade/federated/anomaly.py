"""Spectral anomaly detection, which despite its name is an autoencoder."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stockade.core.errors import require, require_positive
from stockade.core.images import Images
from stockade.federated.roles import Decision, Round, mean_of, median
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


class Autoencoder(nn.Module):
    def __init__(self, width: int, hidden: int, latent: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent))
        self.decode = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def forward(self, rows: Tensor) -> Tensor:
        """Each row's squared error. In training the code is drawn, and its KL divergence is added."""
        mean, log_variance = self.encode(rows).chunk(2, 1)
        if not self.training:
            return (self.decode(mean) - rows).square().sum(1)
        log_variance = log_variance.clamp(max=10)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return (self.decode(code) - rows).square().sum(1) + divergence


@dataclass(frozen=True, kw_only=True)
class SpectralAnomaly(Standard):
    """Drop the updates that a variational autoencoder of honest ones rebuilds badly. The server needs data of its own.

    rule=mean drops some clients in every round; rule=mad only those far above the median.
    It is a reconstruction from accounts of Li, Cheng, Wang, Liu and Chen 2020.
    """

    rule: Literal["mean", "mad"] = "mean"
    coordinates: int = 3000
    updates: int = 500  # honest ones, to learn from
    epochs: int = 50
    hidden: int = 500
    latent: int = 100

    def __post_init__(self) -> None:
        require_positive(self, "coordinates", "updates", "epochs", "hidden", "latent")

    def rehearse(self, updates: Iterable[Tensor], memory: dict[Any, Any]) -> None:
        first = next(updates := iter(updates))
        columns = torch.randperm(len(first))[: self.coordinates].to(first.device)
        rows = torch.stack([update[columns] for update in islice(chain([first], updates), self.updates)])
        require(len(rows) >= 10, f"spectral-anomaly needs at least 10 honest updates, and got {len(rows)}.")
        spread, mean = torch.std_mean(rows, 0)
        spread = spread.clamp_min(0.01 * spread.mean() + 1e-30)  # some weights never move
        network = Autoencoder(len(columns), self.hidden, self.latent).to(rows.device)
        recipe = Recipe(epochs=self.epochs, optimiser="adam", rate=1e-3, drops=(), weight_decay=0, augment=False)
        images = Images.of(((rows - mean) / spread)[:, :, None, None].cpu(), torch.zeros(len(rows), dtype=torch.long))
        seed = int(torch.randint(2**62, ()))
        fit(network, Course(images=images, classes=1, objective=self, recipe=recipe, device=rows.device, seed=seed))
        memory["errors"] = torch.no_grad()(lambda updates: network((updates[:, columns] - mean) / spread))

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return model(crafted.flatten(1)).mean()

    def aggregate(self, round: Round) -> Decision:
        errors = round.memory["errors"](round.updates).nan_to_num(torch.inf).double().nan_to_num(posinf=1e40).cpu()
        middle = median(errors)
        bar = errors.mean() if self.rule == "mean" else middle + 3 * 1.4826 * median((errors - middle).abs())
        return mean_of(round.updates, round.counts * (errors <= bar), errors)
