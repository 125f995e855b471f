"""How well scores tell members from other images, and the epsilon that this rules out."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stockade.core.statistics import clopper_pearson

Scores = NDArray[np.float64]
_BOUND_RATES = 0.001, 0.01, 0.1, 0.3  # fixed beforehand, since each takes a share of the 5%


@dataclass(frozen=True, eq=False)
class Roc:
    """A higher score says member. Tied images are never told apart."""

    members: Scores
    others: Scores

    @property
    def auc(self) -> float:
        ranked = np.sort(self.others)
        below = np.searchsorted(ranked, self.members, "left") + np.searchsorted(ranked, self.members, "right")
        return float(below.mean() / (2 * len(ranked)))

    def found(self, false_positives: int) -> int:
        """How many members lie above all but so many of the others."""
        return int((self.members > np.sort(self.others)[-1 - false_positives]).sum())

    def at(self, rate: float) -> dict[str, object] | None:
        """The true-positive rate at this false-positive rate, or None if that would rest on under 10 images."""
        if (allowed := math.floor(rate * len(self.others) + 1e-9)) < 10:
            return None
        found, count = self.found(allowed), len(self.members)
        return {"rate": found / count, "interval": clopper_pearson(found, count)}

    def curve(self) -> list[list[float]]:
        """False-positive rates, evenly spaced on a log scale, and their true-positive rates."""
        counts = np.unique(np.geomspace(1, len(self.others), 80).astype(int))[:-1].tolist()
        points = [(count / len(self.others), self.found(count) / len(self.members)) for count in counts]
        return [list(axis) for axis in zip(*points, (1.0, 1.0), strict=True)]

    def least_epsilon(self, delta: float) -> float:
        """At 95%, from TPR <= exp(epsilon) FPR + delta. It takes the images as independent trials."""
        confidence, bounds = 1 - 0.05 / len(_BOUND_RATES), [1.0]
        for rate in _BOUND_RATES:
            allowed = math.floor(rate * len(self.others))
            true = clopper_pearson(self.found(allowed), len(self.members), confidence)[0]
            bounds.append((true - delta) / clopper_pearson(allowed, len(self.others), confidence)[1])
        return math.log(max(bounds))
