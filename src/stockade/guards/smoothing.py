"""Randomized smoothing: as a guard, and its certificate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import torch
from torch import Tensor
lazy from scipy.special import betaincinv
lazy from scipy.stats import binom

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context
from stockade.core.subject import Subject

_CHUNK = 250  # noisy copies drawn at once. It is fixed, so that the noise depends on the seed alone


@dataclass(frozen=True, kw_only=True)
class RandomizedSmoothing:
    """Answer what the model answers most often under Gaussian noise. It is the one guard with a proof, in L2.

    Train the model with the add-on gaussian-noise, at the same `sigma`. As a guard it takes `votes` draws, and rejects
    an image whose winner a binomial test at `alpha` does not confirm. `certify` picks the class from `votes` draws and
    bounds its chance from `samples` new ones; each proof is wrong with a chance of at most `alpha`.
    Cohen, Rosenfeld and Kolter 2019.
    """

    sigma: float | None = None  # by default the one that the model was trained with, or else 0.25
    votes: int = 100
    samples: int = 1000
    alpha: float = 0.001
    norms: ClassVar = ("l2",)
    slow: ClassVar = True
    threshold: ClassVar = 0.0

    def __post_init__(self) -> None:
        require_positive(self, "sigma", "votes", "samples")
        require(0 < self.alpha < 0.5, f"randomized-smoothing: alpha must lie between 0 and 0.5, not {self.alpha}.")

    @property
    def size(self) -> float:
        return self.sigma or 0.25

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        """The logarithms of the votes' shares, with the gradient of the mean probabilities (Salman et al. 2019)."""
        if "logits" not in context.memo:
            draws = min(self.votes, 8) if context.searching else self.votes
            logits = torch.stack(
                [context.behind(pixels + self.size * context.normal(*pixels.shape)) for _ in range(draws)]
            )
            soft = logits.log_softmax(2).logsumexp(0) - math.log(draws)
            votes = torch.zeros_like(logits).scatter_(2, logits.argmax(2, keepdim=True), 1).sum(0)
            hard = with_gradient_of(((votes + 0.01) / draws).log(), soft)
            context.memo.update(votes=votes, logits=soft if context.searching else hard)
        return context.memo["logits"]

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        """The logarithm of the two-sided p-value over alpha."""
        self.classify(pixels, context)
        first, second = context.memo["votes"].topk(2).values.T.cpu().numpy()
        logarithms = math.log(2 / self.alpha) + binom.logcdf(second, first + second, 0.5)
        return torch.as_tensor(logarithms).to(pixels)

    def radius(self, count: int) -> float:
        """From the one-sided Clopper-Pearson bound on `count` of the samples. Below 0, it abstains."""
        chance = float(betaincinv(count, self.samples - count + 1, self.alpha)) if count else 0.0
        return self.size * NormalDist().inv_cdf(chance) if chance > 0.5 else -1.0

    def certify(self, subject: Subject, image: Tensor, label: int, seed: int) -> float:
        """The radius within which the smoothed model is proved right, or below 0 if it is wrong or abstains."""
        generator = torch.Generator(image.device).manual_seed(seed)

        def tally(draws: int) -> Tensor:
            answers = torch.cat([_votes(subject, copies) for copies in self.copies(image, draws, generator)])
            return answers[answers >= 0].bincount(minlength=subject.judge.readout.classes)

        return self.radius(int(tally(self.samples)[label])) if tally(self.votes).argmax() == label else -1.0

    def copies(self, image: Tensor, count: int, generator: torch.Generator) -> Iterator[Tensor]:
        """They are not clipped to the pixel range, as in the paper."""
        chunk = max(min(_CHUNK, 2**22 // image.numel()), 1)
        for start in range(0, count, chunk):
            noise = torch.randn(min(chunk, count - start), *image.shape, generator=generator, device=image.device)
            yield noise.mul_(self.size).add_(image)


def _votes(subject: Subject, copies: Tensor) -> Tensor:
    """On the tuned float32 copy. Where its rounding could matter, the model itself is asked."""
    logits = subject.tuned(copies)
    top, answers = logits.topk(2)
    close = ~(top[:, 0] - top[:, 1] > 1e-3 * logits.abs().amax(1).clamp_min(1))
    return answers[:, 0].masked_scatter(close, subject.judge.predict(copies[close]))
