"""Add-ons that change a batch's images or labels, before the attack."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from stockade.core.errors import require, require_positive
from stockade.core.problem import Problem
from stockade.core.threats import per_image
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.roles import Addon


@dataclass(frozen=True, kw_only=True)
class Cutout(Addon):
    """Fill a random square of each image with the data's mean colour.

    Its `side` is in pixels, by default half the image's. DeVries and Taylor 2017.
    """

    side: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "side", or_zero=True)

    def transform(self, learner: Learner, batch: Batch) -> Batch:
        if "mean colour" not in batch.memory:
            images = learner.course.images
            sums = sum(chunk.pixels().mean((2, 3)).sum(0) for chunk in images.chunks())
            batch.memory["mean colour"] = torch.as_tensor(sums / len(images)).view(-1, 1, 1).to(batch.clean)
        side = batch.clean.new_full((len(batch),), min(batch.clean.shape[2:]) // 2 if self.side is None else self.side)
        return replace(batch, clean=torch.where(_boxes(batch, side, side), batch.memory["mean colour"], batch.clean))


@dataclass(frozen=True, kw_only=True)
class GaussianNoise(Addon):
    """Add fresh, unclipped Gaussian noise to each image, so that randomized-smoothing can certify the model.

    Cohen, Rosenfeld and Kolter 2019.
    """

    sigma: float = 0.25

    def __post_init__(self) -> None:
        require_positive(self, "sigma")

    def transform(self, learner: Learner, batch: Batch) -> Batch:
        return replace(batch, clean=torch.add(batch.clean, torch.randn_like(batch.clean), alpha=self.sigma))

    @torch.no_grad()
    def holds(self, model: nn.Module, problem: Problem) -> Tensor:
        """Epochs are ranked by accuracy under the noise."""
        noise = problem.noise.normal(*problem.clean.shape[1:])
        return model(problem.clean + self.sigma * noise).argmax(1) == problem.labels


def _boxes(batch: Batch, heights: Tensor, widths: Tensor) -> Tensor:
    """An N x 1 x H x W mask of boxes with uniform centres, cut off at the borders."""

    def span(length: int, sizes: Tensor) -> Tensor:
        sizes = sizes.long()[:, None]
        offsets = torch.arange(length, device=sizes.device) - (batch.noise.integers(length, 1) - sizes // 2)
        return (offsets >= 0) & (offsets < sizes)

    return span(batch.clean.shape[2], heights)[:, None, :, None] & span(batch.clean.shape[3], widths)[:, None, None]


@dataclass(frozen=True, kw_only=True)
class _Pairing(Addon):
    alpha: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "alpha")

    def partner_weights(self, batch: Batch, shares: Tensor) -> Tensor:
        """How much of each pixel comes from the partner, if about `shares` of the image should."""
        raise NotImplementedError

    def transform(self, learner: Learner, batch: Batch) -> Batch:
        partners = torch.randperm(len(batch)).to(batch.labels.device)
        shares = torch.distributions.Beta(float(self.alpha), float(self.alpha)).sample((len(batch),)).to(batch.clean)
        weights = self.partner_weights(batch, shares)
        own = batch.shares(learner.course.classes)
        mixed = own.lerp(own[partners], weights.flatten(1).mean(1, keepdim=True))
        clean = batch.clean.lerp(batch.clean[partners], weights)
        return replace(batch, clean=clean, mixed=mixed, labels=mixed.argmax(1))


@dataclass(frozen=True, kw_only=True)
class CutMix(_Pairing):
    """Paste a box from another image, and mix the labels by area. It pays off with weight-averaging.

    The box's share is drawn from Beta(alpha, alpha). Yun et al. 2019; Rebuffi et al. 2021.
    """

    def partner_weights(self, batch: Batch, shares: Tensor) -> Tensor:
        return _boxes(batch, *(side * shares.sqrt() for side in batch.clean.shape[2:])).float()


@dataclass(frozen=True, kw_only=True)
class Mixup(_Pairing):
    """Blend each image and its label with another, by a share drawn from Beta(alpha, alpha). Zhang et al. 2018."""

    def partner_weights(self, batch: Batch, shares: Tensor) -> Tensor:
        return per_image(shares, batch.clean)


@dataclass(frozen=True, kw_only=True)
class LabelSmoothing(Addon):
    """Spread a `share` of each label over all classes. A large one flatters PGD and not an audit.

    The attack keeps the plain label. Szegedy et al. 2016.
    """

    share: float = 0.1

    def __post_init__(self) -> None:
        require(0 <= self.share < 1, f"label-smoothing: share must be at least 0 and below 1, not {self.share}.")

    def transform(self, learner: Learner, batch: Batch) -> Batch:
        return replace(batch, smoothing=self.share)
