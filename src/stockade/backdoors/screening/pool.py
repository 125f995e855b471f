"""What a screener is given, what it returns, and the threshold that all scores share."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from stockade.backdoors.suspect import Suspect
from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.guarded import State
from stockade.core.images import Images
from stockade.core.progress import counter
from stockade.core.threats import Linf
from stockade.guards.fitting import threshold_for
from stockade.guards.lesson import Lesson

FEWEST = 10  # images of a class, for it to be examined


@dataclass(frozen=True, kw_only=True, eq=False)
class Pool:
    images: Images  # to screen, with the labels that a model would learn
    trusted: Images | None
    suspect: Suspect  # a model that learned from `images`
    retrain: Callable[[Images], Classifier]  # a quick new model
    false_alarms: float

    @property
    def labels(self) -> Tensor:
        assert self.images.labels is not None
        return self.images.labels

    @property
    def notes(self) -> list[str]:
        return self.suspect.notes

    @functools.cached_property
    def members(self) -> dict[int, Tensor]:
        """The positions of each class's images, for the classes that are large enough."""
        present, counts = self.labels.unique(return_counts=True)
        groups = zip(present.tolist(), self.labels.argsort(stable=True).split(counts.tolist()), strict=True)
        return {label: rows for label, rows in groups if len(rows) >= FEWEST}

    def read(self, work: Callable[[Tensor], Tensor], images: Images, description: str = "Reading features") -> Tensor:
        parts = []
        with counter(description, len(images)) as tick:
            for chunk in images.chunks(2**20):
                parts.append(work(chunk.pixels(self.suspect.device)).cpu())
                tick(len(chunk))
        values = torch.cat(parts)
        require(values.isfinite().all(), "The model gives NaN or infinite values for some images. Check its weights.")
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class Screening:
    scores: Tensor  # higher is more suspect
    flagged: Tensor  # a bool for each image
    false_positive_rate: float | None  # the share of clean images that this rule flags
    basis: str  # where that rate comes from
    groups: Sequence[Mapping[str, Any]] = ()  # JSON: sets of images that were flagged together, each with its "label"
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON
    not_searched: Sequence[str] = ()


@runtime_checkable
class Screener(Protocol):
    """The screener role. A detector of single inputs serves too."""

    def screen(self, pool: Pool) -> Screening: ...


def thresholded(pool: Pool, scores: Tensor, trusted_scores: Tensor | None) -> Screening:
    """Flag what scores above nearly all trusted images or, without any, above nearly all of nearly every class."""
    if trusted_scores is not None:
        check_threshold(pool, len(trusted_scores))
        bar = threshold_for(trusted_scores, pool.false_alarms)[0]
        basis = f"{len(trusted_scores):,} trusted images, if the model learned from them as it did from the others"
    else:
        check_threshold(pool, None)
        bars = [scores[rows].quantile(1 - pool.false_alarms, interpolation="higher") for rows in pool.members.values()]
        bar = torch.stack(bars).quantile(0.9, interpolation="lower")  # never the highest
        basis = "all but the most suspect tenth of the classes. In those it can be far higher, so give --trusted images"
        if len(bars) < 10:
            basis = "the second most suspect of a few classes. Give --trusted images to learn the rate"
            return Screening(scores=scores, flagged=scores > bar, false_positive_rate=None, basis=basis)
    return Screening(scores=scores, flagged=scores > bar, false_positive_rate=pool.false_alarms, basis=basis)


def check_threshold(pool: Pool, trusted: int | None) -> None:
    if trusted is None:
        require(len(pool.members) > 1, f"Without --trusted, two classes must have {FEWEST} images or more.")
    else:
        require(
            trusted >= (least := math.ceil(1 / pool.false_alarms)),
            f"A threshold for {pool.false_alarms:g} false alarms needs {least:,} trusted images, and there are "
            f"{trusted:,} to set it on. Give more, or raise --false-alarms.",
        )


@dataclass(frozen=True)
class EachInput:
    """A guard's detector as a screener. It learns from half of the trusted images, or else from the pool itself."""

    detector: Any

    def screen(self, pool: Pool) -> Screening:
        suspect, trusted = pool.suspect, pool.trusted
        assert suspect.images is not None
        learning, calibrating = suspect.images, trusted
        if trusted and hasattr(self.detector, "fit"):
            count = min(len(trusted) // 2, 1000)
            learning, calibrating = trusted[:count], trusted[count:]
        check_threshold(pool, len(calibrating) if calibrating else None)  # before the long work
        front = suspect.front(rough=True)
        lesson = Lesson(suspect.model, suspect.subject, learning, front, Linf(8 / 255), suspect.seed, suspect.device)
        state = self.detector.fit(lesson) if hasattr(self.detector, "fit") else State()
        pool.notes.extend(lesson.notes)

        def score(pixels: Tensor) -> Tensor:
            return lesson.measure(self.detector.score, state, pixels)

        scores = pool.read(score, pool.images, "Scoring")
        return thresholded(pool, scores, pool.read(score, calibrating[:5000], "Scoring") if calibrating else None)
