"""The settings of the optimiser and of the loop."""

import math
from dataclasses import dataclass
from typing import Literal

from stockade.core.errors import require, require_positive


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The rate follows `schedule`: "steps" divides it by 10 at each of `drops`; "triangle" peaks at `peak`."""

    epochs: int = 30
    batch_size: int = 128
    optimiser: Literal["sgd", "adam", "muon", "lamb"] = "sgd"
    rate: float = 0.1
    schedule: Literal["steps", "triangle", "cosine"] = "steps"
    drops: tuple[float, ...] = (0.5, 0.75)
    peak: float = 0.5
    weight_decay: float = 5e-4
    augment: bool | None = None  # None: colour images only, since grey ones are often digits or text
    ramp: float | None = None  # the share of the run over which eps grows. None: an epoch, but at most a fifth

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "rate")
        require_positive(self, "weight_decay", or_zero=True)
        require(self.batch_size >= 2, f"Training needs a batch size of at least 2, not {self.batch_size}.")
        require(
            self.optimiser in ("sgd", "adam", "muon", "lamb"),
            f"The optimiser is sgd, adam, muon or lamb, not {self.optimiser!r}.",
        )
        require(
            self.schedule in ("steps", "triangle", "cosine"),
            f"The schedule is steps, triangle or cosine, not {self.schedule!r}.",
        )

    def rate_at(self, done: float) -> float:
        """The rate when this share of the steps is done."""
        if self.schedule == "cosine":
            return self.rate * (1 + math.cos(math.pi * done)) / 2
        if self.schedule == "triangle":
            return self.rate * min(done / self.peak, (1 - done) / (1 - self.peak))
        return self.rate / 10 ** sum(done >= drop for drop in self.drops)
