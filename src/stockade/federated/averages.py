"""Aggregators that remember nothing from round to round."""

import math
from dataclasses import dataclass

import torch

from stockade.core.errors import require, require_positive
from stockade.federated.roles import Decision, Round, clipped, mean_of, median, trimmed


@dataclass(frozen=True, kw_only=True)
class FedAvg:
    """The mean of the updates, weighted by the clients' image counts. It trusts everyone. McMahan et al. 2017."""

    def aggregate(self, round: Round) -> Decision:
        return mean_of(round.updates, round.counts)


@dataclass(frozen=True, kw_only=True)
class NormClipping:
    """The mean of updates that are clipped to `bound`, plus any noise. That noise is no guarantee of privacy.

    Sun, Kairouz, Suresh and McMahan 2019.
    """

    bound: float | None = None  # by default the round's median norm
    noise: float = 0  # its deviation, as a share of the bound; 0.001 is usual

    def __post_init__(self) -> None:
        require_positive(self, "bound")
        require_positive(self, "noise", or_zero=True)

    def aggregate(self, round: Round) -> Decision:
        bound = self.bound or median(round.norms).item()
        mean = mean_of(clipped(round.updates, round.norms, bound), torch.ones(len(round)), round.norms)
        if not self.noise:
            return mean
        return mean._replace(update=mean.update + self.noise * bound * torch.randn_like(mean.update))


@dataclass(frozen=True, kw_only=True)
class Krum:
    """The update that lies closest to its nearest others, or the mean of the `chosen` closest.

    Blanchard, El Mhamdi, Guerraoui and Stainer 2017.
    """

    attackers: int | None = None  # the most that there are. By default as many as the round allows: (n - 3) / 2
    chosen: int = 1
    multi: bool = False  # choose all but that many

    def __post_init__(self) -> None:
        require_positive(self, "chosen")
        require_positive(self, "attackers", or_zero=True)

    @property
    def fewest(self) -> int:
        return 2 * (self.attackers or 0) + 3

    def aggregate(self, round: Round) -> Decision:
        count = len(round)
        require(count >= self.fewest, f"krum needs {self.fewest} clients in a round, and got {count}.")
        attackers = (count - 3) // 2 if self.attackers is None else self.attackers
        blocks = (block.double() for block in round.updates.split(2**16, 1))
        squares = sum(torch.cdist(one, one, compute_mode="donot_use_mm_for_euclid_dist").square() for one in blocks)
        scores = torch.as_tensor(squares).sort(1).values[:, 1 : count - attackers - 1].sum(1).cpu()
        chosen = scores.argsort(stable=True)[: count - attackers if self.multi else self.chosen]
        return mean_of(round.updates, torch.zeros(count).index_fill(0, chosen, 1), scores)


@dataclass(frozen=True, kw_only=True)
class CoordinateMedian:
    """For each weight, the median of the clients' changes. Yin, Chen, Ramchandran and Bartlett 2018."""

    def aggregate(self, round: Round) -> Decision:
        return Decision(median(round.updates))


@dataclass(frozen=True, kw_only=True)
class TrimmedMean:
    """For each weight, the mean of the clients' changes without the share `beta` at either end. Yin et al. 2018."""

    beta: float = 0.2
    attackers: int | None = None  # cut so many from each end, in place of that share

    def __post_init__(self) -> None:
        require(0 <= self.beta < 0.5, f"trimmed-mean: beta is a share below 0.5, not {self.beta}.")
        require_positive(self, "attackers", or_zero=True)

    @property
    def fewest(self) -> int:
        """With fewer it would cut nobody, or everybody."""
        if self.attackers is not None:
            return 2 * self.attackers + 1
        return math.ceil(1 / self.beta - 1e-9) if self.beta else 1

    def aggregate(self, round: Round) -> Decision:
        cut = math.floor(self.beta * len(round) + 1e-9) if self.attackers is None else self.attackers
        return Decision(trimmed(round.updates, cut))
