"""A lower bound on epsilon from one training run."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
lazy from scipy.stats import binom

from stockade.core import catalogue
from stockade.core.errors import require, require_positive
from stockade.core.images import joined
from stockade.privacy import secret
from stockade.privacy.clipping import clip_factors
from stockade.privacy.dp_sgd import DpSgd, Plan
from stockade.privacy.guarantee import Private
from stockade.privacy.membership import Inquiry, Leakage


def least_epsilon(canaries: int, guesses: int, right: int, delta: float) -> float:
    """The largest epsilon under which so many right guesses have a chance below 5%."""

    def chance(epsilon: float) -> float:
        tails = binom.sf(np.arange(right, -1, -1) - 1, guesses, 1 / (1 + math.exp(-epsilon)))  # P[W >= right - i]
        return tails[0] + 2 * canaries * delta * max((tails[1:] - tails[0]) / np.arange(1, right + 1), default=0)

    low, high = 0.0, 32.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if chance(middle) < 0.05 else (low, middle)
    return low


@dataclass(frozen=True, kw_only=True)
class CanaryAudit:
    """Train once more, with each of many canaries in or out by a coin, and guess the coins.

    A bound above the claimed epsilon shows a fault, and a low one proves nothing. White-box canaries are gradients,
    and need dp-sgd; black-box ones are mislabelled test images. Steinke, Nasr and Jagielski 2023.
    """

    canaries: int = 1000
    guesses: int = 50  # of each kind. With 50, the bound is at most 3.49
    access: Literal["white-box", "black-box"] | None = None  # by default the first, for dp-sgd

    def __post_init__(self) -> None:
        require_positive(self, "guesses")
        require(2 * self.guesses <= self.canaries, "canary-audit needs at least twice as many canaries as guesses.")

    def measure(self, inquiry: Inquiry) -> Leakage:
        require(
            "method" in inquiry.model.card.history,
            "canary-audit tests a way of training, and this model's is unknown. Use lira or loss-membership.",
        )
        objective, coins = inquiry.objective(), torch.rand(self.canaries) < 0.5
        if private := isinstance(objective, DpSgd):  # the rate and the steps must not depend on the coins
            objective = replace(objective, population=objective.population or len(inquiry.members))
        require(
            private or not isinstance(objective, Private),
            "canary-audit adds images, and this model's guarantee is for a replaced one. Use lira.",
        )
        access = self.access or ("white-box" if private else "black-box")
        require(private or access == "black-box", "A white-box audit is for a model from dp-sgd.")
        scores = (_gradient_scores if access == "white-box" else _image_scores)(inquiry, objective, coins)
        ranked = coins[scores.argsort(stable=True)]
        right = int(ranked[-self.guesses :].sum() + (~ranked[: self.guesses]).sum())
        return Leakage(
            members=scores[coins],
            others=scores[~coins],
            least_epsilon=least_epsilon(self.canaries, 2 * self.guesses, right, inquiry.delta),
            details={"access": access, "guesses": 2 * self.guesses, "right": right},
        )


def _image_scores(inquiry: Inquiry, objective: Any, coins: Tensor) -> Tensor:
    """How likely each wrong label has become."""
    canaries = inquiry.others[: len(coins)]
    require(
        len(canaries) == len(coins), f"There are only {len(canaries):,} test images. Give canaries={len(canaries)}."
    )
    assert canaries.labels is not None
    wrong = (canaries.labels + torch.randint(1, inquiry.classes, coins.shape)) % inquiry.classes
    canaries = replace(canaries, labels=wrong)
    model = inquiry.retrain(joined(inquiry.members, canaries[coins]), objective).model
    return inquiry.margins(model, canaries)


def _gradient_scores(inquiry: Inquiry, objective: DpSgd, coins: Tensor) -> Tensor:
    """What each canary's own coordinate gets over the run, less the real images' part, which an attacker may know."""
    scores, present, order = torch.zeros(len(coins), dtype=torch.float64), coins.nonzero()[:, 0], list[Tensor]()

    class Watched(DpSgd):
        def noisy(self, total: Tensor, plan: Plan) -> Tensor:
            require(len(total) >= len(coins), f"The model learns only {len(total)} weights. Give as many canaries.")
            order.extend([] if order else [torch.randperm(len(total))[: len(coins)].to(total.device)])
            drawn = order[0][present[secret.poisson_sample(len(present), plan.budget.sample_rate)]]
            sizes = total.new_full((len(drawn),), 10 * self.clip)  # so that a fault in the factors would show
            released = super().noisy(total.index_add(0, drawn, sizes * clip_factors(sizes**2, self.clip)), plan)
            scores.add_((released - total)[order[0]].cpu())
            return released

    inquiry.retrain(inquiry.members, Watched(**catalogue.options_of(objective)))
    return scores
