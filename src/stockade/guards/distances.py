"""Detectors that ask how far an image lies from the clean ones of its class."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from scipy.stats import weibull_min

from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.guards.lesson import Lesson


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    squares = rows.square().sum(1, keepdim=True) + others.square().sum(1)
    return torch.addmm(squares, rows, others.T, alpha=-2).clamp_min(1e-24)


def class_means(rows: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The means, and which classes have one."""
    counts = labels.bincount(minlength=classes)
    return rows.new_zeros(classes, rows.shape[1]).index_add_(0, labels, rows) / counts.clamp_min(1)[:, None], counts > 0


def _require_every_class(lesson: Lesson, name: str, labels: Tensor, least: int) -> None:
    counts = labels.bincount(minlength=lesson.classes)
    require(
        counts.min() >= least,
        f"{name} needs {least} or more images of every class, and has {int(counts.min())} of "
        f"{lesson.raw.class_name(int(counts.argmin()))}. Give more images.",
    )


@dataclass(frozen=True, kw_only=True)
class Kde:
    """How unlikely the last hidden layer is, among clean images of the predicted class.

    -log mean exp(-|f - u|^2 / sigma^2), over up to 1,000 images u of that class. By default sigma is the one with the
    best leave-one-out likelihood. Feinman et al. 2017.
    """

    sigma: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "sigma")

    def fit(self, lesson: Lesson) -> State:
        _require_every_class(lesson, "kde", lesson.labels, 2)
        layout = {"head": lesson.head()}
        hidden = lesson.measure(self.features, State(layout), lesson.pixels)
        groups = [hidden[lesson.labels == label][:1000] for label in range(lesson.classes)]
        gaps = [squared_distances(group, group).fill_diagonal_(torch.inf) for group in groups]
        typical = torch.cat([gap.amin(1) for gap in gaps]).mean().sqrt().item()

        def likelihood(sigma: float) -> float:
            fits = torch.cat([(-gap / sigma**2).logsumexp(1) for gap in gaps]).mean()
            return float(fits - hidden.shape[1] * torch.tensor(sigma).log())

        sigma = self.sigma or max((typical * 2 ** (power / 2) for power in range(-12, 5)), key=likelihood)
        owners = torch.cat([lesson.labels.new_full((len(group),), label) for label, group in enumerate(groups)])
        return State(layout, references=torch.cat(groups), owners=owners, sigma=torch.tensor(sigma))

    def features(self, pixels: Tensor, context: Context) -> Tensor:
        return context.model.read(pixels, head=context.state.layout["head"])[0]

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        state, hidden = context.state, self.features(pixels, context)
        alike = state.owners == context.model(pixels).argmax(1, keepdim=True)
        kernels = (-squared_distances(hidden, state.references) / state.sigma**2).masked_fill(~alike, -torch.inf)
        return alike.sum(1).log() - kernels.logsumexp(1)


@dataclass(frozen=True, kw_only=True)
class OpenMax:
    """The probability of an unknown class, from how far the logits lie from their class's usual ones.

    A Weibull law is fitted to the `tail` largest distances of each class, and revises the `top` highest logits. It is
    made for unknown objects, and weak on attacks. Bendale and Boult 2016.
    """

    tail: int = 20
    top: int = 10

    def __post_init__(self) -> None:
        require_positive(self, "top")
        require(self.tail >= 3, f"openmax: tail must be at least 3, not {self.tail}.")

    def fit(self, lesson: Lesson) -> State:
        logits = lesson.subject.tuned(lesson.pixels)
        right = logits.argmax(1) == lesson.labels
        logits, labels = logits[right], lesson.labels[right]
        _require_every_class(lesson, "openmax", labels, 3)
        means, laws = class_means(logits, labels, lesson.classes)[0], []
        for label in range(lesson.classes):
            tail = self._distances(logits[labels == label], means[label, None])[:, 0].sort().values[-self.tail :]
            shape, _, scale = weibull_min.fit((tail - tail[0] + 1).double().cpu().numpy(), floc=0)
            laws.append([1 - tail[0].item(), shape, scale])
        return State(means=means, laws=torch.tensor(laws, dtype=torch.float32))

    def _distances(self, logits: Tensor, means: Tensor) -> Tensor:
        return squared_distances(logits, means).sqrt() / 200 + 1 - F.normalize(logits) @ F.normalize(means).T

    def revised(self, logits: Tensor, outlying: Tensor) -> Tensor:
        """The logits with the unknown class last. `outlying` is each class's Weibull probability."""
        top = min(self.top, logits.shape[1])
        ranks = logits.argsort(dim=1, descending=True).argsort(1)
        taken = logits * outlying * (top - ranks).clamp_min(0) / top
        return torch.cat([logits - taken, taken.sum(1, keepdim=True)], 1)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        """As log-odds, which rank alike and never round to 0 or 1."""
        logits, (shift, shape, scale) = context.model(pixels), context.state.laws.T
        ratios = (self._distances(logits, context.state.means) + shift).clamp_min(1e-6) / scale
        revised = self.revised(logits, -torch.expm1(-(shape * ratios.log()).clamp_max(5).exp()))
        return revised[:, -1] - revised[:, :-1].logsumexp(1)
