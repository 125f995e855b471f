"""BaFFLe: clients check each new model on their own data, and vote."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stockade.core.errors import require, require_positive


def error_profile(answers: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each class, the share of all the images that are wrongly taken out of it, and then into it."""
    wrong = answers != labels
    return torch.cat([side[wrong].bincount(minlength=classes) for side in (labels, answers)]).double() / len(labels)


def outlier_factor(point: Tensor, others: Tensor, neighbours: int) -> float:
    distances = torch.cdist(torch.cat([others, point[None]]), others, compute_mode="donot_use_mm_for_euclid_dist")
    distances[: len(others)].fill_diagonal_(torch.inf)
    nearest, which = distances.topk(neighbours, largest=False)
    densities = 1 / (nearest.maximum(nearest[:, -1][which]).mean(1) + 1e-12)
    return (densities[which[-1]].mean() / densities[-1]).item()


@dataclass(frozen=True, kw_only=True)
class Baffle:
    """A gate after any aggregator: keep the old model if its errors change in a way unlike the last `history` rounds'.

    A backdoor that leaves clean errors as they were passes. The steps are recalled from Andreina et al. 2021.
    """

    history: int = 20
    validators: int = 10
    quorum: int = 5  # it must exceed the number of attackers among them
    margin: float = 1.5

    def __post_init__(self) -> None:
        require_positive(self, "validators", "quorum", "margin")
        require(
            self.history >= 4 and self.quorum <= self.validators, "baffle needs history >= 4, quorum <= validators."
        )

    def objects(self, profiles: dict[int, Tensor], accepted: list[int], candidate: int) -> bool | None:
        """One validator's vote, from its profile of each round's model. None while it knows too few."""
        rounds = [*accepted[-1 - self.history :], candidate]
        if len(rounds) < self.history + 2 or not profiles.keys() >= set(rounds):
            return None
        changes, window = torch.stack([profiles[one] for one in rounds]).diff(dim=0), math.ceil(0.75 * self.history)
        *trusted, new = (
            outlier_factor(changes[at], changes[at - window : at], math.ceil(self.history / 2))
            for at in range(window, len(changes))
        )
        return new > self.margin * sum(trusted) / len(trusted)
