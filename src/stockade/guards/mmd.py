"""A test of a whole set of images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stockade.core.errors import require
from stockade.core.guarded import Context, State
from stockade.guards.distances import squared_distances
from stockade.guards.lesson import Lesson


@dataclass(frozen=True, kw_only=True)
class Mmd:
    """Test whether a whole set of images comes from the clean source: `model.p_values(images)`. It rejects no image.

    The maximum mean discrepancy to `references` clean images, with a Gaussian kernel as wide as the median distance,
    against that of `shuffles` random splits of both sets together. Grosse et al. 2017; Gretton et al. 2012.
    """

    references: int = 200
    shuffles: int = 1000

    def __post_init__(self) -> None:
        require(
            2 <= self.references <= 2000 and 1 <= self.shuffles <= 10**5, "mmd: references or shuffles is too large."
        )

    def fit(self, lesson: Lesson) -> State:
        return State(references=lesson.pixels[: self.references].flatten(1).clone())

    def p_value(self, pixels: Tensor, context: Context) -> Tensor:
        require(2 <= len(pixels) <= 5000, f"mmd tests a set of 2 to 5,000 images, not {len(pixels):,}.")
        pooled = torch.cat([pixels.flatten(1), context.state.references])
        squares = squared_distances(pooled - 0.5, pooled - 0.5).fill_diagonal_(torch.nan)
        kernel = (-squares / (2 * squares.nanmedian())).exp().nan_to_num(0.0)
        places = torch.cat([torch.arange(len(pooled))[None].to(pooled), context.uniform(self.shuffles, len(pooled))])
        values = self.discrepancies(kernel.double(), (places.argsort(1) < len(pixels)).double())
        return (values >= values[0] - 1e-12).double().mean()

    @staticmethod
    def discrepancies(kernel: Tensor, inside: Tensor) -> Tensor:
        """For each row of `inside`, which marks one of the two sets. The kernel's diagonal must be 0."""
        outside, size = 1 - inside, inside[0].sum()
        near, others = inside @ kernel, len(kernel) - size
        within = (near * inside).sum(1) / (size * (size - 1))
        within_others = ((kernel.sum(0) - near) * outside).sum(1) / (others * (others - 1))
        return within + within_others - 2 * (near * outside).sum(1) / (size * others)
