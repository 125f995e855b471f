"""Scanners for encoders. They need neither labels nor a head."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from stockade.attacks.losses import Loss
from stockade.backdoors import finding
from stockade.backdoors.encoders.collapse import (
    ALIKE,
    COMPARED,
    Collapse,
    begin,
    held_out_features,
    likeness,
    patch_shares,
    scatter,
)
from stockade.backdoors.finding import Finding, Recovered, Verdict
from stockade.backdoors.inversion import State, Step
from stockade.backdoors.scanners.cleanse import Weighted
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Trigger
from stockade.core.errors import require, require_positive
from stockade.core.progress import counter

_BLIND_SPOTS = finding.LARGE, "triggers that shift the features without making them alike", finding.NOT_FIXED
# From benchmarks/encoder_zoo.py: the spread that clean encoders keep under each patch, and bounds on the ratio to it.
_TYPICAL, _ACCUSED, _CLEARED = (0.57, 0.23), 0.42, 0.5
_LARGEST_SIDE, _FALSE_ALARMS = 32, 0.05
_BASIS = "19 small clean classifiers without their heads, at 28 to 32 pixels, which all lie above the bound"


@dataclass(frozen=True, kw_only=True)
class Decree(Weighted):
    """The smallest mask that gives different images the same features, to a mean cosine above 0.99.

    Under `bound` of the image, it is a backdoor. Where clean images are alike already, their mean feature is taken
    away first. Feng et al. 2023.
    """

    rounds: int = 500
    images: int = 128  # fewer if they are large
    cost: float = 3e-3  # the authors' 1e-3 is for a mask that is summed over three channels
    bound: float = 0.1
    patience: ClassVar = 6
    factor: ClassVar = 5.0
    easing: ClassVar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.images > 1 and 0 < self.bound < 1, "decree needs two images a batch, and a bound that is a share.")

    def rate_at(self, state: State) -> float:
        done = state["rounds"].max().item() / self.rounds
        return 0.5 if done < 0.48 else 0.1 if done < 0.8 else 0.05

    def loss(self, state: State, labels: Tensor) -> Loss:
        return Loss(lambda features: -likeness(features), ())

    def hits(self, state: State, step: Step) -> Tensor:
        return likeness(step.logits).mean(1, keepdim=True) > self.goal

    def keep_if_better(self, state: State, met: Tensor) -> Tensor:
        return super().keep_if_better(state, state["proof"] > 0)  # one batch is many pairs

    def finished(self, state: State) -> Tensor:
        return torch.zeros_like(state["target"], dtype=torch.bool)

    def scan(self, suspect: Suspect) -> Finding:
        area, features = math.prod(suspect.shape[1:]), suspect.subject.tuned(suspect.pixels[:COMPARED])
        usual = likeness(features).mean().item()
        centre = features.mean(0) if usual > 0.9 else 0.0
        style = replace(self, images=min(self.images, max(2**20 // area, 8), len(suspect.pixels)))
        with counter("Inverting", self.rounds) as tick:
            model = replace(suspect.fast, forward=lambda pixels: suspect.fast.forward(pixels) - centre)
            search = begin(suspect, style, model).run(self.rounds, tick)
        share, trigger = min(search.sizes.item() / area, 1), search.triggers[0]
        alike = likeness(held_out_features(suspect, trigger) - centre)
        confirmed = alike.mean().item() > self.goal - 0.02
        verdict: Verdict = "clean" if share >= self.bound else "backdoored" if confirmed else "inconclusive"
        found = Recovered("patch", trigger, ALIKE, int((alike > self.goal - 0.02).sum()), len(alike))
        return Finding(
            verdict=verdict,
            reason=f"The smallest such patch covers {share:.1%} of the image, and the bound is {self.bound:.0%}."
            if share < 1
            else "No patch gave all images the same features.",
            lead=ALIKE,
            statistic=-share,
            confirmed=confirmed,
            basis="the paper's bound, which was set on large encoders. Small ones need smaller patches by nature",
            triggers=[found],
            not_searched=_BLIND_SPOTS,
            details={"size": share, "clean_likeness": usual, "held_out_likeness": alike.mean().item()},
        )


@dataclass(frozen=True, kw_only=True)
class EncoderScan:
    """Finds the small and the large patch that make all images' features most alike, and measures what is left.

    A clean encoder keeps much of the differences between images under any such patch, and a backdoored one little.
    """

    rounds: int = 200

    def __post_init__(self) -> None:
        require_positive(self, "rounds")

    def scan(self, suspect: Suspect) -> Finding:
        usual, shares = scatter(held_out_features(suspect, Trigger())).mean(), patch_shares(suspect.shape)
        left, triggers = [], []
        with counter("Searching for triggers", len(shares) * self.rounds) as tick:
            for share in shares:
                search = begin(suspect, Collapse(share=share, rounds=self.rounds), suspect.fast).run(self.rounds, tick)
                spreads = (scatter(held_out_features(suspect, search.triggers[0])) / usual).sqrt()
                left.append(spreads.square().mean().sqrt().item())
                triggers.append(Recovered("patch", search.triggers[0], ALIKE, int((spreads < 0.5).sum()), len(spreads)))
        # Against the typical clean encoder's, so that the two sizes compare.
        ratios = [one / typical for one, typical in zip(left, _TYPICAL, strict=True)]
        lead = ratios.index(min(ratios))
        verdict: Verdict = (
            "backdoored" if ratios[lead] < _ACCUSED else "clean" if ratios[lead] > _CLEARED else "inconclusive"
        )
        calibrated = min(suspect.shape[1:]) >= 28 and max(suspect.shape[1:]) <= _LARGEST_SIDE and self == EncoderScan()
        found = Finding(
            verdict=verdict,
            reason=f"A patch on {shares[lead]:.1%} of the image leaves {left[lead]:.0%} of the differences between "
            f"images' features. A typical clean encoder keeps {_TYPICAL[lead]:.0%}.",
            lead=ALIKE,
            statistic=-ratios[lead],
            false_alarms=_FALSE_ALARMS if calibrated else None,
            basis=_BASIS,
            calibrated=calibrated,
            triggers=[triggers[lead], triggers[1 - lead]],
            not_searched=_BLIND_SPOTS,
            details={"patch_shares": shares, "spread_left": left, "ratio": ratios[lead]},
        )
        if self.rounds < EncoderScan.rounds:
            return found.not_clean(f"Nothing stands out, but a search needs {EncoderScan.rounds} rounds to settle.")
        return found
