"""Aggregators that judge each client by all that it has sent."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.errors import require, require_positive
from stockade.federated.roles import Decision, Round, mean_of


@dataclass(frozen=True, kw_only=True)
class FoolsGold:
    """Less weight for clients whose updates have pointed the same way, as sybils' do.

    A lone attacker keeps its weight, and honest clients with like data lose theirs. Fung, Yoon and Beschastnikh 2018.
    """

    kappa: float = 1
    last_layer: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "kappa")

    def aggregate(self, round: Round) -> Decision:
        histories = round.summed(round.updates[:, round.head if self.last_layer else slice(None)].double(), "history")
        cosines = (F.normalize(histories) @ F.normalize(histories).T).fill_diagonal_(0).cpu()
        nearest = cosines.amax(1)
        pardoned = torch.where(nearest[:, None] < nearest, cosines * nearest[:, None] / nearest, cosines)
        trust = (1 - pardoned.amax(1)).clamp(0, 1)
        trust = trust / trust.max() if trust.max() > 1e-12 else 0 * trust
        weights = (self.kappa * (trust.masked_fill(trust == 1, 0.99).logit() + 0.5)).clamp(0, 1)
        return mean_of(round.updates, weights, nearest)


@dataclass(frozen=True, kw_only=True)
class Auror:
    """After `rounds`, find the weights on which the clients split in two, and ban those who keep being the minority.

    Training then starts again without them. It is a reconstruction from accounts of Shen, Tople and Saxena 2016.
    """

    rounds: int = 10
    alpha: float = 0.02  # the gap between the two groups' means, which depends on the size of the updates
    tau: float = 0.5
    restart: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "rounds", "alpha")
        require(0 <= self.tau < 1, f"auror: tau is a share below 1, not {self.tau}.")

    def aggregate(self, round: Round) -> Decision:
        memory, restart = round.memory, False
        if "marks" not in memory:
            round.summed(F.pad(round.updates.double(), (0, 1), value=1), "sum")  # the last column counts the rounds
            if round.number >= self.rounds:
                sums = {key[1]: memory.pop(key) for key in list(memory)}
                rows = torch.stack(list(sums.values()))
                memory["marks"] = dict(zip(sums, self.marks(rows[:, :-1] / rows[:, -1:])[1].tolist(), strict=True))
                restart = self.restart and max(memory["marks"].values()) > self.tau
        marks = torch.tensor([memory.get("marks", {}).get(client, 0.0) for client in round.clients])
        return mean_of(round.updates, round.counts * (marks <= self.tau), marks)._replace(restart=restart)

    def marks(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """Which weights are indicative, and on what share of those each client is in the smaller cluster."""
        count, (ranked, order) = len(means), means.sort(0)
        if count < 3:
            return means.new_zeros(means.shape[1]).bool(), means.new_zeros(count)
        sizes, sums = torch.arange(1, count, device=means.device)[:, None], ranked.cumsum(0)
        gaps = (sums[-1] - sums[:-1]) / (count - sizes) - sums[:-1] / sizes
        best = (sizes * (count - sizes) * gaps.square()).argmax(0)  # exact 2-means, in one dimension
        indicative, lower = gaps.gather(0, best[None])[0] > self.alpha, best + 1
        is_low = order.argsort(0) < lower
        minority = torch.where(is_low, 2 * lower < count, 2 * lower > count)
        return indicative, minority[:, indicative].double().sum(1) / indicative.sum().clamp_min(1)
