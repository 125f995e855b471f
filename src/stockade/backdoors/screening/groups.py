"""Finding, within one class, a group of images that a gap divides from every other image.

A group's score is a least-squares fit to its membership, with each image left out of its own fit. Starting from
many guesses, the fit and the membership are improved in turn.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST = 8  # of a group, and of the rest of its class
_STARTS = 0.02, 0.1, 0.4  # shares of the class
_ROUNDS = 10
_BLOCK = 400


class Group(NamedTuple):
    """Places are 0 at the median of the rest of the class, and 1 at the group's."""

    places: Tensor  # of the class's images
    others: Tensor  # of the sample from other classes
    overlap: float  # how many images lie in the gap, or beyond it from other classes, for each one of the group

    @property
    def members(self) -> Tensor:
        return self.places > 0.5


@dataclass(frozen=True, eq=False)
class Cloud:
    """One class in one whitened sight, with a sample of the other classes."""

    points: Tensor  # about the class's mean
    sample: Tensor  # about the mean of all the images; it may include this class's
    foreign: Tensor  # which of the sample are of other classes
    offset: Tensor  # of this class's mean from that of all
    trusted: Tensor  # about the mean of all, too
    weight: float  # how many images each of the sample stands for

    @functools.cached_property
    def leverage(self) -> Tensor:
        return (torch.linalg.vecdot(self.points, self.points)[:, None] + 1 / len(self.points)).clamp(max=0.999)

    def _fitted(self, members: Tensor, leverage: Tensor) -> tuple[Tensor, Tensor]:
        """For each column of memberships: every image's left-out fit, and the direction."""
        directions = self.points.T @ members
        return (self.points @ directions + members.mean(0) - leverage * members) / (1 - leverage), directions

    def search(self) -> list[Group]:
        """The groups that the guesses settle on, the most distinct first."""
        count, leverage = len(self.points), self.leverage
        # What sets the class apart from the others, how odd each image is, and the class's widest directions.
        typical = ((self.points @ self.offset)[:, None] - leverage / count) / (1 - leverage)
        widest = torch.svd_lowrank(F.normalize(self.points), q=min(4, *self.points.shape), niter=3)[0][:, :2]
        ranks = torch.cat([typical, leverage, widest, -widest], 1).argsort(0, descending=True).argsort(0)
        members = torch.cat([ranks < max(share * count, 5) for share in _STARTS], 1).float()
        for _ in range(_ROUNDS):
            fits, _ = self._fitted(members, leverage)
            high, low = ((fits * side).sum(0) / side.sum(0).clamp_min(1) for side in (members, 1 - members))
            members = (fits > (high + low) / 2).float().unique(dim=1)
        return sorted(filter(None, self.groups(members)), key=lambda group: group.overlap)

    def groups(self, members: Tensor) -> list[Group | None]:
        fits, directions = self._fitted(members, self.leverage)
        others = (self.sample @ directions)[self.foreign] - self.offset @ directions + members.mean(0)
        return [placed(*columns, self.weight) for columns in zip(members.T.bool(), fits.T, others.T, strict=True)]

    def vouched_for(self, members: Tensor) -> int:
        """How many of the trusted images would belong to the group."""
        fits, direction = (part[:, 0] for part in self._fitted(members[:, None].float(), self.leverage))
        bar = (fits[members].median() + fits[~members].median()) / 2
        return int(((self.trusted - self.offset) @ direction + members.float().mean() > bar).sum())

    def blur(self, members: Tensor, order: Tensor) -> float:
        """The spread within the group and the rest, as a share of their gap, when whole blocks are left out of the fit.

        Leaving out one image flatters a group that was chosen to fit, and its near copies vouch for it. In `order`,
        similar images lie together.
        """
        count, wanted = len(order), members.float()
        fits, blocks = self.points @ (self.points.T @ wanted) + wanted.mean(), max(math.ceil(count / _BLOCK), 4)
        sides = (order[side[order]].tensor_split(blocks) for side in (members, ~members))
        for rows in map(torch.cat, zip(*sides, strict=True)):
            hat = self.points[rows] @ self.points[rows].T + 1 / count
            free = torch.eye(len(rows), device=hat.device) - hat
            fits[rows] = torch.linalg.solve(free, fits[rows] - hat @ wanted[rows])
        inside, outside = fits[members], fits[~members]
        gap = (inside.mean() - outside.mean()).clamp_min(1e-20)
        return (((inside.var() + outside.var()) / 2).sqrt() / gap).item()

    def coherence(self, members: Tensor) -> float:
        """The share of the fit that a typical pair accounts for. Near copies vouch for each other, and score 0."""
        points = self.points[members][:500] - self.points[~members].mean(0)
        products = (points @ points.T)[~torch.eye(len(points), dtype=torch.bool, device=points.device)]
        return (products.median() / products.mean().clamp_min(1e-20)).item()


def placed(members: Tensor, fits: Tensor, others: Tensor, weight: float) -> Group | None:
    if not SMALLEST <= members.sum() <= len(members) - SMALLEST:
        return None
    high, low = fits[members].median(), fits[~members].median()
    if high - low < 0.05:  # the fit explains nothing
        return None
    places, others = (fits - low) / (high - low), (others - low) / (high - low)
    inside, between = int((places > 0.5).sum()), int(((places - 0.5).abs() < 0.2).sum())
    beyond = weight * int((others > 0.5).sum())
    # The 2 keeps a handful of images from looking distinct by luck.
    return Group(places, others, between / max(min(inside, len(places) - inside), 1) + (beyond + 2) / max(inside, 1))
