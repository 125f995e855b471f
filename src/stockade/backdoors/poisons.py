"""Test poisons that use no trigger: wrong labels, and images that are made to mislead a model about one other."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from stockade.backdoors.planting import unseen_budget
from stockade.backdoors.suspect import Suspect
from stockade.core.borrowing import copy_of
from stockade.core.catalogue import id_of
from stockade.core.errors import require, require_positive
from stockade.core.images import Images
from stockade.core.noise import Noise
from stockade.core.problem import indices
from stockade.core.progress import counter
from stockade.core.threats import per_image
from stockade.training.job import with_logits
from stockade.training.shifting import Shift


@dataclass(frozen=True, kw_only=True, eq=False)
class Plot:
    """What a poison is given."""

    images: Images
    classes: int
    victim: Tensor | None  # the one image to mislead a model about, as 1 x C x H x W
    surrogate: Callable[[], Suspect]  # a model that has learned the clean images
    draws: Generator


@dataclass(frozen=True, eq=False)
class Dose:
    positions: Tensor
    labels: Tensor  # of those images, now
    pixels: Tensor | None = None  # None: as they were
    progress: tuple[float, float] | None = None  # the crafting loss, before and after


@runtime_checkable
class Poison(Protocol):
    """The poison role. A class may set `needs_victim = True`, and `needs_model = True`."""

    def brew(self, plot: Plot) -> Dose: ...


def _chosen(eligible: Tensor, count: int, method: object, plot: Plot) -> Tensor:
    rows = indices(eligible)
    require(count <= len(rows), f"{id_of(method)} needs {count:,} images of that class, and there are {len(rows):,}.")
    return rows[torch.randperm(len(rows), generator=plot.draws)[:count]].sort().values


@dataclass(frozen=True, kw_only=True)
class LabelFlip:
    """Wrong labels, and no pixel changed: any other class at random or, with a `source`, that class as `target`.

    Biggio, Nelson and Laskov 2011.
    """

    rate: float | None = None  # by default 0.2 of the whole set; with a source, 0.4 of that class
    source: int | None = None
    target: int | None = None

    def __post_init__(self) -> None:
        require(0 <= (self.rate or 0) <= 1, f"label-flip: rate is a share between 0 and 1, not {self.rate}.")
        require(self.source is None or self.source != self.target, "label-flip: source and target must differ.")

    def brew(self, plot: Plot) -> Dose:
        labels = plot.images.labels
        assert labels is not None
        eligible = (
            labels != (-1 if self.target is None else self.target) if self.source is None else labels == self.source
        )
        rate = self.rate if self.rate is not None else 0.2 if self.source is None else 0.4
        rows = _chosen(
            eligible, round(rate * (len(labels) if self.source is None else int(eligible.sum()))), self, plot
        )
        if self.target is not None:
            return Dose(rows, torch.full_like(rows, self.target))
        return Dose(
            rows, (labels[rows] + torch.randint(1, plot.classes, rows.shape, generator=plot.draws)) % plot.classes
        )


@dataclass(frozen=True, kw_only=True)
class Crafted:
    """Images of the class `target` are changed a little and keep their label, so that the victim is taken for one."""

    target: int = 0
    eps: float | None = None  # 16/255, or 0.3 for grey images
    needs_victim: ClassVar = True

    def __post_init__(self) -> None:
        require(0 < (self.eps or 0.5) < 1, f"{id_of(self)}: eps is for pixels in [0, 1], as in 16/255, not {self.eps}.")

    def bases(self, plot: Plot, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Their positions and pixels, then the least and the most that each pixel may become."""
        assert plot.images.labels is not None
        rows = _chosen(plot.images.labels == self.target, count, self, plot)
        pixels = plot.images[rows].pixels(plot.surrogate().device)
        eps = unseen_budget(self.eps, pixels)
        return rows, pixels, (pixels - eps).clamp_min(0), (pixels + eps).clamp_max(1)


@dataclass(frozen=True, kw_only=True)
class FeatureCollision(Crafted):
    """Poisons whose features are the victim's. They work where only a head is trained on the model's features.

    It minimises |r(x) - r(victim)|^2 within eps by Adam or, given `beta`, with the paper's penalty
    beta / 2 |x - base|^2 and its proximal steps, in place of the bound. Shafahi et al. 2018.
    """

    poisons: int = 25
    steps: int = 200
    step_size: float = 0.01
    beta: float | None = None
    layer: str | None = None
    needs_model: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "poisons", "steps", "step_size", "beta")

    def brew(self, plot: Plot) -> Dose:
        rows, bases, low, high = self.bases(plot, self.poisons)
        assert plot.victim is not None
        hidden = plot.surrogate().hidden(self.layer)
        aim, points = hidden(plot.victim.to(bases)), bases.clone()
        best, least = bases, torch.full((len(rows),), math.inf, device=bases.device)
        optimiser, first = torch.optim.Adam([points], self.step_size), 0.0
        for step in range(self.steps + 1):
            _, distances, points.grad = hidden.slope(points, lambda features, _: (features - aim).square().sum(1))
            losses = distances + (self.beta or 0) / 2 * (points - bases).square().sum((1, 2, 3))
            best, least = points.where(per_image(losses < least, points), best), least.minimum(losses)
            first = first if step else losses.mean().item()
            if self.beta is None:
                optimiser.step()
                points.clamp_(low, high)
            else:
                pull = self.step_size * self.beta
                points = ((points - self.step_size * points.grad + pull * bases) / (1 + pull)).clamp(0, 1)
        return Dose(rows, torch.full_like(rows, self.target), best, (first, least.mean().item()))


@dataclass(frozen=True, kw_only=True)
class GradientMatching(Crafted):
    """Poisons whose gradient on the weights points where the victim's would, were it labelled `target`.

    It is meant for training from scratch. The authors take 250 steps and 8 restarts. Geiping et al. 2021.
    """

    rate: float = 0.01  # the share of the whole set
    steps: int = 100
    restarts: int = 1
    augment: bool = False  # craft under random shifts and flips, for a victim who trains with them

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "rate", "steps", "restarts")

    def brew(self, plot: Plot) -> Dose:
        rows, bases, low, high = self.bases(plot, max(round(self.rate * len(plot.images)), 1))
        assert plot.victim is not None
        matching = Matching.of(plot.surrogate(), plot.victim.to(bases), self.target)
        with counter("Crafting poisons", self.restarts * self.steps) as tick:
            tries = [self._craft(matching, low, high, tick) for _ in range(self.restarts)]
        losses = [matching.loss(points) for points in tries]
        progress = matching.loss(bases), min(losses)
        return Dose(rows, torch.full_like(rows, self.target), tries[losses.index(min(losses))], progress)

    def _craft(self, matching: Matching, low: Tensor, high: Tensor, tick: Callable[[int], None]) -> Tensor:
        points = torch.lerp(low, high, torch.rand_like(low))
        optimiser, size = torch.optim.Adam([points]), 0.1 * (high - low).max().item() / 2
        for step in range(self.steps):
            noise = Noise.seeded(int(torch.randint(2**62, ())), torch.arange(len(points)), points.device)
            optimiser.param_groups[0]["lr"] = size / 10 ** sum(8 * step >= at * self.steps for at in (3, 5, 7))
            points.grad = matching.slope(points, Shift.drawn(points, noise, self.augment)).sign()
            optimiser.step()
            points.clamp_(low, high)
            tick(1)
        return points.detach()


@dataclass(frozen=True, eq=False)
class Matching:
    """1 - cosine(the poisons' summed gradient, the victim's), over all the weights as one vector."""

    logits: Callable[[Tensor], Tensor]
    weights: list[Tensor]
    label: int
    batch_size: int
    wanted: Tensor | None = None

    @classmethod
    def of(cls, suspect: Suspect, victim: Tensor, label: int) -> Matching:
        model = with_logits(copy_of(suspect.model).requires_grad_(), victim, suspect.subject.judge.readout)
        matching = cls(model, list(model.parameters()), label, suspect.subject.original.batch_size)
        return replace(matching, wanted=matching._gradient(victim))

    def _gradient(self, pixels: Tensor) -> Tensor:
        logits = self.logits(pixels)
        loss = F.cross_entropy(logits, torch.full((len(pixels),), self.label, device=pixels.device), reduction="sum")
        parts = torch.autograd.grad(loss, self.weights, create_graph=pixels.requires_grad, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def _mismatch(self, total: Tensor) -> Tensor:
        assert self.wanted is not None
        return 1 - F.cosine_similarity(total, self.wanted, dim=0, eps=1e-30)

    def _total(self, pixels: Tensor) -> Tensor:
        return functools.reduce(torch.add, map(self._gradient, pixels.split(self.batch_size)))

    def loss(self, pixels: Tensor) -> float:
        return self._mismatch(self._total(pixels.detach())).item()

    def slope(self, pixels: Tensor, shift: Shift) -> Tensor:
        """By the chain rule, a batch at a time, so that memory does not grow with the number of poisons."""
        pixels = pixels.detach().requires_grad_()
        shifted, slopes = shift(pixels), []
        total = self._total(shifted.detach()).requires_grad_()
        (direction,) = torch.autograd.grad(self._mismatch(total), total)
        for part in shifted.detach().split(self.batch_size):
            part.requires_grad_()
            slopes += torch.autograd.grad(self._gradient(part) @ direction, part)
        return torch.autograd.grad((shifted * torch.cat(slopes)).sum(), pixels)[0]
